"""Local copies of the data files that a job names by URL."""

import filecmp
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from filelock import FileLock

from splitfl.core import files, urls, web_file
from splitfl.core.errors import InputError, NoFiles, RunError, full_disk_as_error
from splitfl.core.failures import is_permanent
from splitfl.core.object_store import Refused, Unreachable, open_store, reaching

# What the URL stood for when it was last fetched whole.
_LISTING = ".listing.json"
# What a store says of a file that tells nothing of its version. A redirect's URL may be signed anew each time.
_NO_VERSION = {"name", "type", "size", "mimetype", "partial"}

log = logging.getLogger(__name__)


def localise(patterns: list[str], cache: Path, key: str) -> list[str]:
    """`patterns`, with each URL replaced by copies in `cache`. A copy is fetched again when its original changes."""
    return [path for one in patterns for path in (_copies(one, cache, key) if "://" in one else [one])]


def is_note(path: Path) -> bool:
    """Whether it is one of the files that say which version a copy is of."""
    return path.name.startswith(".") and path.suffix == ".version"


def _copies(url: str, cache: Path, key: str) -> list[str]:
    folder, shown = cache / urls.copy_name(url), urls.shown(url)
    files.make_folder(folder)
    with FileLock(folder / ".lock"):
        if not urls.is_stored_without_secret(url):
            _update(url, folder, key)
        elif not (folder / _LISTING).exists():
            raise InputError(
                f"{key}: a run keeps no password or signature, and {cache} has no copy of {shown}; set {key} to its URL"
            )
        return [str(folder / name) for name in json.loads((folder / _LISTING).read_bytes())]


def _update(url: str, folder: Path, key: str) -> None:
    refresh, shown = _refresh_file if urls.is_web(url) and "?" in url else _refresh, urls.shown(url)
    try:
        with reaching(), full_disk_as_error():
            if not refresh(url, folder, key):
                raise NoFiles(f"{key}: no data file matches {shown}")
    except Refused as error:
        if not urls.is_signed(url):
            raise InputError(f"{key}: cannot read {shown}: {error}") from None
        if not (folder / _LISTING).exists():
            raise InputError(
                f"{key}: cannot read {shown}: {error}; if its signature has expired, sign it anew"
            ) from None
        # A party that starts again in the middle of a run has only the signature that the run began with.
        log.warning("%s: the signature for %s is refused, so the copy in the cache is used: %s", key, shown, error)
    except Unreachable as error:
        if not (folder / _LISTING).exists():
            raise RunError(f"{key}: cannot reach {shown}, and the cache has no whole copy: {error}") from None
        log.warning("%s: cannot reach %s, so the copy in the cache is used: %s", key, shown, error)


def _refresh_file(url: str, folder: Path, _: str) -> bool:
    """A URL with a query is one file, and no pattern. A signed one allows only GET."""
    note = folder / ".file.version"
    known = note.read_text() if note.exists() and _is_whole(folder) else ""
    if known and not urls.is_signed(url):
        with suppress(HTTPError), web_file.request(url, "HEAD") as answer:
            if web_file.version(answer) == known:
                return True
    with web_file.request(url, "GET") as answer:
        if known and web_file.version(answer) == known:
            return True
        copy = folder / web_file.name(url, answer)
        _fetch(lambda draft: web_file.save(answer, draft, copy.name), copy, folder)
        note.write_text(web_file.version(answer))
    files.replace_text(folder / _LISTING, json.dumps([copy.name]))
    _remove_others(folder, [copy])
    return True


def _is_whole(folder: Path) -> bool:
    listing = folder / _LISTING
    return listing.exists() and all((folder / name).exists() for name in json.loads(listing.read_bytes()))


def _refresh(url: str, folder: Path, key: str) -> bool:
    """Returns False if nothing is there."""
    store, path = open_store(url, key)
    if any("**" in part and part != "**" for part in path.split("/")):
        raise InputError(f"{key}: in {urls.shown(url)}, ** must stand alone between two slashes")
    is_folder, found = _find(store, path)
    if not found:
        return False
    indexes = [f"{name}.db" for name in found if not is_folder and _has_index(store, name, folder)]
    copies = {name: folder / _relative(name) for name in found + indexes}
    for name, copy in copies.items():
        version, note = _version(store.info(name)), copy.with_name(f".{copy.name}.version")
        if not (version and copy.exists() and note.exists() and note.read_text() == version):
            copy.parent.mkdir(parents=True, exist_ok=True)
            _fetch(partial(_get, store, name), copy, folder)
            note.write_text(version)
    listing = [path] if is_folder else [name for name in sorted(found) if name not in indexes]
    files.replace_text(folder / _LISTING, json.dumps([str(_relative(name)) for name in listing]))
    _remove_others(folder, copies.values())
    return True


def _remove_others(folder: Path, copies: Iterable[Path]) -> None:
    for stale in {*folder.rglob("[!.]*")} - {*copies}:
        if stale.is_file():
            stale.unlink()


def _get(store: Any, name: str, path: Path) -> None:
    store.get_file(name, str(path))


def _fetch(write: Callable[[Path], None], copy: Path, folder: Path) -> None:
    draft = folder / ".draft"
    try:
        write(draft)
        if not (copy.exists() and filecmp.cmp(draft, copy, shallow=False)):  # A new date would tokenise it again.
            (folder / _LISTING).unlink(missing_ok=True)  # Old and new files now lie side by side.
            files.sync(draft)
            draft.replace(copy)
    finally:
        draft.unlink(missing_ok=True)


def _has_index(store: Any, name: str, folder: Path) -> bool:
    """A MindRecord file, which goes by any name, needs its index. Some stores forbid a file that they do not have."""
    index = f"{name}.db"
    try:
        return store.info(index)["type"] == "file"
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError) and not error.__cause__
        is_needed = name.endswith(".mindrecord") or (folder / _relative(index)).exists()
        if not is_permanent(error) or (is_needed and not is_absent):
            raise
        return False


def _find(store: Any, path: str) -> tuple[bool, list[str]]:
    """Whether `path` is a folder, and the files that it stands for."""
    is_web = urls.is_web(path)
    try:
        if wildcard := re.search(r"[*\[]" if is_web else r"[*\[?]", path):
            return False, list(_walk(store, path[: path.rfind("/", 0, wildcard.start()) + 1], path))
        if _is_folder(store, path, is_web):
            return True, list(_walk(store, path, None))
        return False, [path]
    except FileNotFoundError as error:
        if is_permanent(error) and not is_web:
            return False, []
        raise


def _is_folder(store: Any, path: str, is_web: bool) -> bool:
    if not is_web:
        with suppress(PermissionError):  # Credentials may cover what is in a folder, and not its name, or the reverse.
            if store.isdir(path):
                return True
    info = store.info(path)
    return info["type"] == "directory" or (is_web and info.get("mimetype") == "text/html" and store.isdir(path))


def _walk(store: Any, folder: str, pattern: str | None) -> Iterator[str]:
    """fsspec's own `glob` and `find` pass over a folder or a file that the store refuses to show."""
    from fsspec.utils import glob_translate

    for entry in store.ls(folder, detail=True):
        name = entry["name"].rstrip("/")
        is_broken_link = entry.get("islink") and not store.exists(name)
        if is_broken_link or (folder and not name.startswith(f"{folder.rstrip('/')}/")):
            continue
        if entry["type"] != "directory":
            if not (entry["name"].endswith("/") or (pattern and not re.match(glob_translate(pattern), name))):
                yield name
            continue
        parts, depth = (pattern or "**").split("/"), name.count("/") + 1
        if "**" in parts[:depth] or (parts[depth:] and re.match(glob_translate("/".join(parts[:depth])), name)):
            yield from _walk(store, entry["name"], pattern)


def _version(info: dict[str, Any]) -> str:
    """Empty if the server gives no ETag or date, so that the file is fetched at each start."""
    facts = {key: urls.shown(str(value)) for key, value in info.items() if key != "url"}
    return json.dumps(facts, sort_keys=True) if facts.keys() - _NO_VERSION else ""


def _relative(name: str) -> Path:
    return Path(*(part for part in urls.shown(name).split("/") if part not in ("", "..")))

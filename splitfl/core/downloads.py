"""Local copies of the data files that a job names by URL."""

import filecmp
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from splitfl.core import files, seeds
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
    folder = cache / seeds.digest(url).hex()[:32]
    files.make_folder(folder)
    with FileLock(folder / ".lock"):
        try:
            with reaching(), full_disk_as_error():
                if not _refresh(url, folder, key):
                    raise NoFiles(f"{key}: no data file matches {url}")
        except Refused as error:
            raise InputError(f"{key}: cannot read {url}: {error}") from None
        except Unreachable as error:
            if not (folder / _LISTING).exists():
                raise RunError(f"{key}: cannot reach {url}, and the cache has no whole copy: {error}") from None
            log.warning("%s: cannot reach %s, so the copy in the cache is used: %s", key, url, error)
        return [str(folder / name) for name in json.loads((folder / _LISTING).read_bytes())]


def _refresh(url: str, folder: Path, key: str) -> bool:
    """Returns False if nothing is there."""
    store, path = open_store(url, key)
    if any("**" in part and part != "**" for part in path.split("/")):
        raise InputError(f"{key}: in {url}, ** must stand alone between two slashes")
    is_folder, found = _find(store, path)
    if not found:
        return False
    indexes = [f"{name}.db" for name in found if not is_folder and _has_index(store, name, folder)]
    copies = {name: folder / _relative(name) for name in found + indexes}
    for name, copy in copies.items():
        version, note = _version(store.info(name)), copy.with_name(f".{copy.name}.version")
        if not (version and copy.exists() and note.exists() and note.read_text() == version):
            copy.parent.mkdir(parents=True, exist_ok=True)
            _fetch(store, name, copy, folder)
            note.write_text(version)
    listing = [path] if is_folder else [name for name in sorted(found) if name not in indexes]
    files.replace_text(folder / _LISTING, json.dumps([str(_relative(name)) for name in listing]))
    for stale in {*folder.rglob("[!.]*")} - {*copies.values()}:
        if stale.is_file():
            stale.unlink()
    return True


def _fetch(store: Any, name: str, copy: Path, folder: Path) -> None:
    draft = folder / ".draft"
    try:
        store.get_file(name, str(draft))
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
    is_web = path.startswith(("http://", "https://"))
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
    facts = {key: str(value) for key, value in info.items() if key != "url"}
    return json.dumps(facts, sort_keys=True) if facts.keys() - _NO_VERSION else ""


def _relative(name: str) -> Path:
    return Path(*(part for part in name.split("/") if part not in ("", "..")))

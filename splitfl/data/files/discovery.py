"""From the paths in a job to the files that they mean, and the files that they leave unread."""

import glob
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from splitfl.core import downloads
from splitfl.core.errors import InputError, NoFiles, reason
from splitfl.data.files import copies, tables
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config

TRAIN, EVAL = "data.train", "data.eval"
# The names under which `datasets` keeps the split that a key wants, the likeliest first.
_SPLITS = {TRAIN: ("train", "training"), EVAL: ("validation", "valid", "val", "eval", "dev", "test", "testing")}
_MAX_NAMED = 20

# Of a folder: what to read, and what that leaves unread.
Listing = tuple[list[Path], list[Path]]


class FileKind(NamedTuple):
    """The files that a dataset reads."""

    description: str
    includes: Callable[[Path], bool] = lambda _: True
    # It takes a folder and the key. Without one, a folder gives each such file in it and in its subfolders.
    listing: Callable[[Path, str], Listing] | None = None
    # The datasets differ in these two, and the rows of their stored runs depend on them.
    reads_twice_if_named_twice: bool = True
    globs_match_only_files: bool = False
    # In a folder, such files are read only if it has no others. Like workbooks, they may be notes or originals.
    yields: Callable[[Path], bool] = lambda _: False


TABLES = FileKind(f"tables ({', '.join(tables.TEXT_SUFFIXES + tables.BINARY_SUFFIXES)})", tables.is_table)


class File(NamedTuple):
    path: Path
    # The one that it was found in, unless the job names or matches the file itself.
    folder: Path | None


class Found(NamedTuple):
    files: list[File]
    unread: list[Path]


def find_files(job: ResolvedJob, run: Path, key: str, kind: FileKind, on_note: Callable[[str], None]) -> Found:
    """Those of `data.train` or `data.eval`: pattern after pattern, and each one's in the order of their paths."""
    name, given = job.key(key), patterns(job, run, key)
    files, unread = list[File](), list[Path]()
    for pattern in given:
        found = _matching(pattern, kind, key, name)
        if not found.files:
            others = f"; not read: {_named(found.unread)}" if found.unread else ""
            raise NoFiles(f"{name}: no data file matches {pattern}{others}")
        files += found.files
        unread += found.unread
    for file in files:
        if not kind.includes(file.path):
            raise InputError(
                f"{name}: {file.path} is in none of the formats that this model reads; give it {kind.description}"
            )
    if not kind.reads_twice_if_named_twice:
        firsts: dict[Path, File] = {}
        for file in files:
            firsts.setdefault(file.path.resolve(), file)
        files, unread = list(firsts.values()), [path for path in unread if path.resolve() not in firsts]
    if unread:
        on_note(f"{name}: not read: {_named(unread)}")
    spelled_out = {Path(pattern).expanduser() for pattern in given}
    suspects = [path for path, _ in files if path not in spelled_out and _is_suspect(path, key)]
    if suspects and not kind.listing:
        on_note(f"{name} includes {_named(suspects)}; if that is not meant, name its files with a glob")
    return Found(files, unread)


def cache_folder(config: Config, run: Path) -> Path:
    return Path(config.data.cache_dir).expanduser() if config.data.cache_dir else run / "cache"


def keys_to_read(job: ResolvedJob, has_demo: bool) -> list[str]:
    """Of "data.train" and "data.eval". A share that is held out comes with the former."""
    data, owner = job.data, job.party.owner
    if job.trains and owner and not data.train:
        raise InputError(f"{job.key(TRAIN)} is not set; name {owner}'s files there")
    if data.eval and data.eval_fraction and job.trains:
        raise InputError(f"give {job.key(EVAL)} or data.eval_fraction, not both")
    if data.eval_fraction and not data.eval:
        return [TRAIN]
    keys = [TRAIN] if job.trains else []
    if data.eval or (has_demo and not (data.train or owner)):
        keys.append(EVAL)
    return keys


def patterns(job: ResolvedJob, run: Path, key: str) -> list[str]:
    """Those of `data.train` or `data.eval`, as local paths."""
    given = getattr(job.data, key.removeprefix("data.")) or []
    given = [copies.located(pattern, run) for pattern in given]
    return downloads.localise(given, cache_folder(job.config, run), job.key(key))


def matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    return [path] if path.exists() else [*map(Path, sorted(glob.glob(str(path), recursive=True)))]  # noqa: PTH207


def is_split(name: str) -> bool:
    return any(name.lower() in names for names in _SPLITS.values())


def split_of(names: Iterable[str], key: str) -> str | None:
    """Of those names of splits, the one that the key wants."""
    lowered = {name.lower(): name for name in names}
    return next((lowered[one] for one in _SPLITS[key] if one in lowered), None)


def _matching(pattern: str, kind: FileKind, key: str, name: str) -> Found:
    files, unread = list[File](), list[Path]()
    for path in matches(pattern):
        is_named_folder = path == Path(pattern).expanduser() and path.is_dir()
        if kind.globs_match_only_files and not (path.is_file() or is_named_folder):
            unread.append(path)
        elif path.is_dir():
            if kind.listing:
                read, others = kind.listing(path, key)
            else:
                read, others = _preferred(kind, *_in_folder(path, kind, key, name))
            files += [File(inner, path) for inner in read]
            unread += others
        else:
            files.append(File(path, None))
    return Found([file for file in files if not _is_index(file.path)], [path for path in unread if not _is_index(path)])


def _in_folder(folder: Path, kind: FileKind, key: str, name: str) -> Listing:
    """Hidden folders are not entered."""
    if (folder / "dataset_dict.json").exists():
        splits = _listed(folder / "dataset_dict.json", "splits")
        split = split_of(splits, key)
        if not split:
            raise InputError(f"{name}: {folder} has the splits {', '.join(splits):.200}; name one's folder")
        return _in_folder(folder / split, kind, key, name)[0], [folder / one for one in splits if one != split]
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        return [folder / one for one in _listed(folder / "state.json", "_data_files")], []
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{name}: cannot read {folder}: {reason(error)}") from None
    read, unread = list[Path](), list[Path]()
    for path in entries:
        if path.name.startswith(".") or (path.is_symlink() and not path.is_file()):
            if not downloads.is_note(path):
                unread.append(path)
        elif path.is_dir():
            inner = _in_folder(path, kind, key, name)
            read, unread = read + inner[0], unread + inner[1]
        else:
            (read if path.is_file() and kind.includes(path) else unread).append(path)
    return read, unread


def _preferred(kind: FileKind, read: list[Path], unread: list[Path]) -> Listing:
    """Of a folder's files. Excel's lock files begin with ~$."""
    others = {path for path in read if tables.is_workbook(path) or kind.yields(path)}
    if len(others) == len(read):
        others = {path for path in others if path.name.startswith("~$")}
    return [path for path in read if path not in others], unread + sorted(others)


def _is_index(path: Path) -> bool:
    """Of a MindRecord file."""
    return path.suffix == ".db" and path.with_suffix("").exists()


def _is_suspect(path: Path, key: str) -> bool:
    """Whether, by its name, it is another split or no data at all."""
    others = "|".join(_SPLITS[EVAL if key == TRAIN else TRAIN])
    return bool(re.match(rf"({others}|readme|licen[cs]e)(?![a-z])", path.name, re.IGNORECASE))


def _named(paths: list[Path]) -> str:
    more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
    return ", ".join(map(str, paths[:_MAX_NAMED])) + more


def _listed(path: Path, key: str) -> list[str]:
    """Names of files or folders beside `path`, which `datasets` wrote."""
    try:
        entries = json.loads(path.read_bytes())[key]
        return [Path(entry["filename"] if isinstance(entry, dict) else entry).name for entry in entries]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not as the datasets library saves it") from None

"""From the paths in a job to the files that they mean, and the files that they leave unread."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from splitfl.core import downloads
from splitfl.core.errors import InputError, reason
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config

# The names under which `datasets` keeps the split that a key wants, the likeliest first.
_SPLITS = {"data.train": ("train",), "data.eval": ("validation", "valid", "eval", "dev", "test")}
_MAX_NAMED = 20


def cache_folder(config: Config, run: Path) -> Path:
    return Path(config.data.cache_dir).expanduser() if config.data.cache_dir else run / "cache"


def keys_to_read(job: ResolvedJob, has_demo: bool) -> list[str]:
    """Of "data.train" and "data.eval". A share that is held out comes with the former."""
    data, owner = job.data, job.party.owner
    if job.trains and owner and not data.train:
        raise InputError(f"{job.key('data.train')} is not set; name {owner}'s files there")
    if data.eval and data.eval_fraction and job.trains:
        raise InputError(f"give {job.key('data.eval')} or data.eval_fraction, not both")
    if data.eval_fraction and not data.eval:
        return ["data.train"]
    keys = ["data.train"] if job.trains else []
    if data.eval or (has_demo and not (data.train or owner)):
        keys.append("data.eval")
    return keys


def patterns(job: ResolvedJob, run: Path, key: str) -> list[str]:
    """Those of `data.train` or `data.eval`, as local paths."""
    given = getattr(job.data, key.removeprefix("data.")) or []
    return downloads.localise(given, cache_folder(job.config, run), job.key(key))


def matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    return [path] if path.exists() else [*map(Path, sorted(glob.glob(str(path), recursive=True)))]  # noqa: PTH207


def in_folder(
    job: ResolvedJob, folder: Path, key: str, wanted: Callable[[Path], bool]
) -> tuple[list[Path], list[Path]]:
    """The files to read, in the order of their paths, and all that is not read. Hidden folders are not entered."""
    if (folder / "dataset_dict.json").exists():
        splits = _listed(folder / "dataset_dict.json", "splits")
        if not (split := next((name for name in _SPLITS[key] if name in splits), None)):
            raise InputError(f"{job.key(key)}: {folder} has the splits {', '.join(splits):.200}; name one's folder")
        return in_folder(job, folder / split, key, wanted)[0], [folder / name for name in splits if name != split]
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        return [folder / name for name in _listed(folder / "state.json", "_data_files")], []
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{job.key(key)}: cannot read {folder}: {reason(error)}") from None
    read, unread = list[Path](), list[Path]()
    for path in entries:
        if path.name.startswith(".") or (path.is_symlink() and not path.is_file()):
            unread += [] if downloads.is_note(path) else [path]
        elif path.is_dir():
            inner = in_folder(job, path, key, wanted)
            read, unread = read + inner[0], unread + inner[1]
        else:
            (read if path.is_file() and wanted(path) else unread).append(path)
    return read, unread


def every_file(folder: Path) -> list[Path]:
    """All but those whose own name is hidden."""
    return [path for path in sorted(folder.rglob("[!.]*")) if path.is_file()]


def describe_unread(key: str, paths: Iterable[Path]) -> list[str]:
    """A warning, if there are any."""
    names = list(map(os.fspath, paths))
    more = f" and {len(names) - _MAX_NAMED:,} more" if names[_MAX_NAMED:] else ""
    return [f"{key}: not read: {', '.join(names[:_MAX_NAMED])}{more}"] if names else []


def describe_suspects(job: ResolvedJob, key: str, paths: Iterable[Path]) -> list[str]:
    """A warning, if files that were found in a folder are, by their names, another split or no data at all."""
    others = [name for other, names in _SPLITS.items() if other != key for name in names]
    pattern = re.compile(rf"({'|'.join(others)}|readme|licen[cs]e)(?![a-z])", re.IGNORECASE)
    names = [os.fspath(path) for path in paths if pattern.match(path.name)]
    found = f"{job.key(key)} includes {', '.join(names[:_MAX_NAMED])}; if that is not meant, name its files with a glob"
    return [found] if names else []


def _listed(path: Path, key: str) -> list[str]:
    """Names of files or folders beside `path`, which `datasets` wrote."""
    try:
        entries = json.loads(path.read_bytes())[key]
        return [Path(entry["filename"] if isinstance(entry, dict) else entry).name for entry in entries]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not as the datasets library saves it") from None

"""Where in a folder the examples are: past a wrapper, and in the split that a key wants."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from splitfl.core.errors import InputError, reason
from splitfl.data.files.discovery import TRAIN, is_split, split_of
from splitfl.data.vision.images import is_image
from splitfl.job.resolved import ResolvedJob

# What macOS adds to an archive.
_FORKS = "__MACOSX"
_EARLIER_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")


class Layout(NamedTuple):
    """Of a folder that a job names."""

    # The folder that holds the classes' subfolders, or the files that list the examples.
    root: Path
    # Those in and below the root, in the order of their paths.
    images: list[Path]
    # The root's subfolders, by name.
    classes: tuple[str, ...]
    # The other files, and the other splits' folders.
    others: list[Path]


def layout_of(folder: Path, job: ResolvedJob, key: str, is_index: Callable[[Path], bool], earlier: bool) -> Layout:
    """A file that `is_index` lists or holds examples, as a table does. `earlier` is `RowDataset.began_earlier`."""
    if earlier and not job.predicts:
        return _earlier_layout(folder)
    root, passed = folder, list[Path]()
    while inner := _inner(root, job, key, is_index):
        passed += [path for path in _entries(root) if path != inner]
        root = inner
    found = sorted(_files(root))
    images = [path for path in found if is_image(path) and not _is_hidden(path, root)]
    others = sorted(set(found) - set(images)) + passed
    return Layout(root, images, tuple(path.name for path in _subfolders(root)), others)


def split_in(name: str) -> str | None:
    """The word of a name such as Train, seg_train or val2017 that names a split."""
    return next(filter(is_split, re.findall(r"[a-z]+", name.lower())), None)


def of_split(paths: Collection[Path], job: ResolvedJob, key: str) -> list[Path]:
    """Of neighbours whose names tell their splits, those that the key wants."""
    splits = {path: split_in(path.name) or "" for path in paths}
    wanted = split_of(splits.values(), key)
    if not wanted:
        names, which = ", ".join(path.name for path in paths), "training" if key == TRAIN else "held-out"
        raise InputError(
            f"{job.key(key)}: {min(paths).parent} has no {which} split, only {names:.200}; name the one that is meant"
        )
    return [path for path, split in splits.items() if split == wanted]


def _inner(folder: Path, job: ResolvedJob, key: str, is_index: Callable[[Path], bool]) -> Path | None:
    """The subfolder to go on in. Predicting needs no classes, and reads every split."""
    files = [path for path in _entries(folder) if not path.is_dir()]
    if any(map(is_index, files)):
        return None
    filled = [one for one in _subfolders(folder) if _holds(one, lambda path: is_image(path) or is_index(path))]
    # Those that are laid out as a whole dataset is, as opposed to a class with its images in it.
    datasets = [one for one in filled if _is_dataset(one, is_index)]
    splits = _splits(filled, datasets)
    if splits and not job.predicts:
        first, *more = of_split(splits, job, key)
        if more:
            raise InputError(f"{job.key(key)}: {first} and {more[0].name} are both its split; name the one to read")
        return first
    if len(filled) == 2 and not job.predicts and any(is_split(one.name) for one in datasets):
        raise InputError(
            f"{job.key(key)}: {filled[0]} and {filled[1].name} could be splits or classes; name one split's folder,"
            " or put each class's images directly in its subfolder"
        )
    is_wrapper = len(filled) == 1 and datasets and not any(map(is_image, files))
    return filled[0] if is_wrapper else None


def _splits(filled: list[Path], datasets: list[Path]) -> list[Path]:
    """Among `car` and `bus`, `train` is a class."""
    if all(is_split(one.name) for one in filled) and (datasets or len(filled) > 1):
        return filled
    named = [one for one in filled if split_in(one.name)]
    are_several = len({split_in(one.name) for one in named}) > 1
    return named if are_several and set(named) & set(datasets) else []


def _is_dataset(folder: Path, is_index: Callable[[Path], bool]) -> bool:
    files = [path for path in _entries(folder) if not path.is_dir()]
    return any(map(is_index, files)) or not any(map(is_image, files))


def _holds(folder: Path, is_wanted: Callable[[Path], bool]) -> bool:
    return any(is_wanted(path) and not _is_hidden(path, folder) for path in _files(folder))


def _entries(folder: Path) -> list[Path]:
    """Those that a file manager shows."""
    return [folder / name for name in _names(folder) if not name.startswith(".") and name != _FORKS]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _files(folder: Path, above: Iterable[Path] = ()) -> Iterator[Path]:
    """In it and below it, through links too. Of hidden files only the images, which should not go unmentioned."""
    above = {*above, folder.resolve()}
    for name in _names(folder):
        path = folder / name
        if name == _FORKS or name.startswith("._"):
            continue
        if not path.is_dir():
            inside: Iterable[Path] = [path]
        elif path.resolve() not in above:
            inside = _files(path, above)
        else:
            continue
        yield from filter(is_image, inside) if name.startswith(".") else inside


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError as error:
        raise InputError(f"cannot read {folder}: {reason(error)}") from None


def _is_hidden(path: Path, root: Path) -> bool:
    return any(part.startswith(".") for part in path.parts[len(root.parts) :])


def _earlier_layout(folder: Path) -> Layout:
    """The classes and the rows of a run that an earlier release began depend on how that read a folder."""
    found = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    images = [path for path in found if path.suffix.lower() in _EARLIER_SUFFIXES]
    classes = tuple(sorted(path.name for path in folder.glob("[!.]*") if path.is_dir()))
    return Layout(folder, images, classes, sorted(set(found) - set(images)))

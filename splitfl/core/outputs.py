"""The guard of every file that a command writes where the user's own files may be."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from splitfl.core import files
from splitfl.core.errors import InputError, write_error

_START_BYTES = 1 << 12
# As in Linux.
_MAX_LINKS = 40


class Kind(NamedTuple):
    """What one command writes."""

    name: str
    # Tells by its content whether a file is an earlier output, which may be replaced.
    is_own: Callable[[Path], bool]
    remedy: str


def guard(path: Path, kind: Kind, reads: Iterable[Path] = ()) -> None:
    """Raises unless writing `path` loses nothing but an earlier output. `reads` are the command's input files."""
    try:
        if not path.exists() or files.is_stream(path) or descriptor(path) is not None:
            return
        if path.is_dir():
            raise InputError(f"{path} is a folder; {kind.remedy}")
        if any(one.exists() and path.samefile(one) for one in reads):
            raise InputError(f"writing {path} would overwrite a file that this command reads; {kind.remedy}")
        if path.stat().st_size and not kind.is_own(path):
            raise InputError(f"{path} exists already, and is not {kind.name}; {kind.remedy}")
    except OSError as error:
        raise write_error(path, error) from None


def write(path: Path, kind: Kind, text: str, mode: int = 0o666) -> None:
    """`mode` is for a new file. A command that takes long calls `guard` before its work too."""
    guard(path, kind)
    data = text.encode(errors="replace")
    try:
        if (number := descriptor(path)) is not None:
            # Opening it anew would lose the place at which the shell has opened a file.
            with os.fdopen(os.dup(number), "wb") as stream:
                stream.write(data)
            return
        files.make_folder(path.parent)
        with files.replacing(path) as draft:
            if not draft.exists():
                draft.touch(mode)
            draft.write_bytes(data)
    except OSError as error:
        raise write_error(path, error) from None


def descriptor(path: Path) -> int | None:
    """The open file of this process that a name such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def start_of(path: Path) -> bytes:
    """Enough to tell what kind of file it is."""
    with path.open("rb") as file:
        return file.read(_START_BYTES)

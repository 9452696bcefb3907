"""Writes that survive a crash, and the other things that several modules do with files."""

import fcntl
import hashlib
import io
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from filelock import FileLock, Timeout

from splitfl.core import vault
from splitfl.core.errors import InputError, write_error

LOCK = ".lock"
# A run that was just stopped needs a moment to let go of its folder.
_CLAIM_SECONDS = 2.0


def sync(path: Path) -> None:
    vault.sync(path)


def is_stream(path: Path) -> bool:
    """A pipe, a device or a socket."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write. After a crash at any moment, `path` is the old file or the whole new one.

    A symbolic link is written through, a pipe or a device is written to, and a file keeps its mode and its owner.
    """
    if is_stream(path):
        yield path
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        old = target.stat() if os.path.lexists(target) else None
        if old:
            draft.touch(0o600)
        yield draft
        sync(draft)
        if old:
            _copy_access(old, draft)
        draft.replace(target)
        sync(target.parent)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, path: Path) -> None:
    """As far as this user and this file system allow."""
    with suppress(OSError):
        os.chown(path, -1, old.st_gid)
        os.chown(path, old.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))


def append(path: Path, data: bytes) -> None:
    """All of it or, if the disk is full, none. One process at a time may append."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        error.filename = str(path)
        with suppress(OSError):
            os.truncate(path, size)
        raise


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def sha256(path: Path) -> str:
    with vault.open_to_read(path) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def make_folder(folder: Path, mode: int = 0o777) -> None:
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(f"the folder {folder}", error) from None


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keeps other writers out of `folder`. Any thread may end the context. The kernel frees a dead holder's lock."""
    make_folder(folder)
    lock = FileLock(folder / LOCK, thread_local=False)
    try:
        lock.acquire(timeout=_CLAIM_SECONDS)
    except Timeout:
        raise InputError(
            f"{folder} is in use by another splitfl process, or by an interrupted run that is still computing;"
            " stop it or wait for it, or choose another --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


class Pin:
    """A reader's hold on a file, until it is released or dropped. It needs no right to write."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        path.stat()  # It may have been taken away while this waited.

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


@contextmanager
def excluding_pins(path: Path) -> Iterator[bool]:
    """Yields False if the file is pinned. Otherwise nobody can pin it within the context."""
    descriptor, free = None, True
    try:
        descriptor = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        free = not isinstance(error, BlockingIOError)
    try:
        yield free
    finally:
        if descriptor is not None:
            os.close(descriptor)


def is_pinned(path: Path) -> bool:
    with excluding_pins(path) as free:
        return not free

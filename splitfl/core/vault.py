"""A folder in memory, which outlives its machine as sealed files on a disk that nobody trusts.

Code uses the folder like any other, so a file that this module has never heard of cannot reach the disk in the clear.
Syncing the folder seals all its files into one snapshot. A file that is written through `create` would not fit in
memory: it goes straight to the disk under a random name, and the folder holds only a stub with that name.
"""

import base64
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from splitfl.core import sealing

_SNAPSHOT, _DRAFT = "folder", ".draft"
_STUB = b"splitfl sealed file "
_BLOB_NAME = "[0-9a-f]{32}"
_STUB_BYTES = len(_STUB) + 32


@dataclass(frozen=True)
class Vault:
    folder: Path
    disk: Path
    # In hexadecimal.
    key: str = field(repr=False)
    # Only one process at a time may write to the disk.
    read_only: bool = False

    def restore(self) -> None:
        """Fills the folder from the disk. Raises `OSError` if that holds something else than was written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not ((self.disk / _SNAPSHOT).exists() or self._blobs()):
            return
        with self._read(_SNAPSHOT) as file:
            snapshot = json.load(file)
        for name, content in snapshot.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(base64.b64decode(content))

    def persist(self) -> None:
        """Locks and drafts, whose names begin with a dot, are left out."""
        contents = {}
        for path in self.folder.rglob("*"):
            with suppress(FileNotFoundError, IsADirectoryError):
                contents[path.relative_to(self.folder)] = path.read_bytes()
        kept = {str(name): base64.b64encode(data).decode() for name, data in contents.items() if not _is_hidden(name)}
        with self._writing(_SNAPSHOT, _DRAFT) as file:
            file.write(json.dumps(kept).encode())
        (self.disk / _DRAFT).replace(self.disk / _SNAPSHOT)
        _fsync(self.disk)
        for name in self._blobs() - set(map(_blob_in, contents.values())):
            (self.disk / name).unlink(missing_ok=True)

    @contextmanager
    def create(self, path: Path) -> Iterator[sealing.Writer]:
        if not (self.disk / _SNAPSHOT).exists():  # So that `restore` can tell a lost snapshot from none.
            self.persist()
        name = secrets.token_hex(16)
        path.write_bytes(_STUB + name.encode())
        with self._writing(name, name) as file:
            yield file
        _fsync(self.disk)

    def open(self, path: Path) -> BinaryIO:
        with path.open("rb") as file:
            name = _blob_in(file.read(_STUB_BYTES + 1))
        return self._read(name) if name else path.open("rb")

    def _blobs(self) -> set[str]:
        return {path.name for path in self.disk.glob("*") if re.fullmatch(_BLOB_NAME, path.name)}

    def _read(self, name: str) -> BinaryIO:
        return sealing.read(self.disk / name, bytes.fromhex(self.key), f"{self.folder.name}/{name}")

    @contextmanager
    def _writing(self, name: str, file_name: str) -> Iterator[sealing.Writer]:
        path = self.disk / file_name
        self.disk.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            with path.open("xb") as file:  # Never through a link that was left there.
                writer = sealing.Writer(file, bytes.fromhex(self.key), f"{self.folder.name}/{name}")
                yield writer
                writer.finish()
        except BaseException:
            path.unlink(missing_ok=True)
            raise


# This process's vaults, by their folders.
_mounted: dict[Path, Vault] = {}


def mount(vault: Vault) -> None:
    _mounted[vault.folder] = vault


def unmount(folder: Path) -> None:
    """Every vault below it."""
    for inner in list(_mounted):
        if inner.is_relative_to(folder):
            _mounted.pop(inner, None)


def holding(path: Path) -> Vault | None:
    return next(filter(None, map(_mounted.get, (path, *path.parents))), None) if _mounted else None


def open_to_read(path: Path) -> BinaryIO:
    """Any file, in a vault or not."""
    vault = holding(path)
    return vault.open(path) if vault else path.open("rb")


@contextmanager
def create(path: Path) -> Iterator[BinaryIO | sealing.Writer]:
    """A file of any size, in a vault or not."""
    vault = holding(path)
    with vault.create(path) if vault else path.open("wb") as file:
        yield file


def sync(path: Path) -> None:
    """Makes any file or folder outlast a crash of the machine. A file in a vault does so with its folder."""
    vault = holding(path)
    if not vault:
        _fsync(path)
    elif path.is_dir() and not vault.read_only and not _is_hidden(path.relative_to(vault.folder)):
        vault.persist()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_hidden(name: Path) -> bool:
    return any(part.startswith(".") for part in name.parts)


def _blob_in(content: bytes) -> str | None:
    is_stub = len(content) == _STUB_BYTES and content.startswith(_STUB)
    return content.removeprefix(_STUB).decode() if is_stub else None

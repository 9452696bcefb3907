"""Files under AES-256-GCM, a chunk at a time, so that any part can be read without the rest.

A file is a random salt and its chunks. Its own key follows from the given key, the salt and the file's name, so it
opens under no other name. A chunk's nonce is its number and whether it is the last, so none can be moved or cut off.
"""

import errno
import io
import os
import secrets
from pathlib import Path
from typing import Any, BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

CHUNK_BYTES = 1 << 18
_SALT_BYTES, _TAG_BYTES = 32, 16
_STORED_CHUNK_BYTES = CHUNK_BYTES + _TAG_BYTES


class Writer:
    """The file is whole only after `finish`."""

    def __init__(self, file: BinaryIO, key: bytes, name: str) -> None:
        salt = secrets.token_bytes(_SALT_BYTES)
        self._file, self._cipher = file, _cipher(key, salt, name)
        self._pending, self._number = bytearray(), 0
        file.write(salt)

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if len(self._pending) == CHUNK_BYTES:
                self._seal(is_last=False)
            room = CHUNK_BYTES - len(self._pending)
            self._pending += rest[:room]
            rest = rest[room:]

    def finish(self) -> None:
        self._seal(is_last=True)
        self._file.flush()
        os.fsync(self._file.fileno())

    def _seal(self, is_last: bool) -> None:
        self._file.write(self._cipher.encrypt(_nonce(self._number, is_last), self._pending, None))
        self._pending.clear()
        self._number += 1


def read(path: Path, key: bytes, name: str) -> BinaryIO:
    """Reading raises `OSError` at the first chunk that is not what was written."""
    file = path.open("rb")
    try:
        return io.BufferedReader(_Reader(file, key, name))
    except OSError:
        file.close()
        raise


class _Reader(io.RawIOBase):
    def __init__(self, file: BinaryIO, key: bytes, name: str) -> None:
        self._file, self._cipher = file, _cipher(key, file.read(_SALT_BYTES), name)
        stored = os.fstat(file.fileno()).st_size - _SALT_BYTES
        self._last = max(0, stored - 1) // _STORED_CHUNK_BYTES
        self._position, self._number, self._chunk = 0, -1, b""
        # The last chunk vouches for the length.
        self._size = self._last * CHUNK_BYTES + len(self._opened(self._last))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, start = divmod(self._position, CHUNK_BYTES)
        part = memoryview(self._opened(number))[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _opened(self, number: int) -> bytes:
        if number != self._number:
            self._file.seek(_SALT_BYTES + number * _STORED_CHUNK_BYTES)
            stored = self._file.read(_STORED_CHUNK_BYTES)
            try:
                self._chunk = self._cipher.decrypt(_nonce(number, number == self._last), stored, None)
            except InvalidTag:
                raise OSError(errno.EBADMSG, "it is not what was written under this job's key") from None
            self._number = number
        return self._chunk


def _cipher(key: bytes, salt: bytes, name: str) -> AESGCM:
    return AESGCM(HKDF(hashes.SHA256(), 32, salt, f"splitfl sealed file {name}".encode()).derive(key))


def _nonce(number: int, is_last: bool) -> bytes:
    return number.to_bytes(11) + bytes([is_last])

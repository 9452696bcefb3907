"""A party's secret, and the random numbers that follow from it. Nobody else can compute or predict them."""

import hashlib
import hmac
import math
import secrets
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from splitfl.core import files, seeds
from splitfl.core.errors import InputError, full_disk_as_error

FILE = "secret"
_BYTES = 32
_BLOCK = 1 << 20


class Secret:
    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or secrets.token_bytes(_BYTES)

    @classmethod
    def of_seed(cls, seed: int) -> "Secret":
        return cls(seeds.digest("secret", seed))

    @classmethod
    def kept_in(cls, folder: Path, may_create: bool) -> "Secret":
        path = folder / FILE
        try:
            if may_create and not path.exists():
                with full_disk_as_error(), files.replacing(path) as draft:
                    draft.touch(0o600)
                    draft.write_bytes(secrets.token_bytes(_BYTES))
            key = path.read_bytes()
            if len(key) == _BYTES:
                return cls(key)
        except OSError as error:
            raise InputError(f"cannot use {path}: {error.strerror}; this run's noise follows from it") from None
        raise InputError(f"{path} is damaged; restore it from a backup")

    @property
    def fingerprint(self) -> str:
        return self._derive("fingerprint").hex()

    def key_for(self, *purpose: object) -> bytes:
        """The key of another secret, which tells nothing of this one."""
        return self._derive("key", *purpose)

    def uniform(self, shape: tuple[int, ...], *key: object) -> np.ndarray:
        """Strictly between 0 and 1, from AES-256 in counter mode under a key of its own."""
        return ((self._words(shape, *key) >> np.uint64(12)) + 0.5) / 2.0**52

    def integers(self, shape: tuple[int, ...], bound: int, *key: object) -> np.ndarray:
        """From 0 up to `bound`, which must lie just under a power of two for them to be even."""
        return (self._words(shape, *key) % np.uint64(bound)).astype(np.int64)

    def uniform_by_row(self, rows: np.ndarray, *key: object) -> np.ndarray:
        """From 0 to 1: one number for each row, which follows from its bytes alone."""
        own = self._derive(*key)
        digests = b"".join(hmac.digest(own, row.tobytes(), "sha256")[:8] for row in rows)
        return np.frombuffer(digests, "<u8") / 2.0**64

    def normal(self, shape: tuple[int, ...], *key: object) -> np.ndarray:
        """By Box and Muller's method, a block at a time, so that a large table needs no more memory than itself."""
        values = np.empty(math.prod(shape), np.float32)
        for start in range(0, values.size, _BLOCK):
            block = values[start : start + _BLOCK]
            lengths, turns = self.uniform((2, (block.size + 1) // 2), *key, start)
            radii, angles = np.sqrt(-2 * np.log(lengths)), (2 * np.pi * turns).astype(np.float32)
            block[:] = np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[: block.size]
        return values.reshape(shape)

    def _words(self, shape: tuple[int, ...], *key: object) -> np.ndarray:
        stream = Cipher(algorithms.AES(self._derive(*key)), modes.CTR(bytes(16))).encryptor()
        return np.frombuffer(stream.update(bytes(8 * math.prod(shape))), "<u8").reshape(shape)

    def _derive(self, *key: object) -> bytes:
        return hmac.digest(self._key, seeds.digest(*key), hashlib.sha256)

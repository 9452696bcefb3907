"""Ids as points of ristretto255, multiplied by a secret. The group's arithmetic is libsodium's."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

POINT_BYTES, TAG_BYTES = 32, 16
_DOMAIN = b"splitfl id 1\0"
_IDS_A_TASK = 256


class Blinder:
    """Holds one secret, for one intersection. Multiplying by two secrets gives the same point in either order."""

    def __init__(self) -> None:
        import rbcl

        self._sodium, self._secret = rbcl, rbcl.crypto_core_ristretto255_scalar_random()

    def blind(self, ids: Sequence[str]) -> bytes:
        def point(id_: str) -> bytes:
            hashed = self._sodium.crypto_core_ristretto255_from_hash(hashlib.sha512(_DOMAIN + id_.encode()).digest())
            return self._sodium.crypto_scalarmult_ristretto255(self._secret, hashed)

        return _on_all_cores(point, ids)

    def tags(self, points: bytes) -> bytes:
        """Of another party's blinded ids. Raises ValueError for bytes that are no points."""

        def tag(start: int) -> bytes:
            twice = self._sodium.crypto_scalarmult_ristretto255(self._secret, points[start : start + POINT_BYTES])
            return hashlib.sha256(twice).digest()[:TAG_BYTES]

        try:
            return _on_all_cores(tag, range(0, len(points), POINT_BYTES))
        except RuntimeError as error:
            raise ValueError from error


def _on_all_cores(work: Callable[[Any], bytes], items: Sequence[Any]) -> bytes:
    """libsodium runs without Python's lock."""
    if len(items) <= _IDS_A_TASK:
        return b"".join(map(work, items))
    parts = (items[start : start + _IDS_A_TASK] for start in range(0, len(items), _IDS_A_TASK))
    with ThreadPoolExecutor(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ) as pool:
        return b"".join(pool.map(lambda part: b"".join(map(work, part)), parts))

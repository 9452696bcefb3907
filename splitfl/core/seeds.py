"""All randomness is a function of a key, so a replay draws what the first run drew."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np

# Stages on different engines may be threads of one process.
_GLOBAL_GENERATORS = threading.RLock()


def digest(*key: object) -> bytes:
    return hashlib.sha256("\0".join(map(str, key)).encode()).digest()


def generator(*key: object) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(int.from_bytes(digest(*key), "little")))


@contextmanager
def in_global_generators(*key: object) -> Iterator[None]:
    """For a user's code that draws from `random` or `numpy.random`. They are left as they were found."""
    with _GLOBAL_GENERATORS:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(digest(*key))
        np.random.seed(np.frombuffer(digest(*key), np.uint32))
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class Draws(Protocol):
    def normal(self, shape: tuple[int, ...], *key: object) -> np.ndarray: ...

    def uniform(self, shape: tuple[int, ...], *key: object) -> np.ndarray: ...


class Seeded(NamedTuple):
    """Draws that whoever knows the seed can repeat."""

    seed: int

    def normal(self, shape: tuple[int, ...], *key: object) -> np.ndarray:
        return generator(self.seed, *key).standard_normal(shape, np.float32)

    def uniform(self, shape: tuple[int, ...], *key: object) -> np.ndarray:
        return generator(self.seed, *key).random(shape)


def keep_mask(shape: tuple[int, ...], rate: float, *key: object) -> np.ndarray:
    """A dropout mask: each entry is False with probability `rate`, to the nearest 2**-16."""
    size = int(np.prod(shape))
    draws = generator(*key).bit_generator.random_raw((size + 3) // 4).view(np.uint16)
    return (draws[:size] >= min(round(rate * 2**16), 2**16 - 1)).reshape(shape)


def permute(index: int, size: int, *key: object) -> int:
    """Where a shuffle of `range(size)` puts `index`. A Feistel network, so no table grows with `size`."""
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for round_ in range(6):
            left, right = right, left ^ (int.from_bytes(digest(*key, round_, right), "little") & mask)
        index = left << bits | right
        if index < size:
            return index

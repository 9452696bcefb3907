"""A pool for owners whose tables are all in this process, as they are for `splitfl verify`."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from splitfl.data.tabular.pooled import Pool

T = TypeVar("T")


class _Member:
    def __init__(self, number: int, parts: list[Any], barrier: threading.Barrier) -> None:
        self._number, self._parts, self._barrier = number, parts, barrier

    def total(self, numbers: np.ndarray) -> np.ndarray:
        return np.sum(self._everyones(numbers), 0, np.float64)

    def union(self, texts: Collection[str]) -> list[str]:
        return sorted(set().union(*self._everyones(texts)))

    def _everyones(self, own: Any) -> list[Any]:
        self._parts[self._number] = own
        self._barrier.wait()
        found = list(self._parts)
        self._barrier.wait()
        return found


def in_one_process(owners: Sequence[T], work: Callable[[T, Pool], None]) -> None:
    parts, barrier = [None] * len(owners), threading.Barrier(max(1, len(owners)))

    def take_part(number: int) -> None:
        try:
            work(owners[number], _Member(number, parts, barrier))
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(barrier.parties) as threads:
        ended = [threads.submit(take_part, number) for number in range(len(owners))]
    errors = [error for one in ended if (error := one.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))

"""Which rows are held out, and which make each step. Stored runs depend on every choice here."""

import functools
import math
from collections.abc import Hashable
from enum import Enum, auto

import numpy as np

from splitfl.core import seeds
from splitfl.data.batches import batches_in
from splitfl.job.resolved import ResolvedJob


class LastBatch(Enum):
    """What becomes of an epoch's last batch, if too few rows are left for it."""

    SHORT = auto()
    # Padding would show in a batch norm.
    DROPPED = auto()
    # The next epoch's first rows fill it.
    FILLED = auto()


class Sampler:
    def __init__(self, rows: int, batch_size: int, seed: int | None, last: LastBatch) -> None:
        """Without a `seed`, the rows stay in order."""
        self._rows, self._size, self._seed, self._last = rows, batch_size, seed, last
        self.rows_an_epoch = rows - rows % batch_size if last is LastBatch.DROPPED else rows
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)

    @classmethod
    def of(cls, job: ResolvedJob, rows: int, last: LastBatch) -> "Sampler":
        return cls(rows, job.config.train.batch_size, job.config.seed if job.data.shuffle else None, last)

    def rows_of_step(self, step: int) -> np.ndarray:
        if self._last is LastBatch.FILLED:
            epochs, places = np.divmod(np.arange((step - 1) * self._size, step * self._size), self._rows)
            if self._seed is None:
                return places
            return np.concatenate([self._order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()])
        epoch, batch = divmod(step - 1, batches_in(self.rows_an_epoch, self._size))
        places = rows_in_order(batch, self._size, self._rows)
        if self._seed is None:
            return places
        return np.array([seeds.permute(place, self._rows, self._seed, "order", epoch) for place in places.tolist()])

    def _shuffled(self, epoch: int) -> np.ndarray:
        """A table's batches are too large to be shuffled a row at a time."""
        assert self._seed is not None
        return np.argsort(
            seeds.generator(self._seed, "order", epoch).bit_generator.random_raw(self._rows), kind="stable"
        )


def rows_in_order(batch: int, batch_size: int, rows: int) -> np.ndarray:
    """Batches are numbered from 0, and the last may be short."""
    return np.arange(batch * batch_size, min(rows, (batch + 1) * batch_size))


def is_held_out(index: int, fraction: float) -> bool:
    """One of each run of 1 / `fraction` items, and always the first. It needs no count, so it works on a stream."""
    return index == _chosen(math.floor(index * fraction + 1e-9), fraction)


def is_held_out_by_content(identity: Hashable, fraction: float) -> bool:
    """For DP-SGD. By places, one record more would move many others in and out of training, and the model show it."""
    return int.from_bytes(seeds.digest("held out by content", identity)[:8], "little") < fraction * 2**64


def hold_out(rows: np.ndarray, fraction: float, first: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Those to train on, and those held out. In a stream, `first` is how many rows came before these."""
    held = np.array([is_held_out(first + index, fraction) for index in range(len(rows))], bool)
    return rows[~held], rows[held]


@functools.lru_cache(maxsize=16)
def _chosen(run: int, fraction: float) -> int:
    start, stop = (math.ceil((edge - 1e-9) / fraction) for edge in (run, run + 1))
    return start + int.from_bytes(seeds.digest("held out", run)[:8], "little") % (stop - start) if run else 0

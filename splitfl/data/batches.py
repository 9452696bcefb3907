"""What a language model reads from its rows, and how any batch is divided."""

import functools
from dataclasses import dataclass

import numpy as np

from splitfl.core.tensors import IDS, LABELS, STARTS, WEIGHTS, Tensors
from splitfl.data.text.rows import START, counted


@dataclass(frozen=True)
class Batch:
    """Arrays of (rows, seq_length)."""

    inputs: np.ndarray
    labels: np.ndarray
    counted: np.ndarray
    # 1 where a document starts. Positions and the attention mask both follow from it.
    starts: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray, eod_reset: bool) -> "Batch":
        ids = rows & (START - 1)
        starts = ((rows[:, :-1] & START != 0) & eod_reset).astype(np.uint8)
        starts[:, 0] = 1
        return cls(ids[:, :-1], ids[:, 1:], counted(rows), starts)

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """The distinct input ids, in order."""
        return np.unique(self.inputs)

    def read(self, rows: range) -> Tensors:
        return {IDS: self.inputs[rows], STARTS: self.starts[rows]}

    def targets(self, rows: range, share: float) -> Tensors:
        """What the head takes besides the activations. `share` is the weight of a counted token."""
        weights = self.counted[rows] * np.float32(share)
        return {STARTS: self.starts[rows], LABELS: self.labels[rows], WEIGHTS: weights}


def batches_in(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def micro_batches(batch_size: int, count: int) -> list[range]:
    """Sizes differ by at most one, the larger first."""
    size, larger = divmod(batch_size, count)
    edges = [index * size + min(index, larger) for index in range(count + 1)]
    return [range(edges[index], edges[index + 1]) for index in range(count)]

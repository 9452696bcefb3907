"""Which rows make a step, and what the model reads from them."""

from dataclasses import dataclass

import numpy as np

from splitfl import seeds
from splitfl.data.corpus import PAD, counted


@dataclass(frozen=True)
class Batch:
    """Arrays of (rows, seq_length)."""

    inputs: np.ndarray
    labels: np.ndarray
    counted: np.ndarray
    # 1 where a document starts. Positions and the attention mask both follow from it.
    starts: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray, eod_id: int | None, eod_reset: bool) -> "Batch":
        ids = np.where(rows == PAD, 0, rows)
        starts = np.zeros(ids[:, 1:].shape, np.uint8)
        starts[:, 0] = 1
        if eod_reset and eod_id is not None:
            starts[:, 1:] = rows[:, :-2] == eod_id
        return cls(ids[:, :-1], ids[:, 1:], counted(rows, eod_id), starts)

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct input ids, and each input's place among them."""
        ids, places = np.unique(self.inputs, return_inverse=True)
        return ids, places.reshape(self.inputs.shape)


def batches_in(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def rows_of_step(step: int, rows: int, batch_size: int, seed: int | None) -> list[int]:
    """Each epoch takes every row once, so its last batch may be short. Without a seed, rows stay in order."""
    epoch, batch = divmod(step - 1, batches_in(rows, batch_size))
    places = range(batch * batch_size, min(rows, (batch + 1) * batch_size))
    return [place if seed is None else seeds.permute(place, rows, seed, "order", epoch) for place in places]


def micro_batches(batch_size: int, count: int) -> list[slice]:
    """Sizes differ by at most one, the larger first."""
    size, larger = divmod(batch_size, count)
    edges = [index * size + min(index, larger) for index in range(count + 1)]
    return [slice(edges[index], edges[index + 1]) for index in range(count)]

"""How a micro-batch's rows are shared among the ranks, and put together again.

A tensor has a row for each example, or is a scalar, which is taken to be a mean over the rows.
"""

from dataclasses import replace

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import Tensors
from splitfl.data.batches import micro_batches
from splitfl.engines.stage import MicroBatch


class Shares:
    """A rank that is left without a row must still join in the collectives. It takes the first, to no effect."""

    def __init__(self, micro: MicroBatch, ranks: int) -> None:
        self._micro, self._rows = micro, len(micro.rows)
        self._shares = [share for share in micro_batches(self._rows, ranks) if share]
        self._weights = [np.float32(len(share) / self._rows) for share in self._shares]

    def micro_batch(self, rank: int) -> MicroBatch:
        return replace(self._micro, rows=self._micro.rows[self._share(rank)])

    def inputs(self, tensors: Tensors, rank: int) -> Tensors:
        _check(tensors, self._rows)
        return {name: array[self._share(rank)] if array.ndim else array for name, array in tensors.items()}

    def outputs(self, parts: list[Tensors]) -> Tensors:
        for part, share in zip(parts, self._shares, strict=False):
            _check(part, len(share))
        return self._joined(parts, self._weights)

    def output_gradients(self, tensors: Tensors, rank: int) -> Tensors:
        ours = self.inputs(tensors, rank)
        if rank >= len(self._shares):
            return {name: np.zeros_like(array) for name, array in ours.items()}
        return {name: a if a.ndim else np.asarray(a * self._weights[rank]) for name, a in ours.items()}

    def input_gradients(self, parts: list[Tensors]) -> Tensors:
        return self._joined(parts, [np.float32(1)] * len(self._shares))

    def _share(self, rank: int) -> slice:
        share = self._shares[rank] if rank < len(self._shares) else range(1)
        return slice(share.start, share.stop)

    def _joined(self, parts: list[Tensors], weights: list[np.float32]) -> Tensors:
        joined = dict(parts[0])
        for name, first in joined.items():
            arrays = [part[name] for part in parts[: len(self._shares)]]
            if first.ndim:
                joined[name] = np.concatenate(arrays)
            elif first.dtype.kind == "f":
                with np.errstate(all="ignore"):
                    joined[name] = np.asarray(np.dot(arrays, weights), first.dtype)
        return joined


def cut_short(micro: MicroBatch, tensors: Tensors) -> MicroBatch:
    """An evaluation of examples may end on a short batch, which only its tensors show."""
    rows = max((len(array) for array in tensors.values() if array.ndim), default=None)
    return micro if micro.training else replace(micro, rows=micro.rows[:rows])


def _check(tensors: Tensors, rows: int) -> None:
    for name, array in tensors.items():
        if array.ndim and len(array) != rows:
            raise InputError(
                f"a backbone on several ranks needs a row for each example in {name}, or a scalar,"
                f" but for {rows} examples its shape is {array.shape}",
                public=True,
            )

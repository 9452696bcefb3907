"""A batch's token embeddings, from the table's rows for its distinct ids, and the gradients of those rows."""

from typing import NamedTuple, Protocol

import numpy as np

from splitfl.core.tensors import HIDDEN, IDS, ROWS, Layout, Tensors, TensorType
from splitfl.engines.stage import Stage, tied_rows


class TokenBatch(Protocol):
    @property
    def ids(self) -> np.ndarray:
        """The distinct input ids, in order."""

    def read(self, rows: range) -> Tensors:
        """Those rows' ids, and what goes with them."""


class TiedTable(NamedTuple):
    """An embedding table that both ends use. The head holds it, and sends the embedding each batch's rows."""

    width: int
    # The rows' gradients then go back to the head.
    is_trained: bool

    def rows(self, batch: TokenBatch, stage: Stage) -> Tensors:
        return {ROWS: tied_rows(stage).read_rows(batch.ids)}

    def layout(self, batch: TokenBatch) -> Layout:
        return {ROWS: TensorType("float32", (len(batch.ids), self.width))}


class Lookup:
    """A batch as the first stage takes it."""

    def __init__(
        self, batch: TokenBatch, table: np.ndarray | None = None, pad_id: int | None = None, trained: bool = False
    ) -> None:
        """`table` has a row for each of `batch.ids`. Without one, the stage takes the batch as it is read."""
        self._batch, self._table, self._pad_id = batch, table, pad_id
        self._total = np.zeros_like(table) if trained and table is not None else None
        # By a micro-batch's first row: each token's place among `batch.ids`.
        self._places: dict[int, np.ndarray] = {}

    def inputs(self, rows: range) -> Tensors:
        found = self._batch.read(rows)
        if self._table is None:
            return found
        self._places[rows.start] = np.searchsorted(self._batch.ids, found[IDS])
        return found | {HIDDEN: self._table[self._places[rows.start]]}

    def add(self, rows: range, gradients: Tensors) -> None:
        """As `np.add.at` does, which is several times slower."""
        if gradients and self._total is not None:
            places = self._places[rows.start].reshape(-1)
            order = np.argsort(places, kind="stable")
            distinct, firsts = np.unique(places[order], return_index=True)
            with np.errstate(over="ignore", invalid="ignore"):
                self._total[distinct] += np.add.reduceat(gradients[HIDDEN].reshape(len(places), -1)[order], firsts)

    def row_gradients(self) -> Tensors:
        """As in transformers, looking the padding token up does not train its vector."""
        if self._total is None:
            return {}
        self._total[self._batch.ids == self._pad_id] = 0
        return {ROWS: self._total}

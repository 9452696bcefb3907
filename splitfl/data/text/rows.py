"""Rows of `seq_length + 1` ids: the inputs, and shifted by one, the labels. An id's high bits are flags."""

from collections.abc import Callable

import numpy as np

ID = np.dtype("<i4")
# This token starts a document.
START = 1 << 29
# The loss does not count this token as a label. With the id 0, it is padding.
UNCOUNTED = 1 << 30


def flagged(rows: np.ndarray, eod_id: int | None) -> np.ndarray:
    """What follows the end of a document starts one, and cannot be predicted."""
    rows = rows.astype(ID)
    if eod_id is not None:
        rows[:, 1:][rows[:, :-1] == eod_id] |= START | UNCOUNTED
    return rows


def counted(rows: np.ndarray) -> np.ndarray:
    return rows[:, 1:] & UNCOUNTED == 0


class Packer:
    """Turns what it is given into rows, in order. Text and examples never share a row."""

    def __init__(
        self, seq_length: int, eod_id: int | None, emit: Callable[[np.ndarray], None], packs: bool = True
    ) -> None:
        """Unless it `packs`, each example has a row of its own."""
        self._packs = packs
        self._width, self._eod_id, self._emit = seq_length + 1, eod_id, emit
        self._text, self._examples, self._filled = np.empty(0, ID), list[np.ndarray](), 0

    def add_ids(self, block: np.ndarray) -> None:
        """Flat ids are cut into rows that overlap by one, so that every id but the first is a label once."""
        self._flush_examples()
        if block.ndim == 2:
            self._emit(flagged(block, self._eod_id))
            return
        self._text = np.concatenate([self._text, block.astype(ID, copy=False)])
        if len(self._text) >= self._width:
            rows = np.lib.stride_tricks.sliding_window_view(self._text, self._width)[:: self._width - 1]
            self._emit(flagged(rows, self._eod_id))
            self._text = self._text[len(rows) * (self._width - 1) :]

    def add_example(self, ids: np.ndarray, answers: np.ndarray) -> bool:
        """An example stays whole, but for what a row cannot hold. False if that leaves nothing to count."""
        self._flush_text()
        if not answers[1 : self._width].any():
            return False
        example = np.where(answers, ids, ids.astype(ID) | UNCOUNTED).astype(ID)[: self._width]
        example[0] |= START | UNCOUNTED
        if not self._packs or self._filled + len(example) > self._width:
            self._flush_examples()
        self._examples.append(example)
        self._filled += len(example)
        return True

    def flush(self) -> None:
        """Pads the last row."""
        self._flush_text()
        self._flush_examples()

    def _flush_text(self) -> None:
        if len(self._text) > 1:
            self._emit(flagged(self._padded(self._text), self._eod_id))
        self._text = self._text[:0]

    def _flush_examples(self) -> None:
        if self._examples:
            self._emit(self._padded(np.concatenate(self._examples)))
        self._examples, self._filled = [], 0

    def _padded(self, ids: np.ndarray) -> np.ndarray:
        row = np.full((1, self._width), UNCOUNTED, ID)
        row[0, : len(ids)] = ids
        return row


def padding(rows: np.ndarray) -> np.ndarray:
    """Which labels are padding: the run of uncounted zeros at a row's end."""
    return np.logical_and.accumulate(rows[:, :0:-1] & ~START == UNCOUNTED, axis=1)[:, ::-1]

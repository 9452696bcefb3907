"""Rows of `seq_length + 1` ids: the inputs, and shifted by one, the labels. An id's high bits are flags."""

from collections.abc import Iterable, Iterator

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


def cut(blocks: Iterable[np.ndarray], seq_length: int, eod_id: int | None) -> Iterator[np.ndarray]:
    """Cuts flat ids into rows that overlap by one, so that every id but the first is a label once."""
    rest = np.empty(0, ID)
    for block in blocks:
        if block.ndim == 2:
            yield flagged(block, eod_id)
            continue
        rest = np.concatenate([rest, block.astype(ID)])
        if len(rest) > seq_length:
            rows = np.lib.stride_tricks.sliding_window_view(rest, seq_length + 1)[::seq_length]
            yield flagged(rows, eod_id)
            rest = rest[len(rows) * seq_length :]
    if len(rest) > 1:
        yield flagged(_padded(rest, seq_length), eod_id)


def pack(examples: Iterable[tuple[np.ndarray, np.ndarray]], seq_length: int) -> Iterator[np.ndarray]:
    """Fills each row with whole examples. Each is its ids, and whether the loss counts them."""
    row = np.empty(0, ID)
    for ids, answers in examples:
        example = np.where(answers, ids, ids | UNCOUNTED).astype(ID)[: seq_length + 1]
        example[:1] |= START | UNCOUNTED
        if not counted(example[None]).any():
            continue
        if len(row) + len(example) > seq_length + 1:
            yield _padded(row, seq_length)
            row = row[:0]
        row = np.concatenate([row, example])
    if len(row):
        yield _padded(row, seq_length)


def _padded(ids: np.ndarray, seq_length: int) -> np.ndarray:
    return np.pad(ids, (0, seq_length + 1 - len(ids)), constant_values=UNCOUNTED)[None]

"""Examples whose answers are scored whole, and the rows into which a micro-batch's sequences are packed."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.tensors import BRANCH, Tensors
from splitfl.data.batches import Batch

# Rows have few lengths, since MindSpore compiles its layers anew for each shape.
_LENGTHS, _LEAST_STRIDE = 16, 32


class Tokens(NamedTuple):
    """A prompt and its answer."""

    ids: np.ndarray
    # Whether each belongs to the answer. The first never does.
    counted: np.ndarray

    @classmethod
    def of(cls, prompt: np.ndarray, answer: np.ndarray) -> "Tokens":
        ids = np.concatenate([prompt, answer]).astype(np.int32)
        return cls(ids, np.arange(len(ids)) >= len(prompt))

    @property
    def prompt(self) -> np.ndarray:
        return self.ids[: self.counted.argmax()] if self.counted.any() else self.ids

    @property
    def answer(self) -> np.ndarray:
        return self.ids[self.counted]


class Example(NamedTuple):
    sequences: Sequence[Tokens]
    # What its objective keeps of the record, or has worked out.
    values: Mapping[str, Any]


class RowLimits(NamedTuple):
    longest: int
    # An example's sequences may share their prompt, as branches of one document.
    has_branches: bool


class _Document(NamedTuple):
    """Some sequences that begin with the same `shared` tokens, none of which has an answer's token as its label."""

    sequences: list[Tokens]
    shared: int

    @property
    def size(self) -> int:
        return self.shared + sum(len(one.ids) - 1 - self.shared for one in self.sequences)


class Packed:
    """Some examples in as few tokens as will hold them."""

    def __init__(self, examples: Sequence[Example], limits: RowLimits) -> None:
        documents = [document for example in examples for document in _documents(example.sequences, limits)]
        shape, places = _layout([document.size for document in documents], limits.longest)
        inputs, labels = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        counted, starts = np.zeros(shape, bool), np.zeros((shape[0], shape[1] + 1), np.uint8)
        starts[:, 0] = 1
        numbers = [np.empty(0, int)]
        for document, (row, first) in zip(documents, places, strict=True):
            shared, start = document.shared, first + document.shared
            inputs[row, first:start] = document.sequences[0].ids[:shared]
            for ids, is_answer in ((one.ids[shared:], one.counted[shared + 1 :]) for one in document.sequences):
                span = row, slice(start, start + len(is_answer))
                inputs[span], labels[span], counted[span], starts[row, start] = ids[:-1], ids[1:], is_answer, BRANCH
                numbers.append(row * shape[1] + start + np.flatnonzero(is_answer))
                start += len(is_answer)
            starts[row, [first, start]] = 1  # Padding is a document of its own.
        self._rows = Batch(inputs, labels, counted, np.ascontiguousarray(starts[:, :-1]))
        # For each token of the answers: its place among the rows' counted tokens.
        self._order = np.searchsorted(np.flatnonzero(counted), np.concatenate(numbers))
        lengths = np.array([int(one.counted.sum()) for one in sequences_of(examples)], int)
        # A row for each sequence, which is true for each token of its answer.
        self.mask = np.arange(lengths.max(initial=0)) < lengths[:, None]

    def inputs(self) -> Tensors:
        return self._rows.read(range(len(self._rows.inputs)))

    def targets(self) -> Tensors:
        return self._rows.targets(range(len(self._rows.inputs)), 1)

    def by_sequence(self, counted: np.ndarray) -> np.ndarray:
        """From values for the rows' counted tokens to the shape of the mask, with zeros outside it."""
        found = np.zeros(self.mask.shape + counted.shape[1:], counted.dtype)
        found[self.mask] = counted[self._order]
        return found

    def by_token(self, by_sequence: np.ndarray) -> np.ndarray:
        """The reverse."""
        found = np.empty((len(self._order), *by_sequence.shape[2:]), np.float32)
        found[self._order] = by_sequence[self.mask]
        return found


class Examples:
    """A batch. Its "rows" are examples, and those of a micro-batch are packed together."""

    def __init__(self, examples: Sequence[Example], limits: RowLimits) -> None:
        self.examples, self._limits = examples, limits
        self._packed: dict[range, Packed] = {}

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """The distinct input ids, in order, with that of padding."""
        inputs = (one.ids[:-1] for one in sequences_of(self.examples))
        return np.unique(np.concatenate([np.zeros(1, np.int32), *inputs]))

    def packed(self, rows: range) -> Packed:
        if rows not in self._packed:
            self._packed[rows] = Packed(self.examples[rows.start : rows.stop], self._limits)
        return self._packed[rows]

    def read(self, rows: range) -> Tensors:
        return self.packed(rows).inputs()

    def targets(self, rows: range, share: float) -> Tensors:
        """The weights only mark the answers. It is the objective that weighs their tokens."""
        return self.packed(rows).targets()


def sequences_of(examples: Sequence[Example]) -> list[Tokens]:
    return [one for example in examples for one in example.sequences]


def _documents(sequences: Sequence[Tokens], limits: RowLimits) -> Iterator[_Document]:
    """In order. What does not fit in one row gets another copy of the prompt."""
    shared = min(len(one.prompt) for one in sequences) - 1
    is_same = np.all([one.ids[:shared] == sequences[0].ids[:shared] for one in sequences], axis=0)
    shared = int(np.logical_and.accumulate(is_same).sum())
    if not (limits.has_branches and shared and sequences[1:]):
        yield from (_Document([one], 0) for one in sequences)
        return
    document = _Document([], shared)
    for one in sequences:
        if document.size + len(one.ids) - 1 - shared > limits.longest:
            yield document
            document = _Document([], shared)
        document.sequences.append(one)
    yield document


def _layout(sizes: list[int], longest: int) -> tuple[tuple[int, int], list[tuple[int, int]]]:
    """The rows' shape, and each document's row and first column."""
    stride, least = max(_LEAST_STRIDE, -(-longest // _LENGTHS)), max(sizes, default=1)
    lengths = [length for length in (*range(stride, longest, stride), longest) if length >= least]
    choices = [_first_fit(sizes, length) for length in lengths]
    return min(choices, key=lambda choice: choice[0][0] * choice[0][1])


def _first_fit(sizes: list[int], length: int) -> tuple[tuple[int, int], list[tuple[int, int]]]:
    filled, places = [0], [(0, 0)] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        row = next((row for row, taken in enumerate(filled) if taken + sizes[index] <= length), len(filled))
        if row == len(filled):
            filled.append(0)
        places[index] = row, filled[row]
        filled[row] += sizes[index]
    return (len(filled), length), places

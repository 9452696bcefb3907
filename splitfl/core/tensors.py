"""The core's currency: named NumPy arrays."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

# Importing ml_dtypes also teaches NumPy the name "bfloat16". Importing MindSpore gives that name to a type of its own.
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

Tensors = dict[str, np.ndarray]

# The names of the tensors that a language model's stages take and give.
HIDDEN = "hidden"  # (rows, length, width): token embeddings into the embedding, and the activations at both cuts
STARTS = "starts"  # (rows, length): 1 where a document starts
# In its place: another ending of the document starts, which follows the tokens before that document's first ending.
BRANCH = 2
ROWS = "rows"  # (ids, width): rows of the embedding table, or their gradients
LABELS = "labels"  # (rows, length), into the head
WEIGHTS = "loss.weights"  # into the head: each loss's share in what is minimised, or 0
LOSSES = "losses"  # (rows, length), out of the head. Any value, where the weight is 0
# A model of the user's own names the tensors at its cuts itself. Its losses and their weights are (rows,).
LABEL_PREFIX = "labels."
SCORES = "scores"  # (rows, classes), or (rows,) for two: out of the head, if it has any
# A model that transformers builds takes these under its own names.
IDS, SEGMENTS, PIXELS = "input_ids", "token_type_ids", "pixel_values"
EXTENTS = "extents"  # (rows, 2) or (rows, 4): a row's length, or its height and width, and then the same with padding
BOXES = "boxes"  # (rows, objects, 4), into and out of a detector's head
PREDICTED = "predicted"  # (rows, length), out of the head: each token's likeliest label
WRITTEN = "written"  # (rows, length), out of a head that generates: the ids of the texts that it writes
FEATURES, CATEGORIES = "features", "categories"  # into a table's embedding: (rows, inputs), and rows of its table
BINS, ROW_KEYS = "bins", "row_keys"  # into a scorecard's: (rows, columns), and (rows,) digests of the ids
ROW_WEIGHTS = "weights"  # (rows,), beside a table's labels
BLANK = -1  # in place of a bin, for a column that is left out
NO_LABEL = -100
# The name of the embedding's last matrix under `privacy.narrow`.
NARROWING = "narrow.weight"

# In an optimizer's state, before a weight's name. The moments are "m" and "v".
AVERAGE, BEST, REFERENCE = "average", "best", "reference"


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


Layout = dict[str, TensorType]


class Lazy(Mapping[str, np.ndarray]):
    """Tensors that are read one at a time, so that no process holds a second copy of a model."""

    def __init__(self, layout: Layout, read: Callable[[str], np.ndarray]) -> None:
        self.layout = layout
        self._read = read

    @classmethod
    def of(cls, tensors: Tensors) -> "Lazy":
        return cls(layout_of(tensors), tensors.__getitem__)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.layout:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.layout

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout)

    def __len__(self) -> int:
        return len(self.layout)

    def __or__(self, other: "Lazy") -> "Lazy":
        return Lazy(self.layout | other.layout, lambda name: (other if name in other else self)[name])

    def only(self, names: Iterable[str]) -> "Lazy":
        return Lazy({name: self.layout[name] for name in names}, self._read)


def layout_of(tensors: Tensors) -> Layout:
    return {name: TensorType(array.dtype.name, array.shape) for name, array in tensors.items()}


def floating(tensors: Tensors) -> Tensors:
    """The tensors that have gradients."""
    return {name: array for name, array in tensors.items() if array.dtype.kind == "f"}


def all_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(array).all() for array in floating(tensors).values())

"""What a custom model's input arrays were like in training, against which those to be scored are checked."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.archives import form_of
from splitfl.data.labels import Fitted

# A magnitude is far from training if it is this many times above or below nearly all of those.
_FAR = 5
_USUAL = (0.01, 0.99)
# Rows of up to this many floating-point numbers are a table's, whose columns have units of their own.
_MAX_COLUMNS = 256


class ArrayRange(Fitted, frozen=True):
    is_float: bool
    # Of one row.
    shape: tuple[int, ...]
    # The usual lowest and highest of each of `_magnitudes`. Both are 0 where it always was.
    magnitudes: tuple[tuple[float, float], ...]


class ArrayRanges(Fitted, frozen=True):
    """The embedding keeps this with its checkpoints, and sends it to nobody."""

    arrays: dict[str, ArrayRange]

    @classmethod
    def of(cls, files: Sequence[Mapping[str, Any]]) -> "ArrayRanges":
        """Each of `files` has the same names and shapes."""
        arrays = {}
        for name, first in files[0].items():
            usual = tuple(map(_usual, _magnitudes([file[name] for file in files])))
            arrays[name] = ArrayRange(is_float=first.dtype.kind == "f", shape=first.shape[1:], magnitudes=usual)
        return cls(arrays=arrays)

    def check(
        self, arrays: Mapping[str, Any], path: str, on_note: Callable[[str], None], unchecked: Collection[str]
    ) -> None:
        """Of one file. The `unchecked` arrays may have any scale."""
        if arrays.keys() != self.arrays.keys():
            raise InputError(
                f"{path} has the inputs {', '.join(arrays):.200}, but the model was trained on"
                f" {', '.join(self.arrays):.200}; give it those arrays, under those names, and no others"
            )
        for name, array in arrays.items():
            trained = self.arrays[name]
            if array.shape[1:] != trained.shape:
                raise InputError(
                    f"{path}: a row of {name} has the shape {list(array.shape[1:])}, but had {list(trained.shape)} in"
                    " training; prepare it as the training data was"
                )
            if name not in unchecked:
                _check_scale(name, array, trained, path, on_note)
            if (array.dtype.kind == "f") != trained.is_float:
                wanted = "floating-point" if trained.is_float else "whole"
                raise InputError(
                    f"{path}: {name} is {form_of(array)}, but was {wanted} numbers in training; convert it"
                )


def _check_scale(name: str, array: Any, trained: ArrayRange, path: str, on_note: Callable[[str], None]) -> None:
    """Most of the rows must be far off, and more than one."""
    for number, (found, (low, high)) in enumerate(zip(_magnitudes([array]), trained.magnitudes, strict=False)):
        is_far = (found > high * _FAR) | ((found > 0) & (found < low / _FAR))
        if not high or is_far.mean() <= 0.5:
            continue
        what = f"{name}[:, {number - 1}]" if number else name
        facts = f"{path}: {what} reaches about {np.median(found[is_far]):.3g}, but {low:.3g} to {high:.3g} in training"
        if len(found) == 1:
            on_note(f"{facts}; the row is scored, but check its scale")
            return
        raise InputError(f"{facts}; scale it as the training data was, or list it in data.unchecked")


def _magnitudes(parts: list[Any]) -> list[np.ndarray]:
    """By row: the largest absolute value, and then that in each of a table's columns. Images have a fixed scale."""
    if not all(isinstance(part, np.ndarray) and part.size for part in parts):
        return []
    flat = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
    found = [np.concatenate([np.maximum(part.max(1), -part.min(1).astype(np.float64)) for part in flat])]
    first = parts[0]
    if first.dtype.kind == "f" and first.ndim == 2 and 1 < first.shape[1] <= _MAX_COLUMNS:
        found += [np.abs(np.concatenate([part[:, column] for part in flat])) for column in range(first.shape[1])]
    return found


def _usual(magnitudes: np.ndarray) -> tuple[float, float]:
    if not magnitudes.any():
        return 0.0, 0.0
    low, high = np.quantile(magnitudes[magnitudes > 0], _USUAL)
    return float(low), float(high)

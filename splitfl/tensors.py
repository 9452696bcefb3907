"""The core's currency: named NumPy arrays."""

from typing import NamedTuple

import numpy as np

Tensors = dict[str, np.ndarray]


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


Layout = dict[str, TensorType]


def layout_of(tensors: Tensors) -> Layout:
    return {name: TensorType(array.dtype.name, array.shape) for name, array in tensors.items()}


def floating(tensors: Tensors) -> Tensors:
    """The tensors that have gradients."""
    return {name: array for name, array in tensors.items() if array.dtype.kind == "f"}


def all_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(array).all() for array in floating(tensors).values())

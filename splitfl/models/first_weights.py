"""The values that a party's parameters start from: the pretrained model's, or else random ones."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.seeds import Draws
from splitfl.core.tensors import Layout, Lazy, TensorType
from splitfl.models.partition import is_adapter, is_left_out
from splitfl.models.spec import Parameter, StoredWeights


def drawn(name: str, parameter: Parameter, draws: Draws, deviation: float) -> np.ndarray:
    shape = parameter.shape
    if parameter.init == "normal":
        weight = draws.normal(shape, "init", name)
        weight *= np.float32(deviation)
        return weight
    if parameter.init == "uniform":
        return ((2 * draws.uniform(shape, "init", name) - 1) / shape[-1] ** 0.5).astype(np.float32)
    return np.full(shape, parameter.init == "ones", np.float32)


def pretrained(
    files: StoredWeights, parameters: Mapping[str, Parameter], leave_out: Iterable[str] | None, added: Mapping[str, int]
) -> Lazy:
    """Raises `InputError` unless `files` has them all. A table has `added` more rows than it has there."""
    layout: Layout = {}
    for name, parameter in parameters.items():
        shape = stored = parameter.shape
        if name in added:
            stored = shape[0] - added[name], *shape[1:]
        if not (is_adapter(name) or is_left_out(name, leave_out)):
            layout[name] = TensorType(files.check(name, stored), shape)
    return Lazy(layout, lambda name: _with_rows(files.read(name), added.get(name, 0)))


def check_left_out(patterns: Iterable[str] | None, names: Collection[str]) -> None:
    for pattern in patterns or ():
        if not any(is_left_out(name, [pattern]) for name in names):
            raise InputError(f"model.leave_out: the model has no parameter {pattern}", public=True)


def _with_rows(table: np.ndarray, count: int) -> np.ndarray:
    """An added token starts from the mean of the others' rows, which hardly disturbs what the model predicts."""
    if not count:
        return table
    mean = table.astype(np.float32, copy=False).mean(0, dtype=np.float64, keepdims=True).astype(table.dtype)
    return np.concatenate([table, mean.repeat(count, 0)])

"""Makes what a user's cells draw a function of a key, so that a replayed step draws the same.

An operator that a cell holds, as `nn.Dropout` does, keeps its state in its kernel, where no seed reaches it. So during
a forward the usual ones draw from NumPy. Functions such as `ops.multinomial` follow MindSpore's global seed.
"""

import importlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from mindspore.ops.operations.math_ops import Bernoulli

from splitfl.core import seeds

# In its package, a function of the same name hides this module.
_global_seed: Any = importlib.import_module("mindspore.common.seed")


@contextmanager
def seeded(*key: object) -> Iterator[None]:
    """It changes the whole process, so the caller holds the engine's lock."""
    seed, draws = int.from_bytes(seeds.digest(*key)[:4], "little") >> 1, _Draws(key)
    # `ms.set_seed` would also seed NumPy and `random`, under the program that has called splitfl.
    _global_seed._GLOBAL_SEED = seed
    _global_seed._reset_op_seed()
    ms.manual_seed(seed)
    with seeds.in_global_generators(*key), ExitStack() as stack:
        for operator, call in (
            (ops.Dropout, draws.dropout),
            (ops.Dropout2D, draws.channel_dropout),
            (ops.Dropout3D, draws.channel_dropout),
            (ops.StandardNormal, draws.normal),
            (ops.UniformReal, draws.uniform),
            (Bernoulli, draws.bernoulli),
        ):
            stack.enter_context(_replaced(operator, call))
        yield


class _Draws:
    """Each method stands for the call of the `operator` that it is given."""

    def __init__(self, key: tuple[object, ...]) -> None:
        self._key, self._calls = key, itertools.count()

    def dropout(self, operator: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._dropped(x, x.shape, operator.keep_prob)

    def channel_dropout(self, operator: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._dropped(x, x.shape[:2] + (1,) * (x.ndim - 2), operator.keep_prob)

    def normal(self, operator: Any, shape: Any) -> Tensor:
        return Tensor(self._generator().standard_normal(tuple(map(int, shape)), np.float32))

    def uniform(self, operator: Any, shape: Any) -> Tensor:
        return Tensor(self._generator().random(tuple(map(int, shape)), np.float32))

    def bernoulli(self, operator: Any, x: Tensor, p: Any) -> Tensor:
        return (self.uniform(operator, x.shape) < p).astype(x.dtype)

    def _dropped(self, x: Tensor, shape: tuple[int, ...], keep: float) -> tuple[Tensor, Tensor]:
        mask = Tensor(self._generator().random(shape, np.float32) < keep)
        scale = 1 / keep if keep else 0.0
        return x * (mask.astype(x.dtype) * scale), mask.broadcast_to(x.shape)

    def _generator(self) -> np.random.Generator:
        return seeds.generator(*self._key, next(self._calls))


@contextmanager
def _replaced(operator: Any, call: Callable[..., Any]) -> Iterator[None]:
    usual = operator.__call__
    operator.__call__ = lambda instance, *arguments: call(instance, *arguments)
    try:
        yield
    finally:
        operator.__call__ = usual

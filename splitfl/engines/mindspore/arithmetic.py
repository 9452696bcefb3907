"""The arithmetic on whole weights and gradients that lies outside the compiled graphs."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import numpy as np
from mindspore import Tensor, ops

from splitfl.core.tensors import TensorType
from splitfl.engines.mindspore import LOCK
from splitfl.engines.updates import AdamStep, SgdStep
from splitfl.engines.weights import Arithmetic, Slot

_BLOCK = 1 << 15


class OnDevice(Arithmetic[Tensor]):
    """With MindSpore's kernels."""

    def scope(self) -> AbstractContextManager[object]:
        return LOCK

    def array(self, tensor: Tensor) -> np.ndarray:
        return tensor.asnumpy()

    def type_of(self, tensor: Tensor) -> TensorType:
        return TensorType(str(tensor.dtype).lower(), tuple(tensor.shape))

    def like(self, weight: Tensor, array: np.ndarray) -> Tensor:
        return Tensor(array.astype(self.type_of(weight).dtype))

    def zeros_like(self, weight: Tensor) -> Tensor:
        return ops.zeros_like(weight)

    def copy(self, tensor: Tensor) -> Tensor:
        return Tensor(tensor.asnumpy().copy())

    def assign(self, target: Tensor, value: Tensor) -> None:
        ops.assign(target, value)

    def squared_norm(self, gradients: list[Tensor], scale: float) -> float:
        total = 0.0
        for gradient in gradients:
            total += self._squared_norm(gradient, scale)
        return total

    def update(self, step: AdamStep | SgdStep, slots: Iterable[Slot[Tensor]]) -> None:
        for weight, gradient, moments in slots:
            if isinstance(step, AdamStep):
                self._adam(weight, moments["m"], moments["v"], gradient, step)
            else:
                self._sgd(weight, moments["m"], gradient, step)

    def moved_average(self, average: Tensor, weight: Tensor, decay: float) -> Tensor:
        ops.assign(average, average + (weight - average) * (1 - decay))
        return average

    def unshared(self, gradient: Tensor) -> Tensor:
        return gradient.copy()

    def add(self, total: Tensor, gradient: Tensor) -> Tensor:
        return total + gradient

    def add_rows(self, total: Tensor, ids: np.ndarray, rows: np.ndarray) -> Tensor:
        return ops.tensor_scatter_add(total, Tensor(ids[:, None]), Tensor(rows))

    def read_rows(self, table: Tensor, ids: np.ndarray) -> np.ndarray:
        return ops.gather(table, Tensor(ids), 0).asnumpy().copy()

    def _squared_norm(self, gradient: Tensor, scale: float) -> float:
        return float(ops.square(gradient / scale).sum(-1).asnumpy().sum(dtype=np.float64))

    def _adam(self, weight: Tensor, m: Tensor, v: Tensor, gradient: Tensor, step: AdamStep) -> None:
        ops.AdamWeightDecay()(weight, m, v, *step[:5], gradient * step.factor)

    def _sgd(self, weight: Tensor, m: Tensor, gradient: Tensor, step: SgdStep) -> None:
        gradient = gradient * step.factor + weight * step.decay
        self.assign(m, m * step.momentum + gradient)
        self.assign(weight, weight - (gradient + m * step.momentum if step.nesterov else m) * step.lr)


class OnHost(OnDevice):
    """On a CPU, where `asnumpy` is a view: in place, a cache-sized block at a time. Several times as fast."""

    def assign(self, target: Tensor, value: Tensor) -> None:
        target.asnumpy()[...] = value.asnumpy()

    def moved_average(self, average: Tensor, weight: Tensor, decay: float) -> Tensor:
        with np.errstate(all="ignore"):
            for mean, w in zip(_blocks(average), _blocks(weight), strict=True):
                mean += (w - mean) * np.float32(1 - decay)
        return average

    def unshared(self, gradient: Tensor) -> Tensor:
        return self.copy(gradient)

    def add(self, total: Tensor, gradient: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            np.add(total.asnumpy(), gradient.asnumpy(), out=total.asnumpy())
        return total

    def add_rows(self, total: Tensor, ids: np.ndarray, rows: np.ndarray) -> Tensor:
        with np.errstate(all="ignore"):
            total.asnumpy()[ids] += rows
        return total

    def read_rows(self, table: Tensor, ids: np.ndarray) -> np.ndarray:
        return table.asnumpy()[ids]

    def _squared_norm(self, gradient: Tensor, scale: float) -> float:
        with np.errstate(all="ignore"):
            blocks = (block if scale == 1 else block / np.float32(scale) for block in _blocks(gradient))
            return sum(float(np.square(block).sum()) for block in blocks)

    def _adam(self, weight: Tensor, m: Tensor, v: Tensor, gradient: Tensor, step: AdamStep) -> None:
        lr, beta1, beta2, eps, decay, factor = map(np.float32, step)
        rest1, rest2 = np.float32(1 - step.beta1), np.float32(1 - step.beta2)
        with np.errstate(all="ignore"):
            for w, first, second, g in zip(*map(_blocks, (weight, m, v, gradient)), strict=True):
                g = g * factor
                first *= beta1
                first += g * rest1
                g *= g
                g *= rest2
                second *= beta2
                second += g
                np.sqrt(second, out=g)
                g += eps
                np.divide(first, g, out=g)
                if decay:
                    g += w * decay
                g *= lr
                w -= g


def _blocks(tensor: Tensor) -> list[np.ndarray]:
    flat = tensor.asnumpy().reshape(-1)
    return [flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK)]

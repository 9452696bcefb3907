"""The arithmetic on weights and gradients on PyTorch. Here they are whole; `sharding.py` divides them among ranks."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from splitfl.core.tensors import TensorType
from splitfl.engines.torch.device import Device, host_tensor, to_array
from splitfl.engines.updates import AdamStep, SgdStep
from splitfl.engines.weights import Arithmetic, Slot

# `AdamStep` has the bias correction folded in. After this many steps, the kernel applies none of its own.
_LATE_STEP = 1e30


class TorchArithmetic(Arithmetic[Tensor]):
    def __init__(self, device: Device) -> None:
        self._device = device

    def scope(self) -> AbstractContextManager[object]:
        return torch.no_grad()

    def array(self, tensor: Tensor) -> np.ndarray:
        return to_array(tensor.detach())

    def type_of(self, tensor: Tensor) -> TensorType:
        return TensorType(to_array(torch.empty(0, dtype=tensor.dtype)).dtype.name, tuple(tensor.shape))

    def like(self, weight: Tensor, array: np.ndarray) -> Tensor:
        tensor = torch.empty_like(weight)
        self.fill(tensor, array)
        return tensor

    def zeros_like(self, weight: Tensor) -> Tensor:
        return torch.zeros_like(weight)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def assign(self, target: Tensor, value: Tensor) -> None:
        self._local(target).copy_(self._local(value))

    def fill(self, target: Tensor, array: np.ndarray) -> None:
        target.copy_(host_tensor(array))

    def squared_norm(self, gradients: list[Tensor], scale: float) -> float:
        """Row by row: on a CPU, the FP32 norm of a whole large matrix is off in its fourth digit."""
        parts = [self._local(gradient) for gradient in gradients]
        if scale == 1 and not self._device.is_cpu:
            return float(torch.stack(torch._foreach_norm(parts)).double().square().sum())
        unscaled = (part if scale == 1 else part / scale for part in parts)
        rows = [torch.linalg.vector_norm(part, dim=-1).flatten() for part in unscaled]
        return float(torch.cat(rows).double().square().sum())

    def update(self, step: AdamStep | SgdStep, slots: Iterable[Slot[Tensor]]) -> None:
        batch, local = list(slots), self._local
        weights, gradients = [local(slot.weight) for slot in batch], [local(slot.gradient) for slot in batch]
        first = [local(slot.moments["m"]) for slot in batch]
        divisor = torch.full([], step.factor, device=self._device.place).reciprocal()
        shared: dict[str, Any] = {"lr": step.lr, "weight_decay": step.decay, "maximize": False}
        shared |= {"fused": True, "grad_scale": divisor}
        if isinstance(step, SgdStep):
            momenta: list[Tensor | None] = list(first) if step.momentum else [None] * len(batch)
            nesterov = step.nesterov and step.momentum > 0
            sgd(weights, gradients, momenta, momentum=step.momentum, dampening=0.0, nesterov=nesterov, **shared)
        else:
            second = [local(slot.moments["v"]) for slot in batch]
            late = list(torch.full([len(batch)], _LATE_STEP, device=self._device.place))
            shared |= {"amsgrad": False, "beta1": step.beta1, "beta2": step.beta2, "eps": step.eps}
            adamw(weights, gradients, first, second, [], late, **shared)

    def moved_average(self, average: Tensor, weight: Tensor, decay: float) -> Tensor:
        self._local(average).lerp_(self._local(weight), 1 - decay)
        return average

    def _local(self, tensor: Tensor) -> Tensor:
        """This rank's part, in place."""
        return tensor

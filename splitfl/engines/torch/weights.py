"""A stage's FP32 master weights on PyTorch, with their accumulated gradients and the optimizer's state."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from splitfl.engines.adamw import AdamStep
from splitfl.engines.stage import Plan, Update
from splitfl.engines.torch.device import Device, to_array
from splitfl.engines.torch.modules import plain_name
from splitfl.tensors import Lazy, TensorType

# `AdamStep` has the bias correction folded in. After this many steps, the kernel applies none of its own.
_LATE_STEP = 1e30


class Weights:
    def __init__(self, plan: Plan, network: nn.Module, device: Device) -> None:
        self._plan, self._device = plan, device
        for name, weight in network.named_parameters():
            weight.requires_grad_(plan.parameters[plain_name(name)].trained)
            if not weight.requires_grad and weight.ndim == 2:  # With no updates, it needs no master copy.
                weight.data = weight.data.to(device.dtype)
        network.to_empty(device=device.place)
        self.values = {plain_name(name): weight for name, weight in network.named_parameters()}
        self._moments: dict[str, Tensor] = {}

    def read_rows(self, name: str, ids: np.ndarray) -> np.ndarray:
        return to_array(self.values[name].detach().index_select(0, self._device.tensor(ids)))

    def add_row_gradients(self, name: str, ids: np.ndarray, rows: np.ndarray) -> None:
        table = self.values[name]
        table.grad = torch.zeros_like(table) if table.grad is None else table.grad
        table.grad.index_add_(0, self._device.tensor(ids), self._device.tensor(rows))

    def squared_norms(self, scale: float) -> dict[str, float]:
        norms: dict[str, list[Tensor]] = defaultdict(list)
        for name, gradient in self._gradients().items():
            # Row by row: on a CPU, the FP32 norm of a whole large matrix is off in its fourth digit.
            rows = torch.linalg.vector_norm(gradient if scale == 1 else gradient / scale, dim=-1)
            norms[self._plan.parameters[name].group].append(rows.flatten())
        return {group: float(torch.cat(rows).double().square().sum()) for group, rows in norms.items()}

    @torch.no_grad()
    def apply(self, update: Update) -> None:
        gradients, batches = self._gradients(), defaultdict[AdamStep, list[str]](list)
        for name in gradients:
            batches[AdamStep.of(self._plan.optimizer, update, self._plan.parameters[name])].append(name)
        for step, names in batches.items():
            adamw(
                [self.values[name] for name in names],
                [gradients[name] for name in names],
                [self._moment("m", name) for name in names],
                [self._moment("v", name) for name in names],
                [],
                list(torch.full([len(names)], _LATE_STEP, device=self._device.place)),
                fused=True,
                grad_scale=torch.tensor(step.factor, device=self._device.place).reciprocal(),
                amsgrad=False,
                beta1=step.beta1,
                beta2=step.beta2,
                lr=step.lr,
                weight_decay=step.decay,
                eps=step.eps,
                maximize=False,
            )
        self.clear()

    def clear(self) -> None:
        for weight in self.values.values():
            weight.grad = None

    def state(self) -> tuple[Lazy, Lazy]:
        return _lazy({name: weight for name, weight in self.values.items() if weight.requires_grad}), _lazy(
            self._moments
        )

    @torch.no_grad()
    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        self._moments.clear()
        for name, weight in self.values.items():
            weight.copy_(self._device.tensor(weights[name]))
        for key in optimizer:
            self._moment(*key.split(".", 1)).copy_(self._device.tensor(optimizer[key]))

    def _moment(self, kind: str, name: str) -> Tensor:
        if f"{kind}.{name}" not in self._moments:
            self._moments[f"{kind}.{name}"] = torch.zeros_like(self.values[name])
        return self._moments[f"{kind}.{name}"]

    def _gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.values.items() if weight.grad is not None}


def _lazy(tensors: dict[str, Tensor]) -> Lazy:
    layout = {name: TensorType("float32", tuple(tensor.shape)) for name, tensor in tensors.items()}
    return Lazy(layout, lambda name: to_array(tensors[name]))

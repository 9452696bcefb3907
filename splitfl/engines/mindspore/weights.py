"""A stage's FP32 master weights on MindSpore, with their accumulated gradients and the optimizer's state."""

from collections import defaultdict

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from splitfl.engines.adamw import AdamStep
from splitfl.engines.mindspore.arithmetic import OnDevice, OnHost
from splitfl.engines.stage import Plan, Update
from splitfl.tensors import Lazy, TensorType


class Weights:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._arithmetic = OnHost() if plan.site.device == "cpu" else OnDevice()
        self.values: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}
        self._moments: dict[str, Tensor] = {}

    def accumulate(self, name: str, gradient: Tensor) -> None:
        total = self.gradients.get(name)
        self.gradients[name] = gradient if total is None else self._arithmetic.add(total, gradient)

    def read_rows(self, name: str, ids: np.ndarray) -> np.ndarray:
        return self._arithmetic.read_rows(self.values[name], ids)

    def add_row_gradients(self, name: str, ids: np.ndarray, rows: np.ndarray) -> None:
        total = self.gradients[name] if name in self.gradients else ops.zeros_like(self.values[name])
        self.gradients[name] = self._arithmetic.add_rows(total, ids, rows)

    def squared_norms(self, scale: float) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for name, gradient in self.gradients.items():
            totals[self._plan.parameters[name].group] += self._arithmetic.squared_norm(gradient, scale)
        return dict(totals)

    def apply(self, update: Update) -> None:
        while self.gradients:
            name, gradient = self.gradients.popitem()
            if f"m.{name}" not in self._moments:
                self._moments |= {f"{moment}.{name}": ops.zeros(gradient.shape, ms.float32) for moment in "mv"}
            step = AdamStep.of(self._plan.optimizer, update, self._plan.parameters[name])
            m, v = self._moments[f"m.{name}"], self._moments[f"v.{name}"]
            self._arithmetic.adam(self.values[name], m, v, gradient, step)

    def state(self) -> tuple[Lazy, Lazy]:
        trained = {name: self.values[name] for name, parameter in self._plan.parameters.items() if parameter.trained}
        return _lazy(trained), _lazy(self._moments)

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        for tensors, source in ((self._moments, optimizer), (self.values, weights)):
            tensors.clear()
            for name in source:
                tensors[name] = Tensor(source[name].astype(np.float32, copy=False))


def _lazy(tensors: dict[str, Tensor]) -> Lazy:
    layout = {name: TensorType("float32", tuple(tensor.shape)) for name, tensor in tensors.items()}
    return Lazy(layout, lambda name: tensors[name].asnumpy())

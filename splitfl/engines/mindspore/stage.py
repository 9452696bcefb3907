"""A stage on MindSpore: FP32 master weights, their accumulated gradients, and the forwards in flight."""

from collections import defaultdict

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from splitfl.engines.adamw import AdamStep
from splitfl.engines.mindspore import LOCK, autograd
from splitfl.engines.mindspore.arithmetic import OnDevice, OnHost
from splitfl.engines.mindspore.pangu import PanGu
from splitfl.engines.stage import HIDDEN, MicroBatch, Plan, Update
from splitfl.models.pangu import WORD_TABLE
from splitfl.tensors import Tensors


class MindSporeStage:
    def __init__(self, plan: Plan) -> None:
        self._parameters = plan.parameters
        self._network = PanGu(plan)
        self._settings = plan.optimizer
        self._arithmetic = OnHost() if plan.site.device == "cpu" else OnDevice()
        self._moments: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._in_flight: dict[int, tuple[Tensor, Tensor]] = {}

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        with LOCK:
            hidden = Tensor(inputs[HIDDEN])
            if micro.training:
                with autograd.recording([hidden, *self._weights.values()]):
                    output = self._network(self._weights, hidden, inputs, micro)
                self._in_flight[micro.index] = hidden, output
            else:
                output = self._network(self._weights, hidden, inputs, micro)
            return {self._network.output: output.asnumpy().copy()}

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        with LOCK:
            hidden, output = self._in_flight.pop(index)
            seed = Tensor(gradients[self._network.output])
            onward, *own = autograd.gradients([output], [seed], [hidden, *self._weights.values()])
            for name, gradient in zip(self._weights, own, strict=True):
                total = self._gradients.get(name)
                self._gradients[name] = gradient if total is None else self._arithmetic.add(total, gradient)
            return {HIDDEN: onward.asnumpy().copy()}

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        with LOCK:
            return self._arithmetic.read_rows(self._weights[WORD_TABLE], ids)

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        with LOCK:
            self._gradients[WORD_TABLE] = self._arithmetic.add_rows(self._gradients[WORD_TABLE], ids, gradients)

    def squared_norms(self, scale: float) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        with LOCK:
            for name, gradient in self._gradients.items():
                totals[self._parameters[name].group] += self._arithmetic.squared_norm(gradient, scale)
        return dict(totals)

    def apply(self, update: Update) -> None:
        with LOCK:
            for name, parameter in self._parameters.items():
                if f"m.{name}" not in self._moments:
                    self._moments |= {f"{moment}.{name}": ops.zeros(parameter.shape, ms.float32) for moment in "mv"}
                m, v = self._moments[f"m.{name}"], self._moments[f"v.{name}"]
                step = AdamStep.of(self._settings, update, parameter)
                self._arithmetic.adam(self._weights[name], m, v, self._gradients.pop(name), step)

    def discard(self) -> None:
        with LOCK:
            self._gradients.clear()
            self._in_flight.clear()

    def state(self) -> tuple[Tensors, Tensors]:
        with LOCK:
            return _arrays(self._weights), _arrays(self._moments)

    def load(self, weights: Tensors, optimizer: Tensors) -> None:
        with LOCK:
            self.discard()
            self._weights = {name: Tensor(weights.pop(name)) for name in self._parameters if name in weights}
            self._moments = {name: Tensor(optimizer.pop(name)) for name in list(optimizer)}


def _arrays(tensors: dict[str, Tensor]) -> Tensors:
    return {name: tensor.asnumpy() for name, tensor in tensors.items()}

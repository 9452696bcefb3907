"""A stage on MindSpore: FP32 master weights, their accumulated gradients, and the forwards in flight."""

from collections import defaultdict

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from splitfl.engines.mindspore import LOCK, autograd
from splitfl.engines.mindspore.adamw import AdamW
from splitfl.engines.mindspore.pangu import PanGu
from splitfl.engines.stage import HIDDEN, MicroBatch, Plan, Update
from splitfl.models.pangu import WORD_TABLE
from splitfl.tensors import Tensors

_dot = ops.BatchMatMul(transpose_b=True)


class MindSporeStage:
    def __init__(self, plan: Plan) -> None:
        self._parameters = plan.parameters
        self._network = PanGu(plan)
        self._optimizer = AdamW(plan.optimizer)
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
                self._gradients[name] = self._gradients[name] + gradient if name in self._gradients else gradient
            return {HIDDEN: onward.asnumpy().copy()}

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        with LOCK:
            return ops.gather(self._weights[WORD_TABLE], Tensor(ids), 0).asnumpy().copy()

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        with LOCK:
            table = self._gradients[WORD_TABLE]
            self._gradients[WORD_TABLE] = ops.tensor_scatter_add(table, Tensor(ids[:, None]), Tensor(gradients))

    def squared_norms(self, scale: float) -> dict[str, float]:
        with LOCK:
            squares = {}
            for name, gradient in self._gradients.items():
                # A product for each row, summed in FP64: faster than MindSpore's sum, and closer.
                rows = (gradient if scale == 1 else gradient * (1 / scale)).reshape(-1, 1, gradient.shape[-1])
                squares[name] = _dot(rows, rows)
            totals: dict[str, float] = defaultdict(float)
            for name, square in squares.items():
                totals[self._parameters[name].group] += float(square.asnumpy().sum(dtype=np.float64))
            return dict(totals)

    def apply(self, update: Update) -> None:
        with LOCK:
            for name, parameter in self._parameters.items():
                gradient, factor = self._gradients.pop(name), update.factors[parameter.group]
                gradient = gradient if factor == 1 else gradient * factor
                self._optimizer.update(name, self._weights[name], gradient, parameter.decay, update)
            ms.runtime.synchronize()

    def discard(self) -> None:
        with LOCK:
            self._gradients.clear()
            self._in_flight.clear()

    def state(self) -> tuple[Tensors, Tensors]:
        with LOCK:
            return _arrays(self._weights), _arrays(self._optimizer.state)

    def load(self, weights: Tensors, optimizer: Tensors) -> None:
        with LOCK:
            self.discard()
            self._weights = {name: Tensor(weights.pop(name)) for name in self._parameters if name in weights}
            self._optimizer.state = {name: Tensor(optimizer.pop(name)) for name in list(optimizer)}


def _arrays(tensors: dict[str, Tensor]) -> Tensors:
    return {name: tensor.asnumpy() for name, tensor in tensors.items()}

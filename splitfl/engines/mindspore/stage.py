"""A stage on MindSpore: its weights, its network, and the forwards in flight."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from splitfl.core.tensors import HIDDEN, Lazy, Tensors
from splitfl.engines.mindspore import LOCK
from splitfl.engines.mindspore.custom import OwnModel
from splitfl.engines.mindspore.language import LanguageModel
from splitfl.engines.mindspore.weights import Weights
from splitfl.engines.sequence import Run
from splitfl.engines.stage import LanguagePlan, MicroBatch, OwnPlan, Plan, Update

_NETWORKS: dict[type[Plan], Any] = {LanguagePlan: LanguageModel, OwnPlan: OwnModel}


class MindSporeStage:
    def __init__(self, plan: Plan) -> None:
        self._weights = Weights(plan)
        self._network: Any = _NETWORKS[type(plan)](plan, self._weights)
        self._in_flight: dict[int, Any] = {}

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        with LOCK:
            outputs, kept = self._network.forward(micro, inputs)
            if micro.training:
                self._in_flight[micro.index] = kept
            return outputs

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        with LOCK:
            return self._network.backward(self._in_flight.pop(index), gradients)

    def backward_weights(self) -> None:
        """A compiled backward leaves nothing for later."""

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Tensors:
        with LOCK:
            return {HIDDEN: self._network.extend(inputs[HIDDEN], runs, fresh)}

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        with LOCK:
            return self._weights.read_rows(self._network.table, ids)

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        with LOCK:
            self._weights.add_row_gradients(self._network.table, ids, gradients)

    def gradients(self) -> Tensors:
        with LOCK:
            return {name: gradient.asnumpy() for name, gradient in self._weights.gradients.items()}

    def replace_gradients(self, gradients: Tensors) -> None:
        with LOCK:
            self._weights.replace_gradients(gradients)

    def assign(self, values: Tensors) -> None:
        with LOCK:
            self._weights.assign(values)

    def squared_norms(self, scale: float) -> dict[str, float]:
        with LOCK:
            return self._weights.squared_norms(scale)

    def apply(self, update: Update) -> None:
        with LOCK:
            self._weights.apply(update)

    def swap_averages(self) -> None:
        with LOCK:
            self._weights.swap_averages()

    def discard(self) -> None:
        with LOCK:
            self._weights.clear()
            self._in_flight.clear()

    def state(self) -> tuple[Lazy, Lazy]:
        return self._weights.state()

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        with LOCK:
            self.discard()
            self._weights.load(weights, optimizer)

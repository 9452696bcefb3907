"""A stage on MindSpore: its weights, its network, and the forwards in flight."""

import numpy as np

from splitfl.engines.mindspore import LOCK
from splitfl.engines.mindspore.language import LanguageModel, Pass
from splitfl.engines.mindspore.weights import Weights
from splitfl.engines.stage import MicroBatch, Plan, Update
from splitfl.models.families import family_of
from splitfl.tensors import Lazy, Tensors


class MindSporeStage:
    def __init__(self, plan: Plan) -> None:
        self._table = family_of(plan.model).word_table
        self._weights = Weights(plan)
        self._network = LanguageModel(plan, self._weights)
        self._in_flight: dict[int, Pass] = {}

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        with LOCK:
            outputs, kept = self._network.forward(micro, inputs)
            if micro.training:
                self._in_flight[micro.index] = kept
            return outputs

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        with LOCK:
            return self._network.backward(self._in_flight.pop(index), gradients)

    def settle(self) -> None:
        """A compiled backward leaves nothing for later."""

    def extend(self, hidden: np.ndarray, past: int) -> np.ndarray:
        with LOCK:
            return self._network.extend(hidden, past)

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        with LOCK:
            return self._weights.read_rows(self._table, ids)

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        with LOCK:
            self._weights.add_row_gradients(self._table, ids, gradients)

    def squared_norms(self, scale: float) -> dict[str, float]:
        with LOCK:
            return self._weights.squared_norms(scale)

    def apply(self, update: Update) -> None:
        with LOCK:
            self._weights.apply(update)

    def discard(self) -> None:
        with LOCK:
            self._weights.gradients.clear()
            self._in_flight.clear()

    def state(self) -> tuple[Lazy, Lazy]:
        return self._weights.state()

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        with LOCK:
            self.discard()
            self._weights.load(weights, optimizer)

"""A stage on TensorFlow: its weights, the user's layers, and the forwards in flight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from splitfl.core.tensors import Lazy, Tensors
from splitfl.engines import custom
from splitfl.engines.sequence import Run
from splitfl.engines.stage import Graph, MicroBatch, OwnPlan, Update
from splitfl.engines.tensorflow import layers
from splitfl.engines.tensorflow.weights import Weights


class TensorFlowStage:
    def __init__(self, plan: OwnPlan) -> None:
        self._plan, self._modules = plan, {party: layers.Module(party, one) for party, one in plan.modules.items()}
        named = {name: x for party, one in plan.modules.items() for name, x in layers.variables(party, one).items()}
        self._weights = Weights(plan, named)
        self._trained = {name: self._weights.values[name] for name, one in plan.parameters.items() if one.trained}
        self._in_flight: dict[int, tuple[tf.GradientTape, Graph]] = {}

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        plan = self._plan
        for party, module in self._modules.items():
            module.training = micro.training
            module.seed(plan.seed, "layers", party.module, micro.step, micro.rows.start)
        with layers.device_of(plan.local), tf.GradientTape(watch_accessed_variables=False) as tape:
            cut = {name: tf.constant(array) for name, array in custom.cut_of(inputs).items()}
            leaves = {name: x for name, x in cut.items() if plan.input_gradients and x.dtype.is_floating}
            tape.watch([*leaves.values(), *self._trained.values()] if micro.training else [])
            outputs = custom.call(self._modules, cut, inputs, tf.constant, tf.Tensor)
        results, seeds = custom.results(plan.scores, {name: _array(x) for name, x in outputs.items()}, inputs)
        if micro.training:
            self._in_flight[micro.index] = tape, Graph(leaves, outputs, seeds)
        return results

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        tape, (leaves, outputs, seeds) = self._in_flight.pop(index)
        seeds = seeds | gradients
        if not (seeds and self._plan.output_gradients):
            return {name: np.zeros(x.shape, np.float32) for name, x in leaves.items()}
        with layers.device_of(self._plan.local):
            starts = [tf.cast(seed, outputs[name].dtype) for name, seed in seeds.items()]
            onward, found = tape.gradient([outputs[name] for name in seeds], (leaves, self._trained), starts)
            for name, gradient in found.items():
                if gradient is not None:
                    self._weights.accumulate(name, gradient)
        return {name: _array(tf.zeros_like(leaves[name]) if x is None else x) for name, x in onward.items()}

    def backward_weights(self) -> None:
        """A tape leaves nothing for later."""

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Tensors:
        raise AssertionError("this engine runs no language model")

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        raise AssertionError("this engine runs no language model")

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        raise AssertionError("this engine runs no language model")

    def gradients(self) -> Tensors:
        return {name: _array(gradient) for name, gradient in self._weights.gradients.items()}

    def replace_gradients(self, gradients: Tensors) -> None:
        self._weights.gradients = {name: tf.constant(array.copy()) for name, array in gradients.items()}

    def assign(self, values: Tensors) -> None:
        self._weights.assign(values)

    def squared_norms(self, scale: float) -> dict[str, float]:
        return self._weights.squared_norms(scale)

    def apply(self, update: Update) -> None:
        with layers.device_of(self._plan.local):
            self._weights.apply(update)

    def swap_averages(self) -> None:
        self._weights.swap_averages()

    def discard(self) -> None:
        self._weights.clear()
        self._in_flight.clear()

    def state(self) -> tuple[Lazy, Lazy]:
        return self._weights.state()

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        self.discard()
        self._weights.load(weights, optimizer)


def _array(tensor: Any) -> np.ndarray:
    tensor = tf.convert_to_tensor(tensor)
    return np.asarray((tf.cast(tensor, "float32") if tensor.dtype.is_floating else tensor).numpy())

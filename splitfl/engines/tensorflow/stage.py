"""A stage on TensorFlow: its weights, the user's layers, and the forwards in flight."""

from typing import Any

import numpy as np
import tensorflow as tf

from splitfl.core.tensors import Tensors
from splitfl.engines import custom
from splitfl.engines.stage import CustomStageSpec, Graph, MicroBatch
from splitfl.engines.tensorflow import layers, randomness
from splitfl.engines.tensorflow.arithmetic import TensorFlowArithmetic
from splitfl.engines.weights import Weights


class TensorFlowStage(Weights[Any]):
    _spec: CustomStageSpec

    def __init__(self, spec: CustomStageSpec) -> None:
        named = {name: x for party, one in spec.modules.items() for name, x in layers.variables(party, one).items()}
        super().__init__(spec, TensorFlowArithmetic(spec.local), {name: x.value for name, x in named.items()})
        self._modules = {party: layers.Module(party, one) for party, one in spec.modules.items()}
        self._trained = {name: self.values[name] for name, one in spec.parameters.items() if one.trained}
        self._in_flight: dict[int, tuple[tf.GradientTape, Graph]] = {}

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        spec = self._spec
        for party, module in self._modules.items():
            module.training = micro.training
            module.seed(spec.seed, "layers", party.module, micro.step, micro.rows.start)
        with (
            randomness.seeded(spec.seed, "draws", spec.party.module, micro.step, micro.rows.start),
            layers.device_of(spec.local),
            tf.GradientTape(watch_accessed_variables=False) as tape,
        ):
            cut = {name: tf.constant(array) for name, array in custom.cut_of(inputs).items()}
            leaves = {name: x for name, x in cut.items() if spec.input_gradients and x.dtype.is_floating}
            tape.watch([*leaves.values(), *self._trained.values()] if micro.training else [])
            outputs = custom.call(self._modules, cut, inputs, tf.constant, tf.Tensor)
        results, seeds = custom.results(spec.scores, {name: _array(x) for name, x in outputs.items()}, inputs)
        if micro.training:
            self._in_flight[micro.index] = tape, Graph(leaves, outputs, seeds)
        return results

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        tape, (leaves, outputs, seeds) = self._in_flight.pop(index)
        seeds = seeds | gradients
        if not (seeds and self._spec.output_gradients):
            return {name: np.zeros(x.shape, np.float32) for name, x in leaves.items()}
        with layers.device_of(self._spec.local):
            starts = [tf.cast(seed, outputs[name].dtype) for name, seed in seeds.items()]
            onward, found = tape.gradient([outputs[name] for name in seeds], (leaves, self._trained), starts)
            for name, gradient in found.items():
                if gradient is not None:
                    dense = tf.convert_to_tensor(gradient)
                    self.accumulated[name] = self.accumulated[name] + dense if name in self.accumulated else dense
        return {name: _array(tf.zeros_like(leaves[name]) if x is None else x) for name, x in onward.items()}

    def backward_weights(self) -> None:
        """A tape leaves nothing for later."""

    def discard(self) -> None:
        self._in_flight.clear()
        super().discard()


def _array(tensor: Any) -> np.ndarray:
    tensor = tf.convert_to_tensor(tensor)
    return np.asarray((tf.cast(tensor, "float32") if tensor.dtype.is_floating else tensor).numpy())

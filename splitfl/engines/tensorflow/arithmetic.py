"""The arithmetic on weights and gradients on TensorFlow. Weights are variables, and all else is replaced."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from splitfl.core.tensors import TensorType
from splitfl.engines.tensorflow import layers
from splitfl.engines.updates import AdamStep, SgdStep
from splitfl.engines.weights import Arithmetic, Slot
from splitfl.job.schema import PartyConfig


class TensorFlowArithmetic(Arithmetic[Any]):
    def __init__(self, local: PartyConfig) -> None:
        self._local = local

    def scope(self) -> AbstractContextManager[object]:
        return layers.device_of(self._local)

    def array(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor.numpy())

    def type_of(self, tensor: Any) -> TensorType:
        return TensorType(tensor.dtype.name, tuple(tensor.shape))

    def like(self, weight: Any, array: np.ndarray) -> Any:
        return tf.constant(array.astype(weight.dtype.name))

    def zeros_like(self, weight: Any) -> Any:
        return tf.zeros_like(weight)

    def copy(self, tensor: Any) -> Any:
        return tf.identity(tensor)

    def assign(self, target: Any, value: Any) -> None:
        target.assign(value)

    def squared_norm(self, gradients: list[Any], scale: float) -> float:
        total = 0.0
        for gradient in gradients:
            total += float(tf.reduce_sum(tf.cast(tf.square(gradient / scale), "float64")))
        return total

    def update(self, step: AdamStep | SgdStep, slots: Iterable[Slot[Any]]) -> None:
        for weight, gradient, moments in slots:
            gradient = gradient * step.factor
            if isinstance(step, AdamStep):
                moments["m"] = step.beta1 * moments["m"] + (1 - step.beta1) * gradient
                moments["v"] = step.beta2 * moments["v"] + (1 - step.beta2) * tf.square(gradient)
                change = moments["m"] / (tf.sqrt(moments["v"]) + step.eps) + step.decay * weight
            else:
                gradient = gradient + step.decay * weight
                moments["m"] = step.momentum * moments["m"] + gradient
                change = gradient + step.momentum * moments["m"] if step.nesterov else moments["m"]
            weight.assign_sub(step.lr * change)

    def moved_average(self, average: Any, weight: Any, decay: float) -> Any:
        return average + (weight - average) * (1 - decay)

"""The tabular family's layers on TensorFlow. `splitfl.tasks.tabular` describes them, and sets their first weights."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import tensorflow as tf


class Dense(keras.layers.Layer):
    """With the other engines' names and shapes, so that a checkpoint opens on any of them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = self.add_weight(shape=(outputs, inputs), initializer="zeros", name="weight")
        self.bias = self.add_weight(shape=(outputs,), initializer="zeros", name="bias")

    def call(self, x: Any) -> Any:
        return tf.matmul(x, self.weight, transpose_b=True) + self.bias


class Embedding(keras.layers.Layer):
    def __init__(self, sizes: Sequence[int], table: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.dense = Dense(sizes[0], sizes[1])
        if table:
            self.table = self.add_weight(shape=table, initializer="zeros", name="table")

    def call(self, features: Any, categories: Any = None) -> Any:
        if categories is not None:
            embedded = tf.reshape(tf.gather(tf.convert_to_tensor(self.table), categories), (features.shape[0], -1))
            features = tf.concat([features, tf.cast(embedded, features.dtype)], 1)
        return tf.tanh(self.dense(features))


class Backbone(keras.layers.Layer):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.layers = [Dense(*pair) for pair in pairwise(sizes)]
        self.built = True  # Or Keras traces `call` to find out, and cannot follow its keywords.

    def call(self, **parts: Any) -> Any:
        hidden = tf.concat([parts[name] for name in sorted(parts)], 1)
        for layer in self.layers:
            hidden = tf.nn.relu(layer(hidden))
        return hidden


class Head(keras.layers.Layer):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(autocast=False)
        self.dense = Dense(sizes[0], sizes[1])

    def call(self, hidden: Any, labels: Any, weights: Any = None) -> dict[str, Any]:
        scores = tf.cast(self.dense(hidden), "float32")
        if labels.dtype.is_floating:
            loss = tf.square(scores[:, 0] - labels)
        else:
            is_right = tf.one_hot(tf.cast(labels, "int32"), scores.shape[1])
            loss = -tf.reduce_sum(tf.nn.log_softmax(scores) * is_right, 1)
        return {"loss": loss if weights is None else loss * weights, "scores": scores}

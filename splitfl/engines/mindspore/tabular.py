"""The tabular family's cells on MindSpore. `splitfl.tasks.tabular` describes them, and sets their first weights."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from mindspore import Parameter, Tensor, nn, ops


class Embedding(nn.Cell):
    def __init__(self, sizes: Sequence[int], table: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.dense = nn.Dense(sizes[0], sizes[1])
        if table:
            self.table = Parameter(np.zeros(table, np.float32))

    def construct(self, features: Tensor, categories: Tensor | None = None) -> Tensor:
        if categories is not None:
            features = ops.cat([features, ops.gather(self.table, categories, 0).reshape(features.shape[0], -1)], 1)
        return ops.tanh(self.dense(features))


class Backbone(nn.Cell):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.CellList([nn.Dense(*pair) for pair in pairwise(sizes)])

    def construct(self, **parts: Tensor) -> Tensor:
        hidden = ops.cat([parts[name] for name in sorted(parts)], 1)
        for layer in self.layers:
            hidden = ops.relu(layer(hidden))
        return hidden


class Head(nn.Cell):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.dense = nn.Dense(sizes[0], sizes[1])

    def construct(self, hidden: Tensor, labels: Tensor, weights: Tensor | None = None) -> dict[str, Tensor]:
        scores = self.dense(hidden)
        if labels.is_floating_point():
            loss = ops.square(scores.reshape(-1) - labels)
        else:
            is_right = labels.asnumpy()[:, None] == np.arange(scores.shape[1])
            loss = (ops.log_softmax(scores, 1) * Tensor(-is_right.astype(np.float32))).sum(1)
        return {"loss": loss if weights is None else loss * weights, "scores": scores}

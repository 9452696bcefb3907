"""The baseline: PanGu-alpha with loss, clipping and Adam in one compiled graph.

Where MindSpore's stock operator is slow on a CPU, it uses the composed form that splitfl's engine does.
"""

import json
import sys
import time

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from benchmarks import shape
from benchmarks.shape import BATCH, FFN, HEADS, HIDDEN, LAYERS, LENGTH, VOCAB
from splitfl.engines.mindspore import layers


class Norm(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = ms.Parameter(ops.ones(HIDDEN)), ms.Parameter(ops.zeros(HIDDEN))

    def construct(self, x: Tensor) -> Tensor:
        return layers.layer_norm(x, self.weight, self.bias, 1e-5)


class Layer(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = Norm(), Norm()
        self.query, self.key, self.value, self.output = (nn.Dense(HIDDEN, HIDDEN) for _ in range(4))
        self.up, self.down = nn.Dense(HIDDEN, FFN), nn.Dense(FFN, HIDDEN)
        self.scores = ops.BatchMatMul(transpose_b=True)

    def heads(self, x: Tensor) -> Tensor:
        return x.reshape(BATCH, LENGTH, HEADS, -1).transpose(0, 2, 1, 3)

    def construct(self, x: Tensor, mask: Tensor, asking: Tensor | None = None) -> Tensor:
        normed = self.norm1(x)
        query = self.heads(self.query(normed if asking is None else asking)) * (HIDDEN // HEADS) ** -0.5
        weights = ops.softmax(self.scores(query, self.heads(self.key(normed))) + mask)
        mixed = ops.bmm(weights, self.heads(self.value(normed))).transpose(0, 2, 1, 3).reshape(-1, HIDDEN)
        x = x + self.output(mixed)
        return x + self.down(layers.activate(self.up(self.norm2(x)), "fast_gelu"))


class PanGu(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places, self.queries = (nn.Embedding(count, HIDDEN) for count in (VOCAB, LENGTH, LENGTH))
        self.blocks = nn.CellList([Layer() for _ in range(LAYERS - 1)])
        self.norm, self.query_layer = Norm(), Layer()
        self.positions = Tensor(np.tile(np.arange(LENGTH, dtype=np.int32), BATCH))
        self.mask = Tensor(np.triu(np.full((LENGTH, LENGTH), -1e4, np.float32), 1))
        self.project = ops.MatMul(transpose_b=True)

    def construct(self, inputs: Tensor, labels: Tensor) -> Tensor:
        x = self.words(inputs) + self.places(self.positions)
        for block in self.blocks:
            x = block(x, self.mask)
        x = self.query_layer(self.norm(x), self.mask, self.queries(self.positions))
        return layers.cross_entropy(self.project(x, self.words.embedding_table), labels).mean()


def step_times(steps: int) -> list[float]:
    ms.set_device("CPU")
    model = PanGu()
    optimizer = nn.Adam(model.trainable_params(), shape.LR, *shape.BETAS, weight_decay=shape.DECAY)
    loss_and_gradients = ms.value_and_grad(model, None, optimizer.parameters)

    @ms.jit
    def step(inputs: Tensor, labels: Tensor) -> Tensor:
        loss, gradients = loss_and_gradients(inputs, labels)
        optimizer(ops.clip_by_global_norm(gradients, 1.0))
        return loss

    times = []
    for batch in shape.rows(steps * BATCH).reshape(steps, BATCH, -1):
        began = time.perf_counter()
        step(Tensor(batch[:, :-1].reshape(-1)), Tensor(batch[:, 1:].reshape(-1))).asnumpy()
        times.append(time.perf_counter() - began)
    return times


if __name__ == "__main__":
    print(json.dumps(step_times(int(sys.argv[1]))))

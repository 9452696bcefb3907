"""PanGu-alpha on MindSpore.

The compiled cells hold no weights and take them as arguments. So one compiled layer serves every layer of its shape,
and compile time does not grow with depth.
"""

import functools

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from splitfl import seeds
from splitfl.engines import sequence
from splitfl.engines.mindspore import layers
from splitfl.engines.stage import HIDDEN, LABELS, LOSSES, STARTS, MicroBatch, Plan
from splitfl.models import pangu
from splitfl.models.pangu import NORM_EPS
from splitfl.roles import EMBEDDING, HEAD
from splitfl.tensors import Tensors

MASKED = -1e9
_MASKS = ("keep.weights", "keep.attention", "keep.ffn")


class Layer(nn.Cell):
    """A transformer layer on (rows * length, width). Given a "query" argument, it is the query layer."""

    def __init__(self, names: tuple[str, ...], heads: int, activation: str, dropout: float, precision: str) -> None:
        super().__init__()
        self.names = names
        self.heads = heads
        self.activation = activation
        self.dropout = dropout
        self.compute_type = layers.DTYPES[precision]

    def drop(self, x: Tensor, given: dict[str, Tensor], name: str) -> Tensor:
        if self.dropout:
            return x * (given[name].astype(ms.float32).reshape(x.shape) * (1 / (1 - self.dropout)))
        return x

    @ms.jit
    def construct(self, x: Tensor, bias: Tensor, *tensors: Tensor) -> Tensor:
        given = {self.names[index]: tensors[index] for index in range(len(self.names))}
        rows, dtype = bias.shape[0], self.compute_type

        normed = layers.layer_norm(x, given["norm1.weight"], given["norm1.bias"], NORM_EPS)
        asking = given["query"] if "query" in self.names else normed
        query = layers.split_heads(layers.linear(asking, given, "attention.query", dtype), rows, self.heads)
        key = layers.split_heads(layers.linear(normed, given, "attention.key", dtype), rows, self.heads)
        value = layers.split_heads(layers.linear(normed, given, "attention.value", dtype), rows, self.heads)
        weights = self.drop(layers.attention_weights(query, key, bias, dtype), given, "keep.weights")
        attended = layers.linear(layers.attend(weights, value, dtype), given, "attention.output", dtype)
        x = x + self.drop(attended, given, "keep.attention")

        normed = layers.layer_norm(x, given["norm2.weight"], given["norm2.bias"], NORM_EPS)
        inner = layers.activate(layers.linear(normed, given, "ffn.up", dtype), self.activation)
        return x + self.drop(layers.linear(inner, given, "ffn.down", dtype), given, "keep.ffn")


class Losses(nn.Cell):
    def __init__(self, precision: str) -> None:
        super().__init__()
        self.compute_type = layers.DTYPES[precision]

    @ms.jit
    def construct(self, x: Tensor, table: Tensor, labels: Tensor) -> Tensor:
        return layers.cross_entropy(layers.project(x, table, self.compute_type), labels)


@ms.jit
def _final_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layers.layer_norm(x, weight, bias, NORM_EPS)


_layer = functools.cache(Layer)
_losses = functools.cache(Losses)


class PanGu:
    """One role's slice of the model."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._names = tuple(pangu.layer_parameters(plan.model, plan.role))

    def __call__(self, weights: dict[str, Tensor], hidden: Tensor, given: Tensors, micro: MicroBatch) -> Tensor:
        model, role = self._plan.model, self._plan.role
        positions = Tensor(sequence.positions(given[STARTS]).reshape(-1))
        bias = Tensor.from_numpy(np.where(sequence.visible(given[STARTS]), np.float32(0), np.float32(MASKED)))
        x = hidden.reshape(-1, model.hidden_size)
        if role == EMBEDDING:
            x = x + ops.gather(weights[pangu.POSITION_TABLE], positions, 0)
            if micro.training and model.dropout:
                keep = self._keep(given[HIDDEN].shape[1:], micro, "embedding").astype(np.float32)
                x = x * Tensor(keep.reshape(x.shape) / np.float32(1 - model.dropout))
        for index in pangu.blocks_of(model, role):
            x = self._run_layer(f"blocks.{index}", weights, x, bias, micro, {})
        if role != HEAD:
            return x.reshape(hidden.shape)
        x = _final_norm(x, weights[f"{pangu.FINAL_NORM}.weight"], weights[f"{pangu.FINAL_NORM}.bias"])
        query = ops.gather(weights[pangu.QUERY_TABLE], positions, 0)
        x = self._run_layer(pangu.QUERY_LAYER, weights, x, bias, micro, {"query": query})
        labels = Tensor(given[LABELS].reshape(-1))
        return _losses(self._plan.site.precision)(x, weights[pangu.WORD_TABLE], labels).reshape(given[LABELS].shape)

    @property
    def output(self) -> str:
        return LOSSES if self._plan.role == HEAD else HIDDEN

    def _run_layer(
        self,
        prefix: str,
        weights: dict[str, Tensor],
        x: Tensor,
        bias: Tensor,
        micro: MicroBatch,
        extra: dict[str, Tensor],
    ) -> Tensor:
        model, length = self._plan.model, bias.shape[2]
        given = {name: weights[f"{prefix}.{name}"] for name in self._names} | extra
        dropout = model.dropout if micro.training else 0.0
        if dropout:
            shapes = ((model.num_heads, length, length), (length, model.hidden_size), (length, model.hidden_size))
            for name, shape in zip(_MASKS, shapes, strict=True):
                given[name] = Tensor.from_numpy(self._keep(shape, micro, f"{prefix}.{name}"))
        layer = _layer(tuple(given), model.num_heads, model.activation, dropout, self._plan.site.precision)
        return layer(x, bias, *given.values())

    def _keep(self, shape: tuple[int, ...], micro: MicroBatch, place: str) -> np.ndarray:
        key = (self._plan.seed, "dropout", micro.step, place)
        return np.stack([seeds.keep_mask(shape, self._plan.model.dropout, *key, row) for row in micro.rows])

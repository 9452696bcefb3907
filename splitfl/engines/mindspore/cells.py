"""The compiled parts of a language model.

They hold no weights and take them as arguments. So one compiled layer serves every layer of its shape, and compile
time does not grow with depth. The small ones are compiled for another reason: run eagerly, MindSpore's gathers and
reductions leak up to 2 KB a call.
"""

import functools
from typing import NamedTuple

import mindspore as ms
from mindspore import Tensor, nn, ops

from splitfl.engines.mindspore import layers

_thirds = ops.Split(1, 3)
_softmax = ops.Softmax(-1)
_times = ops.MatMul()
_transposed_times = ops.MatMul(transpose_a=True)


class LayerForm(NamedTuple):
    # Of the tensors that it takes after `x` and `bias`. What is given decides what is computed.
    names: tuple[str, ...]
    frozen: tuple[str, ...]
    head_size: int
    activation: str
    eps: float
    transposed: bool
    lora_scale: float
    dropout: float
    precision: str


class Layer(nn.Cell):
    """A transformer layer on (rows * length, width). Given "asking", it is PanGu's query layer."""

    def __init__(self, form: LayerForm) -> None:
        super().__init__()
        for name, value in form._asdict().items():
            setattr(self, name, value)
        self.compute_type = layers.DTYPES[form.precision]

    @ms.jit
    def construct(self, x: Tensor, bias: Tensor, *tensors: Tensor) -> Tensor:
        given = self.named(tensors)
        if "norm1.weight" not in given:
            return self.feed_forward(x, given)
        query, key, value = self.heads(x, given, bias.shape[0])
        return self.rest(x, given, query, key, value, bias)

    def named(self, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        return {
            self.names[index]: ops.stop_gradient(tensors[index]) if self.names[index] in self.frozen else tensors[index]
            for index in range(len(self.names))
        }

    def heads(self, x: Tensor, given: dict[str, Tensor], rows: int) -> tuple[Tensor, Tensor, Tensor]:
        normed = self.norm(x, given, "norm1")
        if "qkv.weight" in given:
            query, key, value = _thirds(self.linear(normed, given, "qkv"))
        else:
            query = self.linear(given["asking"] if "asking" in self.names else normed, given, "query")
            key, value = self.linear(normed, given, "key"), self.linear(normed, given, "value")
        query, key = layers.split_heads(query, rows, self.head_size), layers.split_heads(key, rows, self.head_size)
        if "query_norm.weight" in given:
            query, key = self.norm(query, given, "query_norm"), self.norm(key, given, "key_norm")
        if "cos" in given:
            cos, sin = given["cos"], given["sin"]
            query, key = layers.rotate(query, cos, sin), layers.rotate(key, cos, sin)
        return query, key, layers.split_heads(value, rows, self.head_size)

    def rest(
        self, x: Tensor, given: dict[str, Tensor], query: Tensor, key: Tensor, value: Tensor, bias: Tensor
    ) -> Tensor:
        weights = self.drop(layers.attention_weights(query, key, bias, self.compute_type), given, "keep.weights")
        x = x + self.after_attention(layers.weighed(weights, value, self.compute_type), given)
        return self.feed_forward(x, given)

    def after_attention(self, mixed: Tensor, given: dict[str, Tensor]) -> Tensor:
        return self.drop(self.linear(layers.join_heads(mixed), given, "output"), given, "keep.attention")

    def feed_forward(self, x: Tensor, given: dict[str, Tensor]) -> Tensor:
        normed = self.norm(x, given, "norm2")
        inner = self.linear(normed, given, "up")
        if "gate.weight" in given:
            inner = inner * layers.activate(self.linear(normed, given, "gate"), self.activation)
        else:
            inner = layers.activate(inner, self.activation)
        return x + self.drop(self.linear(inner, given, "down"), given, "keep.ffn")

    def linear(self, x: Tensor, given: dict[str, Tensor], name: str) -> Tensor:
        return layers.linear(x, given, name, self.transposed, self.lora_scale, self.compute_type)

    def norm(self, x: Tensor, given: dict[str, Tensor], name: str) -> Tensor:
        return layers.norm(x, given, name, self.eps)

    def drop(self, x: Tensor, given: dict[str, Tensor], name: str) -> Tensor:
        if name in given:
            return x * (given[name].astype(ms.float32).reshape(x.shape) * (1 / (1 - self.dropout)))
        return x


class BeforeAttention(Layer):
    @ms.jit
    def construct(self, x: Tensor, bias: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.heads(x, self.named(tensors), bias.shape[0])


class AfterAttention(Layer):
    @ms.jit
    def construct(self, mixed: Tensor, *tensors: Tensor) -> Tensor:
        return self.after_attention(mixed, self.named(tensors))


class Norm(nn.Cell):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    @ms.jit
    def construct(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return layers.rms_norm(x, weight, self.eps) if bias is None else layers.layer_norm(x, weight, bias, self.eps)


class LookUp(nn.Cell):
    @ms.jit
    def construct(self, table: Tensor, ids: Tensor) -> Tensor:
        return ops.gather(table, ids, 0)


class Losses(nn.Cell):
    """The losses and, as far as they are wanted, the gradients of `x` and of the table.

    These are written out: MindSpore's own backward of the cross-entropy takes as long as the two matmuls do.
    """

    def __init__(self, precision: str, training: bool, trains_table: bool) -> None:
        super().__init__()
        self.compute_type = layers.DTYPES[precision]
        self.wants_x, self.wants_table = training, training and trains_table

    @ms.jit
    def construct(self, x: Tensor, table: Tensor, labels: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
        dtype = self.compute_type
        logits = layers.project(x, table, dtype)
        losses = layers.cross_entropy(logits, labels)
        if not self.wants_x:
            return (losses,)
        places = ops.stack((ops.arange(x.shape[0], dtype=labels.dtype), labels), 1)
        errors = ops.tensor_scatter_sub(_softmax(logits), places, ops.ones_like(losses)).astype(dtype)
        onward = _times(errors, table.astype(dtype)).astype(ms.float32) * shares
        if not self.wants_table:
            return losses, onward
        return losses, onward, _transposed_times(errors, (x * shares).astype(dtype)).astype(ms.float32)


layer, before_attention, after_attention = map(functools.cache, (Layer, BeforeAttention, AfterAttention))
losses = functools.cache(Losses)


@functools.cache
def instance(kind: type[nn.Cell], trained: tuple[bool, ...], *settings: float) -> nn.Cell:
    """A cell prunes its backward, once, to the weights that are trained. So each choice of them has its own cell."""
    return kind(*settings)

"""Building blocks for compiled graphs. Matmuls run in the compute type, and all else in FP32.

The norm and the activations are composed from plain operators: MindSpore's fused CPU kernels for them are up to six
times slower.
"""

import math

import mindspore as ms
from mindspore import Tensor, ops

DTYPES = {"fp32": ms.float32, "fp16": ms.float16, "bf16": ms.bfloat16}
_TANH_SCALE = 2 * math.sqrt(2 / math.pi)

_times = ops.MatMul()
_times_transposed = ops.MatMul(transpose_b=True)
_halves = ops.Split(3, 2)
_batch_times = ops.BatchMatMul()
_batch_times_transposed = ops.BatchMatMul(transpose_b=True)
_batch_transposed_times = ops.BatchMatMul(transpose_a=True)
_bias_add = ops.BiasAdd()
_softmax = ops.Softmax(-1)
_log_softmax = ops.LogSoftmax(-1)
_pick = ops.NLLLoss("none")
_mean = ops.ReduceMean(keep_dims=True)


def project(x: Tensor, weight: Tensor, dtype: ms.Type) -> Tensor:
    return _times_transposed(x.astype(dtype), weight.astype(dtype)).astype(ms.float32)


def linear(x: Tensor, given: dict[str, Tensor], name: str, transposed: bool, scale: float, dtype: ms.Type) -> Tensor:
    """With its bias, its adapter and the adapter's dropout mask, if they are given. `scale` is the adapter's."""
    weight = given[name + ".weight"]
    y = _times(x.astype(dtype), weight.astype(dtype)).astype(ms.float32) if transposed else project(x, weight, dtype)
    if name + ".lora_A.weight" in given:
        kept = x * given[name + ".lora_keep"].astype(ms.float32) if name + ".lora_keep" in given else x
        low = project(kept, given[name + ".lora_A.weight"], dtype)
        y = y + project(low * scale, given[name + ".lora_B.weight"], dtype)
    return _bias_add(y, given[name + ".bias"]) if name + ".bias" in given else y


def norm(x: Tensor, given: dict[str, Tensor], name: str, eps: float) -> Tensor:
    if name + ".bias" in given:
        return layer_norm(x, given[name + ".weight"], given[name + ".bias"], eps)
    return rms_norm(x, given[name + ".weight"], eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _bias_add(rms_norm(x - _mean(x, -1), weight, eps), bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * ops.rsqrt(_mean(x * x, -1) + eps) * weight


def activate(x: Tensor, name: str) -> Tensor:
    if name == "fast_gelu":
        return x * ops.sigmoid(1.702 * x)
    if name == "silu":
        return x * ops.sigmoid(x)
    if name == "gelu":
        return x * (0.5 + 0.5 * ops.erf(x * 0.5**0.5))
    if name == "relu":
        return ops.relu(x)
    return x * ops.sigmoid(x * (_TANH_SCALE + _TANH_SCALE * 0.044715 * x * x))


def split_heads(x: Tensor, rows: int, size: int) -> Tensor:
    """(rows * length, heads * size) to (rows, heads, length, size)."""
    return x.reshape(rows, -1, x.shape[1] // size, size).transpose(0, 2, 1, 3)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = _halves(x)
    return x * cos + ops.cat((-second, first), 3) * sin


def attention_weights(query: Tensor, key: Tensor, bias: Tensor, dtype: ms.Type) -> Tensor:
    return _softmax(products(query * query.shape[3] ** -0.5, key, dtype) + bias)


def products(query: Tensor, key: Tensor, dtype: ms.Type) -> Tensor:
    """Queries that share a key head are stacked, so that keys and values are never copied."""
    rows, heads, length, size = query.shape
    stacked = query.reshape(rows, key.shape[1], -1, size)
    found = _batch_times_transposed(stacked.astype(dtype), key.astype(dtype)).astype(ms.float32)
    return found.reshape(rows, heads, length, -1)


def weighed(weights: Tensor, value: Tensor, dtype: ms.Type) -> Tensor:
    rows, heads, length, keys = weights.shape
    stacked = weights.reshape(rows, value.shape[1], -1, keys)
    return _batch_times(stacked.astype(dtype), value.astype(dtype)).astype(ms.float32).reshape(rows, heads, length, -1)


def summed(weights: Tensor, x: Tensor, key_heads: int, dtype: ms.Type) -> Tensor:
    """For each key, the weighted sum of `x` over the queries that see it."""
    rows, _, _, keys = weights.shape
    stacked, x = weights.reshape(rows, key_heads, -1, keys), x.reshape(rows, key_heads, -1, x.shape[3])
    return _batch_transposed_times(stacked.astype(dtype), x.astype(dtype)).astype(ms.float32)


def join_heads(x: Tensor) -> Tensor:
    """To (rows * length, heads * size)."""
    rows, _, length, _ = x.shape
    return x.transpose(0, 2, 1, 3).reshape(rows * length, -1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return _pick(_log_softmax(logits), labels, ops.ones(logits.shape[1], ms.float32))[0]

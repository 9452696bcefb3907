"""Building blocks for compiled graphs. Matrix products run in the compute type, and all else in FP32.

The norm and the activations are composed from plain operators: MindSpore's fused CPU kernels for them are up to six
times slower.
"""

import math

import mindspore as ms
from mindspore import Tensor, ops

DTYPES = {"fp32": ms.float32, "fp16": ms.float16, "bf16": ms.bfloat16}
_TANH_SCALE = 2 * math.sqrt(2 / math.pi)

_times_transposed = ops.MatMul(transpose_b=True)
_batch_times = ops.BatchMatMul()
_batch_times_transposed = ops.BatchMatMul(transpose_b=True)
_bias_add = ops.BiasAdd()
_softmax = ops.Softmax(-1)
_log_softmax = ops.LogSoftmax(-1)
_pick = ops.NLLLoss("none")
_mean = ops.ReduceMean(keep_dims=True)


def project(x: Tensor, weight: Tensor, dtype: ms.Type) -> Tensor:
    return _times_transposed(x.astype(dtype), weight.astype(dtype)).astype(ms.float32)


def linear(x: Tensor, weights: dict[str, Tensor], name: str, dtype: ms.Type) -> Tensor:
    return _bias_add(project(x, weights[name + ".weight"], dtype), weights[name + ".bias"])


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = x - _mean(x, -1)
    return _bias_add(centred * ops.rsqrt(_mean(centred * centred, -1) + eps) * weight, bias)


def activate(x: Tensor, name: str) -> Tensor:
    if name == "fast_gelu":
        return x * ops.sigmoid(1.702 * x)
    return x * ops.sigmoid(x * (_TANH_SCALE + _TANH_SCALE * 0.044715 * x * x))


def split_heads(x: Tensor, rows: int, heads: int) -> Tensor:
    """(rows * length, width) to (rows, heads, length, width / heads)."""
    return x.reshape(rows, -1, heads, x.shape[1] // heads).transpose(0, 2, 1, 3)


def attention_weights(query: Tensor, key: Tensor, bias: Tensor, dtype: ms.Type) -> Tensor:
    scaled = query * query.shape[3] ** -0.5
    return _softmax(_batch_times_transposed(scaled.astype(dtype), key.astype(dtype)).astype(ms.float32) + bias)


def attend(weights: Tensor, value: Tensor, dtype: ms.Type) -> Tensor:
    """Weighs the values and joins the heads, to (rows * length, width)."""
    mixed = _batch_times(weights.astype(dtype), value.astype(dtype)).astype(ms.float32)
    return mixed.transpose(0, 2, 1, 3).reshape(-1, value.shape[1] * value.shape[3])


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return _pick(_log_softmax(logits), labels, ops.ones(logits.shape[1], ms.float32))[0]

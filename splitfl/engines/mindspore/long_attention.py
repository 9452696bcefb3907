"""Attention over long rows, a few heads at a time.

A compiled graph holds all its intermediate tensors until it ends, so each group of heads is a call of its own.
"""

import functools
from collections.abc import Iterator

import mindspore as ms
from mindspore import Tensor, nn, ops

from splitfl.engines.mindspore import layers
from splitfl.engines.mindspore.cells import LayerForm

_MAX_GROUPS = 8


class LongAttention:
    """It keeps no scores, and is outside autograd. `keep` is the dropout mask of the weights."""

    def __init__(self, form: LayerForm, bias: Tensor, keep: Tensor | None) -> None:
        self._group, self._bias, self._keep = _group(form.dropout, form.precision), bias, keep

    def mixed(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return ops.cat([self._group.mixed(self._bias, *group) for group in self._groups(query, key, value)], 1)

    def gradients(self, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, outer: Tensor) -> list[Tensor]:
        """Of the first three, from that of `mixed`."""
        found = [self._group.gradients(self._bias, *group) for group in self._groups(query, key, value, mixed, outer)]
        return [ops.cat(parts, 1) for parts in zip(*found, strict=True)]

    def _groups(self, query: Tensor, key: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each starts with its mask, or without dropout with any tensor."""
        count = max(count for count in range(1, _MAX_GROUPS + 1) if key.shape[1] % count == 0)
        tensors = (query if self._keep is None else self._keep, query, key, *others)
        return zip(*map(ops.Split(1, count), tensors), strict=True)


class _Group(nn.Cell):
    def __init__(self, dropout: float, precision: str) -> None:
        super().__init__()
        self.dropout, self.compute_type = dropout, layers.DTYPES[precision]

    @ms.jit
    def mixed(self, bias: Tensor, keep: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        weights = layers.attention_weights(query, key, bias, self.compute_type)
        return layers.weighed(self.drop(weights, keep), value, self.compute_type)

    @ms.jit
    def gradients(
        self, bias: Tensor, keep: Tensor, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, outer: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype, scale, key_heads = self.compute_type, query.shape[3] ** -0.5, key.shape[1]
        weights = layers.attention_weights(query, key, bias, dtype)
        of_weights = self.drop(layers.products(outer, value, dtype), keep)
        of_scores = weights * (of_weights - (outer * mixed).sum(-1, keepdims=True))
        return (
            layers.weighed(of_scores, key, dtype) * scale,
            layers.summed(of_scores, query, key_heads, dtype) * scale,
            layers.summed(self.drop(weights, keep), outer, key_heads, dtype),
        )

    def drop(self, x: Tensor, keep: Tensor) -> Tensor:
        return x * (keep.astype(ms.float32) * (1 / (1 - self.dropout))) if self.dropout else x


_group = functools.cache(_Group)

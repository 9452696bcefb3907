"""Attention on a CPU, as batched matmuls over a block of queries at a time."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_QUERIES = 128
# Up to this length, the weights are kept for the backward. Beyond it they are computed again.
_SHORT_ROW = 256
_HIDDEN = -1e30


def is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """Without AMX, torch's flash kernel multiplies its tiles with MKL, and takes twice as long in bf16."""
    return device.type == "cpu" and dtype == torch.bfloat16 and not _has_amx()


@functools.cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None = None
) -> Tensor:
    """As `scaled_dot_product_attention`, with a key for each query. Heads may share keys, and `mask` is boolean."""
    scoring = _Scoring(mask, is_causal, query.shape[3] ** -0.5 if scale is None else scale)
    return _Attention.apply(query, key, value, scoring)


class _Scoring(NamedTuple):
    mask: Tensor | None
    is_causal: bool
    scale: float

    def weights(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """For each block. Its scores are in FP32: where they are large, 16 bits would lose their differences."""
        rows, heads, length, _ = query.shape
        scaled_key = key.float() * self.scale
        for start in range(0, length, _QUERIES):
            block = slice(start, min(start + _QUERIES, length))
            seen = block.stop if self.is_causal else length
            scores = _stacked(query, block, key).float() @ scaled_key[:, :, :seen].mT
            by_head = scores.view(rows, heads, -1, seen)
            if self.mask is not None:
                by_head += torch.where(self.mask.expand(-1, -1, length, length)[:, :, block, :seen], 0.0, _HIDDEN)
            if self.is_causal:
                by_head[..., block] += _later(block.stop - start)
            yield block, torch.softmax(scores, -1, out=scores).to(query.dtype)


class _Attention(torch.autograd.Function):
    """The queries of the heads that share a key are stacked."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scoring: _Scoring) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        mixed, kept, context.blocks = _like_tokens(query, value.shape[3]), [], []
        with torch.autocast("cpu", enabled=False):
            for block, weights in scoring.weights(query, key):
                _put(mixed, block, weights @ value[:, :, : weights.shape[3]])
                if query.shape[2] <= _SHORT_ROW:
                    kept.append(weights)
                    context.blocks.append(block)
        context.save_for_backward(query, key, value, *kept)
        context.scoring = scoring
        return mixed

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, *kept), scale = context.saved_tensors, context.scoring.scale
        of_query = _like_tokens(query, query.shape[3])
        of_key, of_value = torch.zeros_like(key, dtype=torch.float32), torch.zeros_like(value, dtype=torch.float32)
        for block, weights in zip(context.blocks, kept, strict=True) if kept else context.scoring.weights(query, key):
            seen, of_mixed = slice(weights.shape[3]), _stacked(outer[0], block, key)
            of_value[:, :, seen] += weights.mT @ of_mixed
            of_scores = torch.ops.aten._softmax_backward_data(of_mixed @ value[:, :, seen].mT, weights, -1, value.dtype)
            of_key[:, :, seen] += of_scores.mT @ _stacked(query, block, key)
            _put(of_query, block, of_scores @ key[:, :, seen])
        return of_query.mul_(scale), of_key.mul_(scale), of_value, None


@functools.cache
def _later(count: int) -> Tensor:
    return torch.full((count, count), _HIDDEN).triu(1)


def _stacked(x: Tensor, block: slice, key: Tensor) -> Tensor:
    return x[:, :, block].reshape(*key.shape[:2], -1, x.shape[3])


def _put(target: Tensor, block: slice, stacked: Tensor) -> None:
    target[:, :, block] = stacked.view(*target.shape[:2], -1, target.shape[3])


def _like_tokens(query: Tensor, size: int) -> Tensor:
    """Its memory goes token by token, as the matmuls on either side want it."""
    rows, heads, length, _ = query.shape
    strides = (length * heads * size, size, heads * size, 1)
    return query.new_empty_strided((rows, heads, length, size), strides)

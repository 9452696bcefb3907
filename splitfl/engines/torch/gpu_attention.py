"""Attention on a GPU, by kernels that never hold all the scores."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_HEAD_SIZE = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `scaled_dot_product_attention`. Only flash attention lets heads share keys, and it takes no mask or FP32."""
    if enable_gqa and not (attn_mask is None and has_flash(query.device, query.dtype, query.shape[-1])):
        key, value, enable_gqa = _repeated(key, query.shape[-3]), _repeated(value, query.shape[-3]), False
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def attend_within_documents(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, window: int
) -> Tensor:
    """Of (tokens, heads, head size), in one call. A document runs from one of the `bounds` to the next.

    It needs `has_flash`. This is the operator beneath `varlen_attn`, which takes three times as long to call.
    """
    sizes, reach = (bounds, bounds, longest, longest), {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, 0.0, True, False, **reach)[0]


def _repeated(shared: Tensor, heads: int) -> Tensor:
    """From (..., shared heads, length, head size)."""
    *rows, count, length, size = shared.shape
    return shared.unsqueeze(-3).expand(*rows, count, heads // count, length, size).flatten(-4, -3)


@functools.cache
def has_flash(device: torch.device, dtype: torch.dtype, head_size: int = 64) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or head_size % 8 or head_size > _MAX_HEAD_SIZE:
        return False
    x = torch.empty(1, 1, 2, head_size, dtype=dtype, device=device, requires_grad=True)
    with torch.enable_grad():  # Some GPUs have the backward only for smaller heads.
        return torch.backends.cuda.can_use_flash_attention(
            torch.backends.cuda.SDPAParams(x, x, x, None, 0, True, False)
        )

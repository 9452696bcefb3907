"""Has a model's blocks attend as the built-in families do, where PyTorch's own choice is slow or takes much memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from splitfl.engines.torch import blocked_attention, gpu_attention
from splitfl.engines.torch.device import Device


def install(blocks: Sequence[nn.Module], device: Device, may_be_blocked: bool) -> None:
    attend: Callable[..., Tensor]
    if may_be_blocked and blocked_attention.is_faster(device.place, device.dtype):
        attend = _in_blocks
    elif not device.is_cpu and not gpu_attention.has_flash(device.place, device.dtype):
        attend = gpu_attention.attend  # Under a mask, transformers repeats shared keys itself.
    else:
        return
    for block in blocks:
        block.forward = functools.partial(_attending, attend, block.forward)


def _attending(attend: Callable[..., Tensor], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Replaced(attend):
        return forward(*args, **kwargs)


class _Replaced(TorchFunctionMode):
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = self._attend if function is F.scaled_dot_product_attention else function
        return function(*args, **kwargs or {})


def _in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_plain_mask = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.ndim == 4)
    if dropout_p or not is_plain_mask or query.ndim != 4 or query.shape[2] != key.shape[2]:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    dtype = torch.get_autocast_dtype("cpu")
    return blocked_attention.attend(query.to(dtype), key.to(dtype), value.to(dtype), attn_mask, is_causal, scale)

"""Gives a causal language model's blocks the matmuls and the attention of the built-in families."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from splitfl.engines.stage import TransformersStageSpec
from splitfl.engines.torch import blocked_attention
from splitfl.engines.torch.device import Device
from splitfl.engines.torch.matmul import Projector
from splitfl.engines.torch.splitter import lora_dropout


def install(model: nn.Module, blocks: Sequence[nn.Module], spec: TransformersStageSpec, device: Device) -> None:
    """A linear layer that is trained itself, or that has code of its own, is left alone."""
    inner = {module for block in blocks for module in block.modules()}
    for path, module in model.named_modules():
        base, weight = getattr(module, "base_layer", module), spec.parameters.get(f"{path}.weight")
        if module in inner and type(base) in (nn.Linear, Conv1D) and weight and weight.frozen:
            project = Projector(device.deferred, isinstance(base, Conv1D), spec.lora_scale)
            module.forward = functools.partial(_linear, project, path, module)
    if blocked_attention.is_faster(device.place, device.dtype):
        for block in blocks:
            block.forward = functools.partial(_attending_in_blocks, block.forward)


def _linear(project: Projector, path: str, module: Any, x: Tensor) -> Tensor:
    base = getattr(module, "base_layer", module)
    parts: Any = SimpleNamespace(weight=base.weight, bias=base.bias)
    if base is not module:
        parts.lora_A, parts.lora_B = module.lora_A["default"], module.lora_B["default"]
    return project(x, {path: parts}, 1.0, 1.0, lora_dropout.current())[0]


def _attending_in_blocks(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _BlockedAttention():
        return forward(*args, **kwargs)


class _BlockedAttention(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = _attend if function is F.scaled_dot_product_attention else function
        return function(*args, **kwargs or {})


def _attend(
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

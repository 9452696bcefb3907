"""Elementwise parts of a layer with their backwards written out, which pass over memory less often than autograd's."""

from typing import Any

import torch
from torch import Tensor


class _Silu(torch.autograd.Function):
    """The stock backward computes the sigmoid again, which on a CPU is most of its time."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        gate = torch.sigmoid(x)
        y = x * gate
        context.save_for_backward(gate, y)
        return y

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> Tensor:
        gate, y = context.saved_tensors
        return torch.addcmul(y, gate, y, value=-1).add_(gate).mul_(outer[0])


class _Swiglu(torch.autograd.Function):
    """It keeps its two inputs alone."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        of_up, of_gate = torch.nn.functional.silu(gate).mul_(outer[0]), outer[0] * up
        return torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate), of_up


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.float()
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        context.save_for_backward(x, scale, weight)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, scale, weight = context.saved_tensors
        onward, both = outer[0] * weight, outer[0] * x
        along = (both @ weight)[..., None].mul_(scale.square()).div_(x.shape[-1])
        of_weight = scale.flatten() @ both.flatten(0, -2) if context.needs_input_grad[1] else None
        return onward.addcmul_(x, along, value=-1).mul_(scale), of_weight, None


class _Rotate(torch.autograd.Function):
    """Rotary positions. The backward is the same turn the other way."""

    @staticmethod
    def forward(context: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.angles = cos, sin
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.angles
        return _turned(outer[0], cos, sin, -1), None, None


def _turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    turned, half = x * cos, x.shape[-1] // 2
    turned[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-sign)
    turned[..., half:].addcmul_(x[..., :half], sin[..., :half], value=sign)
    return turned.to(x.dtype)


silu, swiglu, rms_norm, rotate = _Silu.apply, _Swiglu.apply, _RmsNorm.apply, _Rotate.apply

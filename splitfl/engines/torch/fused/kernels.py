"""Elementwise parts of a layer with their backwards written out, which pass over memory less often than autograd's."""

from typing import Any

import torch
from torch import Tensor

from splitfl.engines.torch.fused import cuda_kernels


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
        return cuda_kernels.swiglu(gate, up) if gate.is_cuda else torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        if gate.is_cuda:
            return cuda_kernels.swiglu_backward(outer[0], gate, up)
        of_up, of_gate = torch.nn.functional.silu(gate).mul_(outer[0]), outer[0] * up
        return torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate), of_up


class _RmsNorm(torch.autograd.Function):
    """Under autocast to bf16, only the scale is in FP32."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.float()
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        normed = (x * scale).to(_elementwise_type(x))
        context.save_for_backward(normed, scale, weight)
        return normed * weight.to(normed.dtype)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (normed, scale, weight), wanted = context.saved_tensors, context.needs_input_grad[1]
        onward = outer[0] * weight.to(normed.dtype)
        along = (onward * normed).mean(-1, keepdim=True)
        of_weight = (outer[0] * normed).flatten(0, -2).sum(0, dtype=weight.dtype) if wanted else None
        return onward.addcmul_(normed, along, value=-1).float().mul_(scale), of_weight, None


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


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """PyTorch's own is one kernel on a GPU, and many on a CPU."""
    if x.is_cpu:
        return _RmsNorm.apply(x, weight, eps)
    dtype = _elementwise_type(x)
    with torch.autocast(x.device.type, enabled=False):
        return torch.nn.functional.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), eps)


def _elementwise_type(x: Tensor) -> torch.dtype:
    """Not FP16, in which a scaled gradient would overflow sooner."""
    is_bf16 = torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) == torch.bfloat16
    return torch.bfloat16 if is_bf16 else torch.float32


def _turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    if x.is_cuda:
        return cuda_kernels.turned(x, cos, sin, sign)
    turned, half = x * cos, x.shape[-1] // 2
    turned[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-sign)
    turned[..., half:].addcmul_(x[..., :half], sin[..., :half], value=sign)
    return turned.to(x.dtype)


silu, swiglu, rotate = _Silu.apply, _Swiglu.apply, _Rotate.apply

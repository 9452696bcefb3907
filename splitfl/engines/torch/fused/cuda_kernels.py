"""The elementwise parts of a layer on CUDA, each as one kernel. NVRTC, which comes with PyTorch, compiles them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.cuda import jiterator

_SWIGLU = "template <typename T> T swiglu(T gate, T up) { return gate / (T(1) + ::exp(-gate)) * up; }"
_SWIGLU_BACKWARD = """template <typename T> void swiglu_backward(T outer, T gate, T up, T& of_gate, T& of_up) {
    T sigmoid = T(1) / (T(1) + ::exp(-gate));
    of_gate = outer * up * sigmoid * (T(1) + gate * (T(1) - sigmoid));
    of_up = outer * gate * sigmoid;
}"""
_TURN = """template <typename T> T turn(T first, T second, T of_first, T of_second) {
    return first * of_first + second * of_second;
}"""


@functools.cache
def _kernel(source: str, outputs: int = 1) -> Callable[..., Any]:
    if outputs == 1:
        return jiterator._create_jit_fn(source)
    return jiterator._create_multi_output_jit_fn(source, outputs)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _kernel(_SWIGLU)(gate, up)


def swiglu_backward(outer: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    of_gate, of_up = _kernel(_SWIGLU_BACKWARD, 2)(outer, gate, up)
    return of_gate, of_up


def turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """Each half of the result is a sum of both halves of `x`."""
    half = x.shape[-1] // 2
    cos, sin = cos[..., :half], sin[..., :half]
    forwards, backwards = (sin, -sin) if sign > 0 else (-sin, sin)
    factors = torch.stack([cos, forwards], -2), torch.stack([backwards, cos], -2)
    return _kernel(_TURN)(x[..., None, :half], x[..., None, half:], *factors).flatten(-2).to(x.dtype)

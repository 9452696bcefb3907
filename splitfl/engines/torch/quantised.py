"""Frozen matrices that are held in 8 or 4 bits, and widened for each use."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from splitfl.core.imports import import_bitsandbytes
from splitfl.engines.stage import StageSpec, quantised_as
from splitfl.engines.torch.names import plain_name

_ATEN = torch.ops.aten
_LARGEST, _NF4_BLOCK = 127, 64
_TINY = torch.finfo(torch.float32).tiny
# Without these instructions, torch multiplies whole numbers in a plain loop.
_HAS_INT8_MATMUL = bool(torch.cpu.get_capabilities().get("avx512_vnni"))


class Int8:
    """Whole numbers, with a scale for each row and one for each column."""

    def __init__(self, weight: Tensor) -> None:
        self._shape, matrix = weight.shape, weight.flatten(0, -2).float()
        self._columns = matrix.abs().amax(0).clamp_min_(_TINY)
        self._codes, self._rows = _rounded(matrix / self._columns)

    def widened(self, dtype: torch.dtype) -> Tensor:
        return self._codes.to(dtype).mul_(self._rows.to(dtype)).mul_(self._columns.to(dtype)).view(self._shape)

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        """`x` times the matrix or its transpose, in FP32. Each row of `x` is first rounded to 8 bits."""
        before, after = (self._columns, self._rows.T) if transposed else (self._rows.T, self._columns)
        codes, scales = _rounded(x * before)
        return torch._int_mm(codes, self._codes.T if transposed else self._codes).mul(scales).mul_(after)


def _rounded(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and each row's scale. It changes `matrix`. A row that is not finite gets such a scale."""
    scales = matrix.abs().amax(1, keepdim=True).div_(_LARGEST).clamp_min_(_TINY)
    return matrix.div_(scales).round_().to(torch.int8), scales


class Nf4:
    """QLoRA's type, as bitsandbytes has it."""

    def __init__(self, weight: Tensor) -> None:
        self._library = import_bitsandbytes("frozen_precision: nf4").functional
        self._shape = weight.shape
        matrix = weight.flatten(0, -2).float()
        self._codes, self._state = self._library.quantize_4bit(matrix, blocksize=_NF4_BLOCK, quant_type="nf4")

    def widened(self, dtype: torch.dtype) -> Tensor:
        self._state.dtype = dtype
        return self._library.dequantize_4bit(self._codes, self._state).reshape(self._shape)


KINDS: dict[str, Callable[[Tensor], Int8 | Nf4]] = {"int8": Int8, "nf4": Nf4}


class Quantised(Tensor):
    """Passes for the matrix. Its views and casts widen nothing, so that autograd keeps no wide copy."""

    kind: str
    # None until it is loaded.
    codes: Any
    views: tuple[Callable[[Tensor], Tensor], ...]
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type, like: Tensor, device: torch.device, kind: str) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        tensor.kind, tensor.codes, tensor.views = kind, None, ()
        return tensor

    def __init__(self, *_: object) -> None:
        super().__init__()

    def widened(self, dtype: torch.dtype) -> Tensor:
        matrix = self.codes.widened(dtype)
        for view in self.views:
            matrix = view(matrix)
        return matrix

    @property
    def multiplies_in_int8(self) -> bool:
        return self.kind == "int8" and self.is_cpu and _HAS_INT8_MATMUL

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if isinstance(first, cls) and operator is _ATEN.copy_.default:
            first.codes = KINDS[first.kind](rest[0])
            return first
        is_cast = operator is _ATEN._to_copy.default and kwargs.get("device", first.device) == first.device
        if isinstance(first, cls) and (operator.is_view or is_cast):
            shape = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
            like = shape.to(kwargs.get("dtype")) if is_cast else operator(shape, *rest, **kwargs)
            if isinstance(like, Tensor) and like.is_floating_point():
                result = cls(like, first.device, first.kind)
                result.codes, result.views = first.codes, first.views
                if not is_cast:
                    result.views += (lambda matrix: operator(matrix, *rest, **kwargs),)
                return result
        args, kwargs = tree_map_only(cls, lambda x: x.widened(x.dtype), (args, kwargs))
        return operator(*args, **kwargs)


def take_over(model: nn.Module, spec: StageSpec, device: torch.device) -> dict[str, Tensor]:
    """Returns the matrices, by name. They stop being parameters, so each of several ranks holds them whole."""
    found: dict[str, Tensor] = {}
    names = {weight: plain_name(path) for path, weight in model.named_parameters()}
    for module in model.modules():
        for attribute, weight in list(module.named_parameters(recurse=False)):
            name = names[weight]
            if name in spec.parameters and (kind := quantised_as(spec.local, spec.parameters[name])):
                delattr(module, attribute)
                setattr(module, attribute, found.setdefault(name, Quantised(weight.detach().float(), device, kind)))
    return found


def as_held(array: np.ndarray, kind: str) -> np.ndarray:
    """The values that a party computes with, in FP32."""
    return KINDS[kind](torch.from_numpy(array.astype(np.float32))).widened(torch.float32).numpy()

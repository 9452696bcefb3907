"""Frozen matrices that are held in 8 or 4 bits, and widened for each use."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from splitfl.core.imports import import_bitsandbytes
from splitfl.core.memory import return_freed_memory
from splitfl.engines.stage import StageSpec, quantised_as
from splitfl.engines.torch.names import plain_name

_ATEN = torch.ops.aten
_LARGEST, _NF4_BLOCK = 127, 64
# The library allocates what it widens. Larger pieces would leave large holes in a CPU's heap.
_NF4_PIECE = 1 << 19
_TINY = torch.finfo(torch.float32).tiny
# One stage computes at a time, so a process's stages share them.
_ROOMS: dict[torch.dtype, Tensor] = {}


@functools.cache
def has_int8_matmul() -> bool:
    """Without VNNI, torch multiplies whole numbers in a plain loop. If oneDNN is kept from it, the sums saturate."""
    if not torch.cpu.get_capabilities().get("avx512_vnni"):
        return False
    largest = torch.full((64, 64), _LARGEST, dtype=torch.int8)
    return bool((torch._int_mm(largest, largest) == 64 * _LARGEST**2).all())


class Int8:
    """Whole numbers, with a scale for each row and one for each column."""

    def __init__(self, weight: Tensor) -> None:
        matrix = weight.flatten(0, -2).float()
        # A column's usual size among the rows. Its largest value would make an outlier's whole column coarse.
        relative = matrix / matrix.abs().amax(1, keepdim=True).clamp_min_(_TINY)
        self._columns = relative.square_().mean(0).sqrt_().clamp_min_(_TINY)
        self._codes, self._rows = _rounded(matrix / self._columns)

    def widen_into(self, target: Tensor) -> None:
        matrix = target.view(self._codes.shape).copy_(self._codes)
        matrix.mul_(self._rows.to(target.dtype)).mul_(self._columns.to(target.dtype))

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
        self._size = _NF4_PIECE if weight.is_cpu else weight.numel()
        self._pieces = [self._quantised(piece.float()) for piece in weight.flatten().split(self._size)]

    def widen_into(self, target: Tensor) -> None:
        for piece, (codes, state) in zip(target.view(-1).split(self._size), self._pieces, strict=True):
            state.dtype = target.dtype
            piece.copy_(self._library.dequantize_4bit(codes, state).view(-1)[: len(piece)])

    def _quantised(self, piece: Tensor) -> tuple[Tensor, Any]:
        blocks = nn.functional.pad(piece, (0, -len(piece) % _NF4_BLOCK)).view(-1, _NF4_BLOCK)
        return self._library.quantize_4bit(blocks, blocksize=_NF4_BLOCK, quant_type="nf4")


KINDS: dict[str, Callable[[Tensor], Int8 | Nf4]] = {"int8": Int8, "nf4": Nf4}


class Quantised(Tensor):
    """Passes for the matrix. Its views and casts widen nothing, so that autograd keeps no wide copy."""

    kind: str
    # None until it is loaded.
    codes: Any
    whole_shape: torch.Size
    views: tuple[Callable[[Tensor], Tensor], ...]
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type, like: Tensor, device: torch.device, kind: str) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        tensor.kind, tensor.codes, tensor.views, tensor.whole_shape = kind, None, (), like.shape
        return tensor

    def __init__(self, *_: object) -> None:
        super().__init__()

    def widened(self, dtype: torch.dtype, briefly: bool = False) -> Tensor:
        """One that is widened `briefly` is valid until the next."""
        size = self.whole_shape.numel()
        flat = _room(dtype, size) if briefly and self.is_cpu else torch.empty(size, dtype=dtype, device=self.device)
        self.codes.widen_into(flat)
        matrix = flat.view(self.whole_shape)
        for view in self.views:
            matrix = view(matrix)
        return matrix

    @property
    def multiplies_in_int8(self) -> bool:
        return self.kind == "int8" and self.is_cpu and has_int8_matmul()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if isinstance(first, cls) and operator is _ATEN.copy_.default:
            first.codes = KINDS[first.kind](rest[0].to(first.device))
            return_freed_memory()
            return first
        is_cast = operator is _ATEN._to_copy.default and kwargs.get("device", first.device) == first.device
        if isinstance(first, cls) and (operator.is_view or is_cast):
            shape = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
            like = shape.to(kwargs.get("dtype")) if is_cast else operator(shape, *rest, **kwargs)
            if isinstance(like, Tensor) and like.is_floating_point():
                result = cls(like, first.device, first.kind)
                result.codes, result.views, result.whole_shape = first.codes, first.views, first.whole_shape
                if not is_cast:
                    result.views += (lambda matrix: operator(matrix, *rest, **kwargs),)
                return result
        args, kwargs = tree_map_only(cls, lambda x: x.widened(x.dtype), (args, kwargs))
        return operator(*args, **kwargs)


def _room(dtype: torch.dtype, size: int) -> Tensor:
    """On a CPU, a new tensor for each use would leave a hole of its size among each layer's activations."""
    if len(_ROOMS.get(dtype, ())) < size:
        _ROOMS[dtype] = torch.empty(size, dtype=dtype)
    return _ROOMS[dtype][:size]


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
    values = torch.from_numpy(array.astype(np.float32, order="C"))
    KINDS[kind](values).widen_into(values)
    return values.numpy()

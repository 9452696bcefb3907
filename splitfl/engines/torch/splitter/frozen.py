"""Frozen weights that are held in 16 bits, in a model whose code takes them to be in FP32."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from splitfl.engines.stage import frozen_type
from splitfl.engines.torch.splitter import skeleton
from splitfl.engines.torch.splitter.skeleton import Slot
from splitfl.job.schema import PartyConfig

_ATEN = torch.ops.aten
_LOOKUPS = {_ATEN.embedding, _ATEN.index, _ATEN.index_select}


class _Widened(Tensor):
    """Passes for FP32, and is cast for each use. Autograd keeps it and not the cast, so no FP32 copy stays."""

    held: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type, held: Tensor) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=torch.float32, device=held.device
        )
        tensor.held = held
        return tensor

    def __init__(self, _: Tensor) -> None:
        super().__init__()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if isinstance(first, cls):
            # Casting an expanded view would make each of its repeats.
            if operator.is_view and operator.overloadpacket is not _ATEN.expand:
                return tree_map_only(Tensor, cls, operator(first.held, *rest, **kwargs))
            if operator.overloadpacket in _LOOKUPS:
                return operator(first.held, *rest, **kwargs).float()
            if operator.overloadpacket is _ATEN._to_copy and kwargs.get("dtype") == first.held.dtype:  # Autocast's.
                return first.held.detach()
        args, kwargs = tree_map_only(cls, lambda x: x.held.float(), (args, kwargs))
        return operator(*args, **kwargs)


def narrow(model: nn.Module, blocks: Sequence[nn.Module], names: Collection[str], local: PartyConfig) -> list[Slot]:
    """Gives the weights of those names, which have no memory yet, the type that frozen ones are held in.

    The blocks widen theirs from now on. Returns the others, which the model must be run with `widened`.
    """
    slots, inner = [], {module for block in blocks for module in block.modules()}
    for slot in skeleton.slots(model).values():
        weight = slot.get()
        if slot.name not in names or not weight.is_meta:
            continue
        weight.data = weight.data.to(getattr(torch, frozen_type(local, weight.ndim)))
        # In mixed precision, autocast or a mixture's own kernels bring the inputs to the type of such a weight.
        multiplies = isinstance(slot.module, nn.Linear | Conv1D) or hasattr(slot.module, "_apply_gate")
        is_used_as_held = local.precision != "fp32" and multiplies and slot.module in inner
        if weight.dtype != torch.float32 and not is_used_as_held:
            slots.append(slot)
    for block in blocks:
        modules = set(block.modules())
        own = [slot for slot in slots if slot.module in modules]
        if own:  # Within FSDP2's hooks, which put other tensors into the slots, and within a recomputation.
            block.forward = functools.partial(_run_widened, own, block.forward)
    return [slot for slot in slots if slot.module not in inner]


@contextmanager
def widened(slots: Sequence[Slot]) -> Iterator[None]:
    weights = [slot.get() for slot in slots]
    for slot, weight in zip(slots, weights, strict=True):
        slot.put(_Widened(weight))
    try:
        yield
    finally:
        for slot, weight in zip(slots, weights, strict=True):
            slot.put(weight)


def _run_widened(slots: Sequence[Slot], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with widened(slots):
        return forward(*args, **kwargs)

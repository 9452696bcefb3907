"""Tensors that have a shape and no values, because another party holds them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_ATEN = torch.ops.aten
# These take only a shape or a type from their argument.
_FACTORIES = {
    getattr(_ATEN, name) for fill in ("zeros", "ones", "full", "empty") for name in (f"{fill}_like", f"new_{fill}")
}


class NotHeld(Exception):
    """A party's work needs the values of an unknown tensor."""

    def __init__(self, sources: frozenset[Any]) -> None:
        names = sorted(source for source in sources if isinstance(source, str))
        what = ", ".join(names[:2]) or "a block's output"
        super().__init__(f"a party would need what another holds ({what})")


class Unknown(Tensor):
    """Whatever is computed from one is unknown too. `sources` names all that it follows from."""

    sources: frozenset[Any]
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *sources: Any) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        tensor.sources = frozenset(sources)
        return tensor

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unknown{tuple(self.shape)}"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        unknowns = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Unknown)]
        sources, device = frozenset().union(*(one.sources for one in unknowns)), unknowns[0].device
        if operator.overloadpacket in _FACTORIES:
            return operator(
                torch.empty((), dtype=args[0].dtype, device=device).expand(args[0].shape), *args[1:], **kwargs
            )
        if (written := operator._schema.is_mutable and args[0]) is not False:
            if not isinstance(written, Unknown):
                raise NotHeld(sources)
            written.sources |= sources
            return written
        args, kwargs = tree_map_only(
            Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), (args, kwargs)
        )
        try:
            result = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except (RuntimeError, NotImplementedError) as error:  # Its result's shape depends on values.
            raise NotHeld(sources) from error
        return tree_map_only(Tensor, lambda x: Unknown(x.shape, x.dtype, device, *sources), result)


class RemoteTable(Unknown):
    """An embedding table that the head holds, and of which it has sent the vectors of these ids."""

    ids: Tensor
    vectors: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.embedding:
            ids, table = args[:2]
            if not isinstance(ids, Unknown) and torch.equal(ids.flatten(), table.ids.flatten()):
                return table.vectors.clone().reshape(*ids.shape, -1)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def known(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Unknown):
        raise NotHeld(tensor.sources)
    return tensor

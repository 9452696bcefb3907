"""Attention over one micro-batch, in which a token sees the earlier ones of its own document."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from splitfl.engines import sequence
from splitfl.engines.torch import blocked_attention, gpu_attention
from splitfl.engines.torch.device import Device
from splitfl.models.families import family_of
from splitfl.models.spec import Architecture


class Attention:
    def __init__(
        self, positions: np.ndarray, model: Architecture, device: Device, visible: Callable[[int], np.ndarray] | None
    ) -> None:
        """With a KV cache, `visible` says which of its keys each query sees."""
        self._positions, self._model, self._device, self._visible = positions, model, device, visible
        visible = visible or functools.partial(sequence.visible, positions)
        self._mask = functools.cache(lambda window: device.tensor(visible(window)))
        self._needs_mask = bool(self._visible) or sequence.has_branches(positions)
        has_flash = gpu_attention.has_flash(device.place, device.dtype, model.head_size)
        self._takes_one_call = has_flash and not self._needs_mask
        self._lengths = np.diff(np.flatnonzero(positions == 0), append=positions.size).tolist()

    @functools.cached_property
    def positions(self) -> Tensor:
        return self._device.tensor(self._positions)

    @functools.cached_property
    def rotation(self) -> tuple[Tensor, Tensor]:
        """The cosines and sines, as (rows, length, 1, head size). Not in FP16, as in `kernels`."""
        dtype = torch.bfloat16 if self._device.dtype == torch.bfloat16 else torch.float32
        cos, sin = (self._device.tensor(x[:, :, None]) for x in sequence.rotation(self._positions, self._model))
        return cos.to(dtype), sin.to(dtype)

    @functools.cached_property
    def _bounds(self) -> Tensor:
        """Empty documents make their number a power of two, so that few CUDA graphs are needed."""
        empty = 2 ** (len(self._lengths) - 1).bit_length() - len(self._lengths)
        return self._device.tensor(np.cumsum([0, *self._lengths, *[0] * empty], dtype=np.int32))

    def constants(self) -> list[Tensor] | None:
        """All that the layers learn of the positions. None if they also depend on them in other ways."""
        if not self._takes_one_call:
            return None
        return [self.positions, self._bounds, *(self.rotation if family_of(self._model).rotary else ())]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int) -> Tensor:
        """Of (rows, heads, length, head size). A mask would turn flash attention off, so it is the last resort."""
        rows, _, length, _ = query.shape
        if not dropout and self._takes_one_call:
            query, key, value = (x.transpose(1, 2).flatten(0, 1).to(value.dtype) for x in (query, key, value))
            tokens = gpu_attention.attend_within_documents(query, key, value, self._bounds, length, window)
            return tokens.unflatten(0, (rows, length)).transpose(1, 2)
        needs_mask = self._needs_mask or 0 < window < max(self._lengths)
        is_packed, is_long = len(self._lengths) > rows, length >= sequence.LONG_ROW
        if is_packed and not (needs_mask or dropout) and is_long and query.is_cpu:
            pieces = (x.transpose(1, 2).flatten(0, 1).split(self._lengths) for x in (query, key, value))
            mixed = [_alone(*document) for document in zip(*pieces, strict=True)]
            return torch.cat(mixed).unflatten(0, (rows, length)).transpose(1, 2)
        mask = self._mask(window) if needs_mask or is_packed else None
        if dropout and is_long and query.is_cpu:  # That kernel would keep all its scores for the backward.
            return checkpoint(_attend, query, key, value, mask, dropout, use_reentrant=False)
        return _attend(query, key, value, mask, dropout)


def _alone(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Of one document's (tokens, heads, head size)."""
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return _attend(query, key, value, None, 0.0)[0].transpose(0, 1)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    query, key, shares_keys = query.to(value.dtype), key.to(value.dtype), query.shape[1] != key.shape[1]
    if not dropout and query.shape[2] == key.shape[2] and blocked_attention.is_faster(query.device, query.dtype):
        return blocked_attention.attend(query, key, value, mask, is_causal=True)
    attend = F.scaled_dot_product_attention if query.is_cpu else gpu_attention.attend
    return attend(query, key, value, mask, dropout, mask is None, enable_gqa=shares_keys)

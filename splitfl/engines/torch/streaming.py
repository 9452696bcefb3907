"""Encodes a stage's results on its GPU, and copies them to the host while the party starts its next piece of work."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitfl.core.tensors import TensorType
from splitfl.engines.stage import Started
from splitfl.engines.torch.device import Device, host_array, widened
from splitfl.transport.wire import codecs
from splitfl.transport.wire.chunks import Coding, Pending


def start(compute: Callable[[], Mapping[str, Tensor]], coding: Coding, device: Device) -> Started:
    began = device.mark()
    tensors = {name: x.detach() for name, x in compute().items()}
    copies = {name: _Copy(x, coding, device) for name, x in tensors.items()}
    ended, flags = device.mark(), [copy.is_finite for copy in copies.values()]

    def outcome() -> tuple[bool, float]:
        ended.synchronize()
        return all(flags), began.elapsed_time(ended) / 1000

    pending = {
        name: Pending(one.dtype, one.shape, functools.partial(one.result, ended)) for name, one in copies.items()
    }
    return Started(pending, outcome)


class _Copy:
    """Its tensors are in the host's memory, and have their values only once the GPU has come so far."""

    def __init__(self, x: Tensor, coding: Coding, device: Device) -> None:
        x = widened(x)
        self.dtype, self.shape = host_array(torch.empty(0, dtype=x.dtype)).dtype, tuple(x.shape)
        self._is_coded = coding.suits(TensorType(self.dtype.name, self.shape))
        parts = coding.codec.encode(x.reshape(codecs.matrix_shape(self.shape)), device) if self._is_coded else [x]
        self._parts = [part.to("cpu", non_blocking=True) for part in parts]
        self.is_finite = x.isfinite().all().to("cpu", non_blocking=True)

    def result(self, event: Any) -> list[np.ndarray] | np.ndarray:
        event.synchronize()
        if not self._is_coded:
            return host_array(self._parts[0])
        if not self.is_finite:  # Its code would hide that.
            return np.full(self.shape, np.nan, self.dtype)
        return [host_array(part) for part in self._parts]

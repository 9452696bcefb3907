"""Where a stage computes, in which type, and how tensors get there and back."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitfl.core import seeds
from splitfl.core.tensors import BFLOAT16, Tensors
from splitfl.engines.stage import StageSpec
from splitfl.engines.torch import gpu
from splitfl.engines.torch.cuda_graphs import CudaGraphs
from splitfl.engines.torch.matmul import WeightGradients
from splitfl.transport.wire.chunks import Coded
from splitfl.transport.wire.codecs import Arrays

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Device(Arrays):
    library = torch

    def __init__(self, spec: StageSpec) -> None:
        self.is_cpu = spec.local.device == "cpu"
        self.place = torch.device("cpu") if self.is_cpu else gpu.select(spec.local, bool(spec.group))
        self.dtype = _DTYPES[spec.local.precision]
        self.deferred = WeightGradients()
        self.graphs = CudaGraphs(self.deferred)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.place.type, self.dtype, enabled=self.dtype != torch.float32)

    def seed(self, *key: object) -> None:
        """What torch draws next is a function of `key`, on the CPU too: a module on a GPU may draw there."""
        seed = int.from_bytes(seeds.digest(*key)[:8], "little")
        torch.default_generator.manual_seed(seed)
        if self.place.type == "cuda":
            torch.cuda.default_generators[self.place.index].manual_seed(seed)

    def tensor(self, array: np.ndarray | Coded) -> Tensor:
        if isinstance(array, Coded):
            with torch.autocast(self.place.type, enabled=False):
                return array.decoded(self)
        return to_device(array, self.place)

    def arrays(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """As `to_array` gives them, but with one wait for the GPU."""
        copies = {name: widened(x.detach()).to("cpu", non_blocking=True) for name, x in tensors.items()}
        if copies and not self.is_cpu:
            self.mark().synchronize()
        return {name: x.numpy() for name, x in copies.items()}

    def mark(self) -> Any:
        """An event after all that the GPU has been given so far. Waiting for it leaves the core free."""
        event = torch.get_device_module(self.place).Event(enable_timing=True, blocking=True)
        event.record()
        return event

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def sorted_rows(self, x: Tensor) -> Tensor:
        return x.sort().values

    def from_host(self, array: np.ndarray) -> Tensor:
        return self.tensor(array)

    def to_host(self, x: Tensor) -> np.ndarray:
        return to_array(x)


def to_device(array: np.ndarray, place: torch.device) -> Tensor:
    """On a CPU, it shares the array's memory. On a GPU, the host does not wait for the copy."""
    tensor = host_tensor(array)
    if place.type == "cpu":
        return tensor
    pinned = gpu.pinned_like(tensor)
    np.copyto(host_array(pinned), host_array(tensor))  # torch would wake a thread for each core.
    return pinned.to(place, non_blocking=True)


def host_tensor(array: np.ndarray) -> Tensor:
    """In the same memory, if that is contiguous and can be written."""
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.name == BFLOAT16.name:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def host_array(tensor: Tensor) -> np.ndarray:
    """Of a tensor on the CPU, in the same memory and the same type."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def to_array(tensor: Tensor) -> np.ndarray:
    return widened(tensor).numpy(force=True)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor

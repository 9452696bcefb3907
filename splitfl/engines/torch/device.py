"""Where a stage computes, and in which type."""

import os
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from splitfl.core import seeds
from splitfl.core.tensors import BFLOAT16
from splitfl.engines.stage import StageSpec
from splitfl.engines.torch.matmul import WeightGradients

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Device:
    def __init__(self, spec: StageSpec) -> None:
        local = spec.local
        if spec.group and local.device == "gpu":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        elif local.device == "gpu":
            torch.cuda.set_device((local.device_id or 0) % torch.cuda.device_count())
        self.place = torch.device("cuda", torch.cuda.current_device()) if local.device == "gpu" else torch.device("cpu")
        self.dtype = _DTYPES[local.precision]
        self.deferred = WeightGradients()

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.place.type, self.dtype, enabled=self.dtype != torch.float32)

    def seed(self, *key: object) -> None:
        """What the framework's random layers draw next is a function of `key`."""
        on_gpu = self.place.type == "cuda"
        generator = torch.cuda.default_generators[self.place.index] if on_gpu else torch.default_generator
        generator.manual_seed(int.from_bytes(seeds.digest(*key)[:8], "little"))

    def tensor(self, array: np.ndarray) -> Tensor:
        """On a CPU, it shares the array's memory."""
        array = np.require(array, requirements=["C", "W"])
        if array.dtype.name == BFLOAT16.name:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.place)
        return torch.from_numpy(array).to(self.place)


def to_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)

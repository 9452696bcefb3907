"""Gives a causal language model's blocks the matmuls of the built-in families."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from splitfl.engines.stage import TransformersStageSpec
from splitfl.engines.torch.device import Device
from splitfl.engines.torch.matmul import Projector
from splitfl.engines.torch.splitter import lora_dropout


def install(model: nn.Module, blocks: Sequence[nn.Module], spec: TransformersStageSpec, device: Device) -> None:
    """A linear layer that is trained itself, or that has code of its own, is left alone."""
    inner = {module for block in blocks for module in block.modules()}
    for path, module in model.named_modules():
        base, weight = getattr(module, "base_layer", module), spec.parameters.get(f"{path}.weight")
        if module in inner and type(base) in (nn.Linear, Conv1D) and weight and weight.frozen:
            project = Projector(device.deferred, isinstance(base, Conv1D), spec.lora_scale)
            module.forward = functools.partial(_linear, project, path, module)


def _linear(project: Projector, path: str, module: Any, x: Tensor) -> Tensor:
    base = getattr(module, "base_layer", module)
    parts: Any = SimpleNamespace(weight=base.weight, bias=base.bias)
    if base is not module:
        parts.lora_A, parts.lora_B = module.lora_A["default"], module.lora_B["default"]
    return project(x, {path: parts}, 1.0, 1.0, lora_dropout.current())[0]

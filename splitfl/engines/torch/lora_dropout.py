"""LoRA's dropout masks as torch's tensors."""

import torch
from torch import Tensor

from splitfl.core import seeds
from splitfl.engines.lora_dropout import LoraDropout


def keep_mask(dropout: LoraDropout, module: str, x: Tensor) -> Tensor:
    """For that module's input `x`, as bytes of 0 and 1. A CPU multiplies by those faster than by booleans."""
    if x.is_cuda:
        return drawn_on_device(dropout, module, x)
    return torch.from_numpy(dropout.keep_mask(module, x.shape)).view(torch.uint8).to(x.device)


def drawn_on_device(dropout: LoraDropout, module: str, x: Tensor) -> Tensor:
    """A GPU would spend longer waiting for the host's masks than computing."""
    keys, generator = dropout.keys(module, x.shape), torch.Generator(x.device)
    mask = torch.empty(len(keys), x.numel() // len(keys), dtype=torch.uint8, device=x.device)
    for row, key in zip(mask, keys, strict=True):
        generator.manual_seed(int.from_bytes(seeds.digest(*key)[:8], "little"))
        row.bernoulli_(1 - dropout.rate, generator=generator)
    return mask.view(x.shape)

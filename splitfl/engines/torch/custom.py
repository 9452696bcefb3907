"""The user's own modules on PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from splitfl.core import seeds
from splitfl.core.tensors import LOSSES, SCORES, WEIGHTS, Tensors
from splitfl.engines import custom
from splitfl.engines.stage import Contents, CustomStageSpec, Graph, MicroBatch
from splitfl.engines.torch.device import Device, to_array
from splitfl.job.topology import Party


def build(party: Party, factory: Callable[[], Any], seed: int) -> Contents:
    torch.manual_seed(seed)
    module = factory()
    if not isinstance(module, nn.Module):
        raise custom.wrong_framework(party, module, "torch.nn.Module")
    weights, buffers = dict(module.named_parameters(party.module)), dict(module.named_buffers(party.module))
    values = {name: to_array(tensor).copy() for name, tensor in (weights | buffers).items()}
    return Contents(module, values, {name for name, weight in weights.items() if weight.requires_grad}, set(buffers))


class CustomNetwork(nn.Module):
    def __init__(self, spec: CustomStageSpec, device: Device) -> None:
        super().__init__()
        self._spec, self._device = spec, device
        for party, module in spec.modules.items():
            self.add_module(party.module, module)
        self.to(device.place).train()

    def forward(self, micro: MicroBatch, inputs: Tensors) -> tuple[dict[str, Tensor], Graph]:
        spec, device = self._spec, self._device
        cut = {name: device.tensor(array) for name, array in custom.cut_of(inputs).items()}
        for x in cut.values():
            x.requires_grad_(micro.training and spec.input_gradients and x.is_floating_point())
        key = spec.seed, "layers", spec.party.module, micro.step, micro.rows.start
        device.seed(*key)
        with device.autocast(), seeds.in_global_generators(*key):
            outputs = self.compute(cut, inputs)
        if not spec.scores:
            return {name: value.detach().clone() for name, value in outputs.items()}, Graph(cut, outputs, {})
        shares, loss = device.tensor(inputs[WEIGHTS]), outputs[custom.LOSS]
        results = {LOSSES: loss.expand(shares.shape)}
        results |= {SCORES: outputs[SCORES]} if SCORES in outputs else {}
        return results, Graph(cut, outputs, {custom.LOSS: shares if loss.ndim else shares.sum()})

    def compute(self, cut: dict[str, Tensor], inputs: Tensors) -> dict[str, Tensor]:
        """On clones, because a module may change its input in place."""
        cut = {name: x.clone() for name, x in cut.items()}
        return custom.call(self._spec.modules, cut, inputs, self._device.tensor, Tensor)

"""A slice of a language model on PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from splitfl.core.tensors import HIDDEN, LOSSES, STARTS, Tensors
from splitfl.engines import sequence
from splitfl.engines.lora_dropout import LoraDropout
from splitfl.engines.sequence import Run
from splitfl.engines.stage import Graph, LanguageStageSpec, MicroBatch
from splitfl.engines.torch import loss, modules, quantised
from splitfl.engines.torch.device import Device
from splitfl.engines.torch.fused.attention import Attention
from splitfl.engines.torch.fused.layer import Cache
from splitfl.models.families import QUERY_LAYER, QUERY_TABLE, family_of, output_table


class LanguageModel(nn.Module):
    def __init__(self, spec: LanguageStageSpec, device: Device) -> None:
        super().__init__()
        self._spec, self._device, self._family = spec, device, family_of(spec.model)
        self._cache, self._index = Cache(), sequence.CacheIndex()
        self.table = self._family.embedding_table
        modules.attach_slice(self, spec, device.deferred)
        self.quantised = quantised.take_over(self, spec, device.place)

    def forward(self, micro: MicroBatch, inputs: Tensors) -> tuple[dict[str, Tensor], Graph]:
        spec, device = self._spec, self._device
        wanted = spec.input_gradients or micro.input_gradients
        x = device.tensor(inputs[HIDDEN]).requires_grad_(micro.training and wanted)
        attend = self._attention(sequence.positions(inputs[STARTS]))
        constants = attend.constants() if micro.training and self._can_replay(x) else None
        if constants:
            y = device.graphs.run(micro.index, lambda x: self.compute(x, attend, micro), x, constants, self._trained)
        else:
            y = self.compute(x, attend, micro)
        if not spec.part.scores:
            return {HIDDEN: y}, Graph({HIDDEN: x}, {HIDDEN: y}, {})
        table = self.get_parameter(output_table(spec.model))
        losses, seed = loss.head_loss(micro.loss, y, table, inputs, device, spec)
        return {LOSSES: losses}, Graph({HIDDEN: x}, {HIDDEN: y}, {HIDDEN: seed})

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> dict[str, Tensor]:
        device = self._device
        if (stay := self._index.advance(runs, fresh)) is not None:
            kept = device.tensor(stay)
            self._cache = {n: (k[:, :, kept], v[:, :, kept]) for n, (k, v) in self._cache.items() if len(stay)}
        x = device.tensor(inputs[HIDDEN])
        if not x.numel():
            return {HIDDEN: x[0]}
        y = self.compute(x, self._attention(self._index.positions, self._index.visible), None)
        if self._spec.part.scores:
            table = self.get_parameter(output_table(self._spec.model))
            y = F.linear(y[0, device.tensor(self._index.ends)].to(device.dtype), table.to(device.dtype))
        return {HIDDEN: y}

    def logits(self, inputs: Tensors) -> Callable[[slice], Tensor]:
        x, attend = self._device.tensor(inputs[HIDDEN]), self._attention(sequence.positions(inputs[STARTS]))
        y = self.compute(x, attend, MicroBatch(0, 0, range(0), False)).flatten(0, 1)
        table = self.get_parameter(output_table(self._spec.model))
        return lambda run: F.linear(y[run], table.to(y.dtype))

    def compute(self, x: Tensor, attend: Attention, micro: MicroBatch | None) -> Tensor:
        """Without a micro-batch, the layers use their cache."""
        with self._device.autocast():
            return self._layers(x, attend, micro)

    @functools.cached_property
    def _trained(self) -> list[Tensor]:
        """Those that the layers use."""
        tables = self.table, output_table(self._spec.model)
        return [weight for name, weight in self.named_parameters() if weight.requires_grad and name not in tables]

    def _attention(self, positions: np.ndarray, visible: Callable[[int], np.ndarray] | None = None) -> Attention:
        return Attention(positions, self._spec.model, self._device, visible)

    def _can_replay(self, x: Tensor) -> bool:
        """Whether a CUDA graph can stand for the layers: they must do the same for every micro-batch of a shape."""
        spec = self._spec
        varies = spec.model.dropout or spec.lora_dropout or spec.local.recompute or spec.group
        learns = x.requires_grad or self._trained
        return bool(x.is_cuda and x.shape[1] == spec.row_length and spec.part.blocks and learns and not varies)

    def _layers(self, x: Tensor, attend: Attention, micro: MicroBatch | None) -> Tensor:
        model, part, family, device = self._spec.model, self._spec.part, self._family, self._device
        shared: dict[str, Any] = {"attend": attend} | ({} if micro else {"cache": self._cache})
        shared["lora_dropout"] = LoraDropout.of(self._spec, micro)

        def seed(place: str) -> None:
            if micro and self.training and model.dropout:
                device.seed(self._spec.seed, "dropout", micro.step, micro.rows.start, place)

        def run(path: str, x: Tensor, **arguments: Any) -> Tensor:
            seed(path)
            if self.training and self._spec.local.recompute:
                return checkpoint(self.get_submodule(path), x, use_reentrant=False, **shared, **arguments)
            return self.get_submodule(path)(x, **shared, **arguments)

        if part.embeds and family.position_table:
            seed("embedding")
            placed = F.embedding(attend.positions, self.get_parameter(family.position_table))
            x = F.dropout(x + placed, model.dropout, self.training)
        for index in part.blocks:
            x = run(f"{family.blocks}.{index}", x)
        if part.scores:
            x = self.get_submodule(family.final_norm)(x)
            if family.query_layer:
                asking = F.embedding(attend.positions, self.get_parameter(QUERY_TABLE))
                x = run(QUERY_LAYER, x, asking=asking)
        return x

"""A slice of a language model on PyTorch."""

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
from splitfl.engines.torch.device import Device, to_array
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

    def forward(self, micro: MicroBatch, inputs: Tensors) -> tuple[Tensors, Graph]:
        wanted = self._spec.input_gradients or micro.input_gradients
        x = self._device.tensor(inputs[HIDDEN]).requires_grad_(micro.training and wanted)
        with self._device.autocast():
            y = self.compute(x, sequence.positions(inputs[STARTS]), micro)
        if not self._spec.part.scores:
            return {HIDDEN: to_array(y)}, Graph({HIDDEN: x}, {HIDDEN: y}, {})
        table = self.get_parameter(output_table(self._spec.model))
        losses, seed = loss.head_loss(micro.loss, y, table, inputs, self._device, self._spec)
        return {LOSSES: to_array(losses)}, Graph({HIDDEN: x}, {HIDDEN: y}, {HIDDEN: seed})

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Tensors:
        if (stay := self._index.advance(runs, fresh)) is not None:
            kept = self._device.tensor(stay)
            self._cache = {n: (k[:, :, kept], v[:, :, kept]) for n, (k, v) in self._cache.items() if len(stay)}
        if not (hidden := inputs[HIDDEN]).size:
            return {HIDDEN: hidden[0]}
        with self._device.autocast():
            y = self.compute(self._device.tensor(hidden), self._index.positions, None)
        if self._spec.part.scores:
            table = self.get_parameter(output_table(self._spec.model))
            y = F.linear(y[0, self._index.ends].to(self._device.dtype), table.to(self._device.dtype))
        return {HIDDEN: to_array(y)}

    def logits(self, inputs: Tensors) -> Callable[[slice], Tensor]:
        x, positions = self._device.tensor(inputs[HIDDEN]), sequence.positions(inputs[STARTS])
        with self._device.autocast():
            y = self.compute(x, positions, MicroBatch(0, 0, range(0), False)).flatten(0, 1)
        table = self.get_parameter(output_table(self._spec.model))
        return lambda run: F.linear(y[run], table.to(y.dtype))

    def compute(self, x: Tensor, positions: np.ndarray, micro: MicroBatch | None) -> Tensor:
        """Without a micro-batch, the layers use their cache."""
        model, part, family, device = self._spec.model, self._spec.part, self._family, self._device
        attend = Attention(positions, model, device, None if micro else self._index.visible)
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
            placed = F.embedding(device.tensor(positions), self.get_parameter(family.position_table))
            x = F.dropout(x + placed, model.dropout, self.training)
        for index in part.blocks:
            x = run(f"{family.blocks}.{index}", x)
        if part.scores:
            x = self.get_submodule(family.final_norm)(x)
            if family.query_layer:
                asking = F.embedding(device.tensor(positions), self.get_parameter(QUERY_TABLE))
                x = run(QUERY_LAYER, x, asking=asking)
        return x

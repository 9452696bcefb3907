"""A slice of any model of transformers, as a stage's network."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from splitfl.core.errors import InputError, RunError
from splitfl.core.imports import import_bitsandbytes
from splitfl.core.tensors import (
    EXTENTS,
    HIDDEN,
    IDS,
    LOSSES,
    PIXELS,
    SCORES,
    STARTS,
    WEIGHTS,
    WRITTEN,
    Tensors,
)
from splitfl.engines.lora_dropout import LoraDropout
from splitfl.engines.sequence import Run
from splitfl.engines.stage import Graph, MicroBatch, TransformersStageSpec
from splitfl.engines.torch import loss, quantised
from splitfl.engines.torch.device import Device, host_tensor, to_array
from splitfl.engines.torch.names import plain_name
from splitfl.engines.torch.splitter import attention, fast_layers, frozen, lora_dropout, skeleton
from splitfl.engines.torch.splitter.decoding import DECODERS
from splitfl.engines.torch.splitter.documents import Unpacking
from splitfl.engines.torch.splitter.logits import OutputLayer
from splitfl.engines.torch.splitter.narrow import NarrowCut, damp
from splitfl.engines.torch.splitter.objectives import ON_HOST, Given, may_be_written, objective_of
from splitfl.engines.torch.splitter.slice import ROUTER_LOGITS, Slice
from splitfl.engines.torch.splitter.unknown import Unknown
from splitfl.job.schema import CAUSAL_LM
from splitfl.models.partition import LORA_A

# A peer's extents may stand for this many pixels or tokens for each number that it has really sent.
_MAX_REDUCTION = 1024


class TransformersNetwork(nn.Module):
    """Its parameters are this party's alone, under the whole model's names."""

    def __init__(self, spec: TransformersStageSpec, device: Device) -> None:
        super().__init__()
        analysis = spec.analysis
        self._spec, self._device, self._objective = spec, device, objective_of(analysis.recipe.auto_model)
        self.whole, self.table = skeleton.build(analysis.recipe), analysis.table
        self._slice = Slice(self.whole, analysis.cuts, spec.part, device.place, spec.local.recompute)
        self.blocks = [analysis.cuts.stack.blocks(self.whole)[index] for index in spec.part.blocks]
        _add_adapters(self.whole, spec)
        if spec.narrow:
            self.whole.narrow = NarrowCut(spec.narrow[0], analysis.narrowed(spec.narrow[1]), spec.part.embeds)
            for block in () if spec.part.embeds else self.blocks:
                block.register_forward_hook(damp, with_kwargs=True)
        self.quantised = quantised.take_over(self.whole, spec, device.place)
        has_fast_layers = analysis.recipe.task == CAUSAL_LM and not spec.group
        if has_fast_layers:
            fast_layers.install(self.whole, self.blocks, spec, device)
        attention.install(self.blocks, device, has_fast_layers)
        names = {name for name, _ in self.named_parameters() if spec.parameters[plain_name(name)].frozen}
        self._narrowed = frozen.narrow(self.whole, self.blocks, names, spec.local)
        for module in self.whole.modules():
            module._buffers.update({name: x.to(device.place) for name, x in module._buffers.items() if x is not None})
        self._allocate(blocks_too=not spec.group)
        self._decoder = DECODERS[spec.abilities.decoder](self._slice) if spec.abilities.decoder else None
        self._output_layer = OutputLayer(self.whole) if spec.part.scores and spec.abilities.chunks else None
        self.train()

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """FSDP2 asks without `recurse`, and would shard the blocks' a second time if it were given them."""
        named = self.whole.named_parameters(prefix, remove_duplicate=remove_duplicate) if recurse else ()
        return ((name, x) for name, x in named if not isinstance(x, Unknown))

    def get_buffer(self, target: str) -> Tensor:
        return self.whole.get_buffer(target)

    def to_empty(self, **_: Any) -> "TransformersNetwork":
        """Once the blocks are sharded. The stock method would lose the buffers' values."""
        for block in self.blocks:
            buffers = [(module, dict(module._buffers)) for module in block.modules()]
            block.to_empty(device=self._device.place)
            for module, values in buffers:
                module._buffers.update(values)
        return self

    def forward(self, micro: MicroBatch, inputs: Tensors) -> tuple[Given, Graph]:
        spec, device = self._spec, self._device
        _check_extents(inputs, spec, math.prod(self.whole.narrow.shape) if spec.narrow else 0)
        # A head that has had to read the images needs only their sizes.
        given = self._given({name: array for name, array in inputs.items() if name != PIXELS or spec.part.embeds})
        crossed = [*self._slice.inward, ROUTER_LOGITS]
        if spec.part.embeds:
            crossed = [] if spec.part.scores else [HIDDEN]
        leaves = {name: given[name] for name in crossed if name in given and given[name].is_floating_point()}
        for leaf in leaves.values():
            leaf.requires_grad_(micro.training and (spec.input_gradients or micro.input_gradients))
        with device.autocast():
            outputs = self.compute(given, micro)
        seeds = {LOSSES: given[WEIGHTS]} if spec.part.scores else {}
        results = outputs
        if self._output_layer:
            table, finish = self._output_layer.table, self._output_layer.finish
            losses, seeds[HIDDEN] = loss.head_loss(micro.loss, outputs[HIDDEN], table, inputs, device, spec, finish)
            if micro.loss:  # An objective is the whole loss, with no term that balances experts.
                del seeds[LOSSES]
            results = {LOSSES: losses if micro.loss else losses + outputs[LOSSES]}
        elif micro.loss:
            if micro.loss.takes_logits:
                raise InputError("this architecture cannot give your loss its logits; have it take logprobs")
            found, weights = micro.loss.weigh(to_array(outputs[LOSSES]), inputs[WEIGHTS])
            results, seeds = {LOSSES: device.tensor(found)}, {LOSSES: device.tensor(weights)}
        return results, Graph(leaves, outputs, seeds)

    def compute(self, given: Given, micro: MicroBatch) -> Given:
        with frozen.widened(self._narrowed):
            outputs = self._run_documents(given, micro)
        if self._spec.group:  # FSDP2 warns of an output that is a view.
            return {name: x.clone() for name, x in outputs.items()}
        return outputs

    def _run_documents(self, given: Given, micro: MicroBatch) -> Given:
        dropout = LoraDropout.of(self._spec, micro)
        if STARTS not in given or self._spec.abilities.packs or not given[STARTS][:, 1:].any():
            with lora_dropout.applied(dropout):
                return self._run(given, micro)
        unpacking = Unpacking(given[STARTS], self._device.place)
        if dropout:  # A row's first document draws as it does in a micro-batch that is not unpacked.
            places = [(dropout.rows[row], column) for row, column in unpacking.origins]
            dropout = dropout._replace(rows=[(row, column) if column else row for row, column in places])
        came, go = (
            {name for name, port in ports.items() if not port.axes}
            for ports in (self._slice.inward, self._slice.onward)
        )
        given = {name: x if name in came else unpacking.spread(x) for name, x in given.items() if name != STARTS}
        with lora_dropout.applied(dropout):
            outputs = self._run(given | {STARTS: unpacking.starts}, micro)
        return {name: x if name in go else unpacking.pack(x) for name, x in outputs.items()}

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Given:
        if self._decoder is None:
            raise InputError("this architecture cannot generate while it is split; export it first", public=True)
        given = self._given(inputs)
        with self._device.autocast(), frozen.widened(self._narrowed):
            outputs = self._decoder.extend(given, runs, fresh)
        return outputs or {HIDDEN: torch.empty(0, 0)}

    def logits(self, inputs: Tensors) -> Callable[[slice], Tensor]:
        given = self._given(inputs)

        def computed(name: str) -> Tensor:
            with self._device.autocast():
                return self.compute(given, MicroBatch(0, 0, range(0), False))[name].flatten(0, 1)

        if not self._output_layer:
            return lambda run: computed(SCORES)[run]
        hidden, table = computed(HIDDEN), self._output_layer.table
        finish = self._output_layer.finish or nn.Identity()
        return lambda run: finish(nn.functional.linear(hidden[run], table.to(hidden.dtype)).float())

    def _given(self, inputs: Tensors) -> Given:
        return {name: host_tensor(x) if name in ON_HOST else self._device.tensor(x) for name, x in inputs.items()}

    def _run(self, given: Given, micro: MicroBatch) -> Given:
        def seed(place: int) -> None:
            if micro.training:
                self._device.seed(self._spec.seed, "layers", micro.step, micro.rows.start, place)

        part, narrow = self._spec.part, self._spec.narrow
        if narrow and not part.embeds:
            given = self.whole.narrow.after(given, is_next=not part.scores and part.blocks.start == narrow[1])
        arguments = self._objective.arguments(self.whole, given, self._device.place)
        if self._output_layer:
            return self._output_layer.run_without(lambda: self._slice.run(self.whole, arguments, given, seed))
        result = self._slice.run(self.whole, arguments, given, seed)
        if narrow and part.embeds:
            return {HIDDEN: self.whole.narrow(result[HIDDEN], arguments.get("attention_mask"))}
        if not part.scores:
            return result
        scored = self._objective.score(result, given)
        if self._spec.generation is not None and not micro.training and may_be_written(result, given):
            arguments = {IDS: arguments[IDS], "attention_mask": arguments["attention_mask"]} | self._spec.generation
            scored[WRITTEN] = self._slice.run(self.whole.generate, arguments, given)
        return scored

    def _allocate(self, blocks_too: bool) -> None:
        later = set() if blocks_too else {module for block in self.blocks for module in block.modules()}
        made: dict[str, nn.Parameter] = {}
        for slot in skeleton.slots(self.whole).values():
            if slot.get().is_meta and slot.module not in later:
                if slot.name not in made:
                    made[slot.name] = nn.Parameter(torch.empty_like(slot.get(), device=self._device.place))
                slot.put(made[slot.name])


def _add_adapters(model: nn.Module, spec: TransformersStageSpec) -> None:
    ranks = {name.removesuffix(LORA_A): p.shape[0] for name, p in spec.parameters.items() if name.endswith(LORA_A)}
    if ranks:
        if importlib.util.find_spec("bitsandbytes"):  # Or peft would import it as it is.
            import_bitsandbytes("peft")
        from peft import LoraConfig, inject_adapter_in_model

        (rank,) = set(ranks.values())
        settings = LoraConfig(
            r=rank,
            lora_alpha=spec.lora_scale * rank,
            target_modules=list(ranks),
            fan_in_fan_out=any(matrix.is_transposed for matrix in spec.analysis.matrices.values()),
            init_lora_weights=False,
        )
        inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)
        for path in ranks if spec.lora_dropout else ():
            model.get_submodule(f"{path}.lora_dropout").add_module("default", lora_dropout.RowDropout(path))


def _check_extents(inputs: Tensors, spec: TransformersStageSpec, spread: int) -> None:
    """A backbone makes masks of the sizes that it is told. It makes `spread` numbers of each row itself."""
    if spec.party.reads or spec.part.embeds:
        return
    sent, extents = sum(math.prod(array.shape) for array in inputs.values()), inputs.get(EXTENTS, np.zeros((1, 2), int))
    sent += spread * len(extents)
    is_plain = extents.ndim == 2 and extents.shape[1] in (2, 4) and extents.size and extents.min() >= 0
    if not is_plain or np.prod(extents[:, extents.shape[1] // 2 :], 1, float).sum() > _MAX_REDUCTION * sent:
        raise RunError("the sizes that came over the cut do not fit its tensors", public=True)

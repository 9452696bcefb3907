"""A stage on PyTorch: its weights, its network, and the forwards in flight."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitfl.core.tensors import HIDDEN, ROWS, Lazy, Tensors
from splitfl.engines.sequence import Run, picks_of
from splitfl.engines.stage import CustomStageSpec, Graph, LanguageStageSpec, MicroBatch, StageSpec, Started, Update
from splitfl.engines.torch import LOCK, picking, row_gradients, streaming
from splitfl.engines.torch.arithmetic import TorchArithmetic
from splitfl.engines.torch.custom import CustomNetwork
from splitfl.engines.torch.device import Device, to_array
from splitfl.engines.torch.fused.language import LanguageModel
from splitfl.engines.torch.names import plain_name
from splitfl.engines.weights import Weights
from splitfl.transport.wire.chunks import Coding


def stage_of(spec: StageSpec) -> "TorchStage":
    if isinstance(spec, CustomStageSpec):
        return TorchStage(spec, CustomNetwork)
    if isinstance(spec, LanguageStageSpec):
        return LanguageStage(spec, LanguageModel)
    from splitfl.engines.torch.splitter.network import TransformersNetwork  # transformers takes seconds to import.

    return LanguageStage(spec, TransformersNetwork)


class TorchStage(Weights[Tensor]):
    """Also `Streaming`."""

    def __init__(self, spec: StageSpec, network_type: Any) -> None:
        self._device = device = Device(spec)
        self.streams = not device.is_cpu
        self.network = network = network_type(spec, device)
        for name, weight in network.named_parameters():
            weight.requires_grad_(spec.parameters[plain_name(name)].trained)
        self._shards = None
        if spec.group:
            from splitfl.engines.torch.sharding import Shards  # It takes a second to import.

            self._shards = Shards(spec, network, device)
        if any(weight.is_meta for weight in network.parameters()):
            network.to_empty(device=device.place)
        values = {plain_name(name): weight for name, weight in network.named_parameters()}
        values |= getattr(network, "quantised", {})
        super().__init__(spec, self._shards or TorchArithmetic(device), values)
        self._in_flight: dict[int, tuple[Graph, MicroBatch, Tensors]] = {}
        self._begun = False
        self._row_gradients: row_gradients.RowGradients | None = None
        # A micro-batch whose gradients have not been added up across the ranks, with all that it was given.
        self._unreduced: tuple[MicroBatch, Tensors, Tensors] | None = None

    @property
    def accumulated(self) -> dict[str, Tensor]:
        """Autograd keeps them on the weights."""
        return {name: weight.grad for name, weight in self.values.items() if weight.grad is not None}

    @accumulated.setter
    def accumulated(self, gradients: dict[str, Tensor]) -> None:
        for name, weight in self.values.items():
            weight.grad = gradients.get(name)

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        return self._device.arrays(self._forward(micro, inputs))

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        return self._device.arrays(self._backward(index, gradients))

    def start_forward(self, micro: MicroBatch, inputs: Tensors, coding: Coding) -> Started:
        return streaming.start(lambda: self._forward(micro, inputs), coding, self._device)

    def start_backward(self, index: int, gradients: Tensors, coding: Coding) -> Started:
        return streaming.start(lambda: self._backward(index, gradients), coding, self._device)

    def backward_weights(self) -> None:
        self._device.deferred.backward_weights()

    def separate_rows(self) -> row_gradients.RowGradients | None:
        self._row_gradients = self._row_gradients or row_gradients.of(
            self._spec, self.network, self.values, self._device
        )
        return self._row_gradients

    def apply(self, update: Update) -> None:
        self._end_step()
        super().apply(update)

    def discard(self) -> None:
        if self._unreduced:  # FSDP2 lets go of them only in a backward that reduces.
            micro, inputs, gradients = self._unreduced
            self.forward(replace(micro, last=True), inputs)
            self.backward(micro.index, gradients)
        self._end_step()
        self._device.deferred.clear()
        self._device.graphs.discard()
        self._in_flight.clear()
        super().discard()

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        with LOCK:  # CUDA frees no graph while another thread records one.
            self._device.graphs.clear()
        super().load(weights, optimizer)

    def _forward(self, micro: MicroBatch, inputs: Tensors) -> dict[str, Tensor]:
        if self._row_gradients:
            self._row_gradients.begin(len(micro.rows))
        with LOCK, torch.set_grad_enabled(micro.training):
            self._set_mode(micro.training)
            outputs, graph = self.network.forward(micro, inputs)
        if micro.training:
            self._in_flight[micro.index], self._begun = (graph, micro, inputs), True
        return outputs

    def _backward(self, index: int, gradients: Tensors) -> dict[str, Tensor]:
        (inputs, outputs, seeds), micro, given = self._in_flight.pop(index)
        if self._shards:
            self._unreduced = (micro, given, gradients) if self._shards.prepare_backward(micro.last) else None
        seeds = seeds | {name: self._device.tensor(array) for name, array in gradients.items()}
        names = [name for name in seeds if outputs[name].requires_grad]
        with LOCK:
            torch.autograd.backward(
                [outputs[name] for name in names], [seeds[name].to(outputs[name].dtype) for name in names]
            )
        wanted = {name: x for name, x in inputs.items() if x.requires_grad}
        return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in wanted.items()}

    def _load_weight(self, name: str, target: Tensor, array: np.ndarray) -> None:
        if isinstance(array, np.memmap) and target.is_cpu and not self._shards:
            mapped = self._device.tensor(array)
            if mapped.dtype == target.dtype:
                target.data = mapped
                return
        super()._load_weight(name, target, array)

    def _buffers(self) -> dict[str, Tensor]:
        """Looked up anew, because a module may replace one."""
        return {name: self.network.get_buffer(name) for name, one in self._spec.parameters.items() if one.buffer}

    def _keep_buffers(self) -> None:
        if self._shards:
            self._shards.agree(self._buffers().values())
        super()._keep_buffers()

    def _end_step(self) -> None:
        if self._shards and self._begun:
            self._shards.end_step()
        self._begun = False

    def _set_mode(self, training: bool) -> None:
        if self.network.training != training:
            self.network.train(training)


class LanguageStage(TorchStage):
    """Also `Decoding`, `Predicting` and `TiedRows`."""

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Tensors:
        outputs, picks = self._evaluated(self.network.extend, inputs, runs, fresh), picks_of(runs)
        if any(picks) and not self._device.is_cpu:
            outputs = picking.picked(outputs[HIDDEN], picks, self._device)
        return self._device.arrays(outputs)

    def logits(self, inputs: Tensors) -> Callable[[slice], np.ndarray]:
        logits = self._evaluated(self.network.logits, inputs)
        return lambda run: to_array(self._evaluated(logits, run))

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        rows = self.values[self.network.table].detach().index_select(0, self._device.tensor(ids))
        return self._device.arrays({ROWS: rows})[ROWS]

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        table = self.values[self.network.table]
        if table.grad is None:
            table.grad = torch.zeros_like(table)
        table.grad.index_add_(0, self._device.tensor(ids), self._device.tensor(gradients))

    def squared_norms(self, scale: float) -> dict[str, float]:
        for name, gradient in self.accumulated.items():
            if rows := self._spec.parameters[name].rows:
                trained = self._device.tensor(np.array(rows))
                kept = gradient[trained]
                gradient.zero_()[trained] = kept
        return super().squared_norms(scale)

    def _evaluated(self, method: Callable[..., Any], *arguments: object) -> Any:
        with LOCK, torch.no_grad():
            self._set_mode(False)
            return method(*arguments)

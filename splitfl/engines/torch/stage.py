"""A stage on PyTorch: its weights, its network, and the forwards in flight."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from splitfl.core.tensors import Lazy, Tensors
from splitfl.engines.sequence import Run
from splitfl.engines.stage import Graph, HubPlan, LanguagePlan, MicroBatch, OwnPlan, Plan, Update
from splitfl.engines.torch import LOCK
from splitfl.engines.torch.custom import OwnModel
from splitfl.engines.torch.device import Device, to_array
from splitfl.engines.torch.fused.language import LanguageModel
from splitfl.engines.torch.weights import Weights


def _hub_network(plan: HubPlan, device: Device) -> Any:
    from splitfl.engines.torch.splitter.network import HubNetwork  # transformers takes seconds to import.

    return HubNetwork(plan, device)


_NETWORKS: dict[type[Plan], Any] = {LanguagePlan: LanguageModel, OwnPlan: OwnModel, HubPlan: _hub_network}


class TorchStage:
    def __init__(self, plan: Plan) -> None:
        self._device = Device(plan)
        self.network: Any = _NETWORKS[type(plan)](plan, self._device)
        self._weights = Weights(plan, self.network, self._device)
        self._in_flight: dict[int, tuple[Graph, MicroBatch, Tensors]] = {}
        self._placement, self._begun = self._weights.placement, False
        # A micro-batch whose gradients have not been added up across the ranks, with all that it was given.
        self._unreduced: tuple[MicroBatch, Tensors, Tensors] | None = None

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        with LOCK, torch.set_grad_enabled(micro.training):
            self._set_mode(micro.training)
            outputs, kept = self.network.forward(micro, inputs)
        if micro.training:
            self._in_flight[micro.index], self._begun = (kept, micro, inputs), True
        return outputs

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        (inputs, outputs, seeds), micro, given = self._in_flight.pop(index)
        self._unreduced = (micro, given, gradients) if self._placement.prepare_backward(micro.last) else None
        seeds = seeds | {name: self._device.tensor(array) for name, array in gradients.items()}
        names = [name for name in seeds if outputs[name].requires_grad]
        with LOCK:
            torch.autograd.backward(
                [outputs[name] for name in names], [seeds[name].to(outputs[name].dtype) for name in names]
            )
        wanted = {name: x for name, x in inputs.items() if x.requires_grad}
        return {name: to_array(torch.zeros_like(x) if x.grad is None else x.grad) for name, x in wanted.items()}

    def backward_weights(self) -> None:
        self._device.deferred.backward_weights()

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Tensors:
        with LOCK, torch.no_grad():
            self._set_mode(False)
            return self.network.extend(inputs, runs, fresh)

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        return self._weights.read_rows(self.network.table, ids)

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        self._weights.add_row_gradients(self.network.table, ids, gradients)

    def gradients(self) -> Tensors:
        return {name: to_array(weight.grad) for name, weight in self._weights.values.items() if weight.grad is not None}

    def replace_gradients(self, gradients: Tensors) -> None:
        for name, weight in self._weights.values.items():
            weight.grad = (
                torch.empty_like(weight).copy_(self._device.tensor(gradients[name])) if name in gradients else None
            )

    def assign(self, values: Tensors) -> None:
        self._weights.assign(values)

    def squared_norms(self, scale: float) -> dict[str, float]:
        return self._weights.squared_norms(scale)

    def apply(self, update: Update) -> None:
        self._end_step()
        self._weights.apply(update)

    def swap_averages(self) -> None:
        self._weights.swap_averages()

    def discard(self) -> None:
        if self._unreduced:  # FSDP2 lets go of them only in a backward that reduces.
            micro, inputs, gradients = self._unreduced
            self.forward(replace(micro, last=True), inputs)
            self.backward(micro.index, gradients)
        self._end_step()
        self._device.deferred.clear()
        self._weights.clear()
        self._in_flight.clear()

    def state(self) -> tuple[Lazy, Lazy]:
        return self._weights.state()

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        self.discard()
        self._weights.load(weights, optimizer)

    def _end_step(self) -> None:
        if self._begun:
            self._placement.end_step()
        self._begun = False

    def _set_mode(self, training: bool) -> None:
        if self.network.training != training:
            self.network.train(training)

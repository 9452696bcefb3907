"""Records a micro-batch's forward and backward as CUDA graphs, and replays them.

A layer is some 150 kernels. On a micro-batch of a few thousand tokens, Python takes longer to start them than a GPU
takes to run them.
"""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from splitfl.engines.torch.matmul import WeightGradients


class _Recording:
    """Its graphs read and write the very tensors that they were recorded with."""

    def __init__(self, x: Tensor, constants: Sequence[Tensor]) -> None:
        self.x, self.constants = x.detach().clone().requires_grad_(x.requires_grad), constants
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.y: Tensor
        self.y_gradient: Tensor


class _Slot:
    """The memory in which one micro-batch in flight keeps its activations, whichever recording it uses."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.recordings: dict[tuple[object, ...], _Recording] = {}


class CudaGraphs:
    def __init__(self, deferred: WeightGradients) -> None:
        self._deferred = deferred
        self._slots: list[_Slot] = []
        # By the micro-batch's index.
        self._in_flight: dict[int, _Slot] = {}
        # By weight: the tensor to which every graph adds its gradient.
        self._sums: dict[Tensor, Tensor] = {}

    def run(
        self,
        index: int,
        function: Callable[[Tensor], Tensor],
        x: Tensor,
        constants: Sequence[Tensor],
        weights: Sequence[Tensor],
    ) -> Tensor:
        """As `function(x)`, which reads the `constants` and the trained `weights`, and draws no random numbers."""
        self._in_flight.pop(index, None)
        free = [slot for slot in self._slots if slot not in self._in_flight.values()]
        slot = free[0] if free else _Slot()
        key = x.shape, x.requires_grad, *(constant.shape for constant in constants)
        if key not in slot.recordings:
            slot.recordings[key] = self._record(function, _Recording(x, constants), slot, weights)
        if not free:
            self._slots.append(slot)
        recording, self._in_flight[index] = slot.recordings[key], slot
        for target, source in zip((recording.x, *recording.constants), (x, *constants), strict=True):
            target.detach().copy_(source.detach())
        # Autograd calls a backward only if some input wants a gradient.
        anchor = torch.empty(0, requires_grad=True)
        return _Replay.apply(x, anchor, recording, functools.partial(self._begin_backward, index))

    def discard(self) -> None:
        """Forgets the forwards that wait for their backwards."""
        self._in_flight.clear()

    def clear(self) -> None:
        """For when a weight has moved to other memory."""
        self._slots, self._in_flight, self._sums = [], {}, {}

    def _record(
        self, function: Callable[[Tensor], Tensor], recording: _Recording, slot: _Slot, weights: Sequence[Tensor]
    ) -> _Recording:
        self._deferred.backward_weights()  # What is left of other work must not be recorded.
        accumulated = [weight.grad for weight in weights]
        if not self._slots:
            self._rehearse(function, recording.x, weights)
        for weight in weights:
            weight.grad = self._sums.get(weight)
        with self._capturing(recording.forward, slot):
            y = function(recording.x)
        recording.y, recording.y_gradient = y.detach(), torch.empty_like(y)
        with self._capturing(recording.backward, slot):
            y.backward(recording.y_gradient)
            self._deferred.backward_weights()
        for weight, gradient in zip(weights, accumulated, strict=True):
            weight.grad = gradient
        return recording

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, slot: _Slot) -> Iterator[None]:
        """Other threads go on copying tensors. This one must not collect garbage, which may hold an old graph."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.graph(graph, slot.pool, self._stream, capture_error_mode="thread_local"):
                yield
        finally:
            if was_collecting:
                gc.enable()

    def _rehearse(self, function: Callable[[Tensor], Tensor], x: Tensor, weights: Sequence[Tensor]) -> None:
        """Libraries set themselves up at their first call, which cannot be recorded."""
        for weight in weights:
            weight.grad = None
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            function(x.detach().requires_grad_(x.requires_grad)).sum().backward()
            self._deferred.backward_weights()
        torch.cuda.synchronize()
        self._sums = {weight: weight.grad for weight in weights if weight.grad is not None}

    def _begin_backward(self, index: int) -> None:
        del self._in_flight[index]
        unused = [total for weight, total in self._sums.items() if weight.grad is None]
        if unused:
            torch._foreach_zero_(unused)
        for weight, total in self._sums.items():
            if weight.grad is not total:
                weight.grad = total if weight.grad is None else total.copy_(weight.grad)

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, anchor: Tensor, recording: _Recording, begin: Callable[[], None]) -> Tensor:
        context.recording, context.begin = recording, begin
        recording.forward.replay()
        return recording.y.detach()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, None, None, None]:
        recording = context.recording
        context.begin()
        recording.y_gradient.copy_(outer[0])
        recording.backward.replay()
        return recording.x.grad, None, None, None

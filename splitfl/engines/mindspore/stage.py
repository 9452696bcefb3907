"""What every stage on MindSpore has: its weights, and the forwards in flight."""

from abc import ABC, abstractmethod
from typing import Any

from mindspore import Tensor

from splitfl.core.tensors import Tensors
from splitfl.engines.messages import Message, tell
from splitfl.engines.mindspore import LOCK
from splitfl.engines.mindspore.arithmetic import OnDevice, OnHost
from splitfl.engines.mindspore.group import add_up
from splitfl.engines.stage import MicroBatch, StageSpec
from splitfl.engines.weights import Weights


class MindSporeStage(Weights[Tensor], ABC):
    _arithmetic: OnDevice

    def __init__(self, spec: StageSpec, values: dict[str, Tensor]) -> None:
        super().__init__(spec, OnHost() if spec.local.device == "cpu" else OnDevice(), values)
        self._in_flight: dict[int, Any] = {}

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        with LOCK:
            outputs, kept = self._forward(micro, inputs)
            if micro.training:
                self._in_flight[micro.index] = kept
            return outputs

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        with LOCK:
            return self._backward(self._in_flight.pop(index), gradients)

    def backward_weights(self) -> None:
        """A compiled backward leaves nothing for later."""

    def squared_norms(self, scale: float) -> dict[str, float]:
        if group := self._spec.group:
            with LOCK:
                add_up(self.accumulated, self.values, group)
            if group.rank:  # All now have the same gradients, which must count once.
                return {}
        return super().squared_norms(scale)

    def discard(self) -> None:
        with LOCK:
            self._in_flight.clear()
            super().discard()

    @abstractmethod
    def _forward(self, micro: MicroBatch, inputs: Tensors) -> tuple[Tensors, Any]:
        """The outputs, and what `_backward` needs."""

    @abstractmethod
    def _backward(self, kept: Any, gradients: Tensors) -> Tensors: ...

    def _accumulate(self, name: str, gradient: Tensor, is_shared: bool = False) -> None:
        """A gradient that `is_shared` may have its memory in common with another weight's."""
        if name in self.accumulated:
            self.accumulated[name] = self._arithmetic.add(self.accumulated[name], gradient)
        else:
            self.accumulated[name] = self._arithmetic.unshared(gradient) if is_shared else gradient

    def _keep_buffers(self) -> None:
        if group := self._spec.group:  # Each rank has seen other rows, and rank 0's statistics are kept.
            ours = {name: buffer.asnumpy() for name, buffer in self._buffers().items()}
            for name, array in tell(group, Message({}, ours)).tensors.items():
                self._arithmetic.fill(self.values[name], array)
        super()._keep_buffers()

"""A stage's FP32 master weights on any engine, with their accumulated gradients and the optimizer's state."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from splitfl.core.tensors import AVERAGE, BEST, REFERENCE, Lazy, Tensors, TensorType
from splitfl.engines.stage import StageSpec, Update
from splitfl.engines.updates import AdamStep, SgdStep, average_decay, step_of

# A framework's tensor.
T = TypeVar("T")


class Slot(NamedTuple, Generic[T]):
    """All that the update of one weight reads and writes."""

    weight: T
    gradient: T
    # "m", and under Adam "v". An engine may change them in place, or replace them.
    moments: dict[str, T]


class Arithmetic(ABC, Generic[T]):
    """What an engine supplies to `Weights`."""

    @abstractmethod
    def scope(self) -> AbstractContextManager[object]:
        """What must be entered for work on weights."""

    @abstractmethod
    def array(self, tensor: T) -> np.ndarray:
        """The whole of it, perhaps in the same memory."""

    @abstractmethod
    def type_of(self, tensor: T) -> TensorType:
        """That of its `array`."""

    @abstractmethod
    def like(self, weight: T, array: np.ndarray) -> T:
        """A copy of `array`, of the weight's type and in its place."""

    @abstractmethod
    def zeros_like(self, weight: T) -> T: ...

    @abstractmethod
    def copy(self, tensor: T) -> T: ...

    @abstractmethod
    def assign(self, target: T, value: T) -> None: ...

    def fill(self, target: T, array: np.ndarray) -> None:
        self.assign(target, self.like(target, array))

    @abstractmethod
    def squared_norm(self, gradients: list[T], scale: float) -> float: ...

    @abstractmethod
    def update(self, step: AdamStep | SgdStep, slots: Iterable[Slot[T]]) -> None:
        """Where it takes one slot at a time, each gradient is freed before the next weight's moments are made."""

    @abstractmethod
    def moved_average(self, average: T, weight: T, decay: float) -> T:
        """In place, if the framework can."""


class Weights(Generic[T]):
    """The half of a `Stage` that is the same on every engine. An engine's stage adds the forward and the backward."""

    def __init__(self, spec: StageSpec, arithmetic: Arithmetic[T], values: dict[str, T]) -> None:
        self._spec, self._arithmetic, self.values = spec, arithmetic, values
        self.accumulated: dict[str, T] = {}
        # By weight, and then by kind. The moving average, the best value and the reference are among them.
        self._moments: dict[str, dict[str, T]] = defaultdict(dict)
        # The buffers as they were after the last update.
        self._kept: dict[str, T] = {}

    def gradients(self) -> Tensors:
        with self._arithmetic.scope():
            return {name: self._arithmetic.array(gradient) for name, gradient in self.accumulated.items()}

    def replace_gradients(self, gradients: Tensors) -> None:
        with self._arithmetic.scope():
            self.accumulated = {}  # So that the device never holds both.
            self.accumulated = {name: self._arithmetic.like(self.values[name], a) for name, a in gradients.items()}

    def assign(self, values: Tensors) -> None:
        with self._arithmetic.scope():
            targets = self.values | self._buffers()
            for name, array in values.items():
                self._arithmetic.fill(targets[name], array)
            self._keep_buffers()

    def squared_norms(self, scale: float) -> dict[str, float]:
        groups: dict[str, list[T]] = defaultdict(list)
        for name, gradient in self.accumulated.items():
            groups[self._spec.parameters[name].group].append(gradient)
        with self._arithmetic.scope():
            return {group: self._arithmetic.squared_norm(gradients, scale) for group, gradients in groups.items()}

    def apply(self, update: Update) -> None:
        settings, gradients = self._spec.optimizer, self.accumulated
        self.accumulated = {}
        batches: dict[AdamStep | SgdStep, list[str]] = defaultdict(list)
        for name in gradients:
            batches[step_of(settings, update, self._spec.parameters[name])].append(name)
        with self._arithmetic.scope():
            for step, names in batches.items():
                self._arithmetic.update(step, (self._slot(name, gradients.pop(name), step) for name in names))
            decay = average_decay(settings, update)
            for weight, moments in self._averaged():
                moments[AVERAGE] = self._arithmetic.moved_average(moments[AVERAGE], weight, decay)
            self._keep_buffers()

    def swap_averages(self, latest: bool = False) -> None:
        with self._arithmetic.scope():
            for name, moments in self._moments.items():
                self._swap(name, BEST if BEST in moments and not latest else AVERAGE)

    def swap_reference(self) -> None:
        with self._arithmetic.scope():
            for name in self._moments:
                self._swap(name, REFERENCE)

    def keep_best(self) -> None:
        with self._arithmetic.scope():
            for name, moments in self._moments.items():
                moments[BEST] = self._arithmetic.copy(moments.get(AVERAGE, self.values[name]))

    def discard(self) -> None:
        with self._arithmetic.scope():
            self.accumulated, buffers = {}, self._buffers()
            for name, kept in self._kept.items():
                self._arithmetic.assign(buffers[name], kept)

    def state(self) -> tuple[Lazy, Lazy]:
        tensors = self.values | self._buffers()
        changing = {name: tensor for name, tensor in tensors.items() if not self._spec.parameters[name].frozen}
        moments = {f"{kind}.{name}": one for name, kinds in self._moments.items() for kind, one in kinds.items()}
        return self._lazy(changing), self._lazy(moments)

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        self.discard()
        self._moments.clear()
        with self._arithmetic.scope():
            for name, target in (self.values | self._buffers()).items():
                self._load_weight(name, target, weights[name])
            for key in optimizer:
                kind, name = key.split(".", 1)
                self._moments[name][kind] = self._arithmetic.like(self.values[name], optimizer[key])
            self._keep_buffers()

    def _swap(self, name: str, kind: str) -> None:
        if kind in (moments := self._moments[name]):
            other, moments[kind] = moments[kind], self._arithmetic.copy(self.values[name])
            self._arithmetic.assign(self.values[name], other)

    def _load_weight(self, name: str, target: T, array: np.ndarray) -> None:
        self._arithmetic.fill(target, array)

    def _buffers(self) -> dict[str, T]:
        return {name: self.values[name] for name, parameter in self._spec.parameters.items() if parameter.buffer}

    def _keep_buffers(self) -> None:
        self._kept = {name: self._arithmetic.copy(buffer) for name, buffer in self._buffers().items()}

    def _slot(self, name: str, gradient: T, step: AdamStep | SgdStep) -> Slot[T]:
        weight, moments = self.values[name], self._moments[name]
        if self._spec.optimizer.ema_decay and AVERAGE not in moments:
            moments[AVERAGE] = self._arithmetic.copy(weight)
        for kind in ("m", "v") if isinstance(step, AdamStep) else ("m",):
            if kind not in moments:
                moments[kind] = self._arithmetic.zeros_like(weight)
        return Slot(weight, gradient, moments)

    def _averaged(self) -> list[tuple[T, dict[str, T]]]:
        return [(self.values[name], moments) for name, moments in self._moments.items() if AVERAGE in moments]

    def _lazy(self, tensors: dict[str, T]) -> Lazy:
        layout = {name: self._arithmetic.type_of(tensor) for name, tensor in tensors.items()}
        return Lazy(layout, lambda name: self._arithmetic.array(tensors[name]))

"""One step's work on a stage: converts between loss scales, and tells an overflow that arose here from one that came.

A non-finite tensor that arrives is replaced by zeros, and NaN is passed on in place of the result. So whatever is
non-finite in this stage arose in this stage, and nobody downstream waits for ever.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.stopwatch import Stopwatch
from splitfl.core.tensors import Tensors, all_finite, floating
from splitfl.engines.stage import MicroBatch, Stage, Started, Streaming, tied_rows
from splitfl.transport.wire.chunks import Coded, Coding

# Waits until the party may have the cores that it shares with others.
Turn = Callable[[], AbstractContextManager[object]]


class _Unsettled(NamedTuple):
    name: str
    began: float
    outcome: Callable[[], tuple[bool, float]]


class ScaledStage:
    """Given a coding that is `on_device`, a forward or a backward only starts, and its results are `Pending`."""

    def __init__(self, stage: Stage, scale: float, stopwatch: Stopwatch, turn: Turn = nullcontext) -> None:
        self._stopwatch, self._turn = stopwatch, turn
        self.stage = stage
        self.scale = scale
        self.streams = isinstance(stage, Streaming) and stage.streams
        self._overflowed = False
        self._received_overflow = False
        self._unsettled: list[_Unsettled] = []

    @property
    def overflowed(self) -> bool:
        """It waits for all that has been started."""
        self._settle()
        return self._overflowed

    def forward(self, micro: MicroBatch, inputs: Tensors, coding: Coding | None = None) -> Tensors:
        name, stage = f"forward {micro.index}", self.stage
        sound = _arrived_finite(inputs)
        if sound and coding and coding.on_device and isinstance(stage, Streaming):
            return self._start(name, lambda: stage.start_forward(micro, inputs, coding))
        with self._turn(), self._stopwatch.span("compute", name):
            return self._pass_on(stage.forward(micro, inputs if sound else _filled(inputs, 0)), sound)

    def backward(self, index: int, gradients: Tensors, scale: float, coding: Coding | None = None) -> Tensors:
        """Takes gradients that carry `scale`, and returns gradients that carry this party's."""
        name, stage = f"backward {index}", self.stage
        sound = _arrived_finite(gradients)
        own = {key: self._convert(array, scale) for key, array in gradients.items()} if sound else _filled(gradients, 0)
        if sound and coding and coding.on_device and isinstance(stage, Streaming):
            return self._start(name, lambda: stage.start_backward(index, own, coding))
        with self._turn(), self._stopwatch.span("compute", name):
            return self._pass_on(stage.backward(index, own), sound)

    def backward_weights(self, index: int) -> None:
        with self._turn(), self._stopwatch.span("compute", f"weight gradients {index}"):
            self.stage.backward_weights()

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray, scale: float) -> None:
        if np.isfinite(gradients).all():
            tied_rows(self.stage).add_row_gradients(ids, self._convert(gradients, scale))
        else:
            self._received_overflow = True

    def check_sums(self, totals: Tensors) -> None:
        """Finite gradients can still overflow in a sum that the party makes of them."""
        self._overflowed |= not self._received_overflow and not all_finite(totals)

    @property
    def is_sound(self) -> bool:
        return not (self.overflowed or self._received_overflow)

    def spoil(self) -> None:
        """What is not finite has come here by another way, so the step is to be skipped."""
        self._received_overflow = True

    def squared_norms(self, group: str) -> dict[str, float]:
        """Ends the step. Not finite if anything overflowed here, or before it came here."""
        self._settle()
        with self._stopwatch.span("compute", "norm"):
            squares = self.stage.squared_norms(self.scale)
        self._overflowed |= not math.isfinite(sum(squares.values()))
        return squares if self.is_sound else {group: math.inf}

    def _start(self, name: str, start: Callable[[], Started]) -> dict[str, Any]:
        began = time.time()
        tensors, outcome = start()
        self._unsettled.append(_Unsettled(name, began, outcome))
        return tensors

    def _settle(self) -> None:
        ended = 0.0
        for name, began, outcome in self._unsettled:
            is_finite, seconds = outcome()
            self._overflowed |= not is_finite
            began = max(began, ended)
            ended = began + seconds
            self._stopwatch.add("compute", name, "device", began, ended)
        self._unsettled.clear()

    def _pass_on(self, result: Tensors, from_sound: bool) -> Tensors:
        if not from_sound:
            self._received_overflow = True
            return _filled(result, np.nan)
        self._overflowed |= not all_finite(result)
        return result

    def _convert(self, array: np.ndarray, scale: float) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return array if scale == self.scale else array * np.float32(self.scale / scale)


class UnscaledStage(ScaledStage):
    """For DP-SGD. What is not finite is passed on as it is, so that it stays within its own record's row."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage, 1.0, Stopwatch())
        self.streams = False

    def forward(self, micro: MicroBatch, inputs: Tensors, coding: Coding | None = None) -> Tensors:
        return self.stage.forward(micro, inputs)

    def backward(self, index: int, gradients: Tensors, scale: float, coding: Coding | None = None) -> Tensors:
        return self.stage.backward(index, gradients)


def _arrived_finite(tensors: Tensors) -> bool:
    return all_finite({name: array for name, array in tensors.items() if not isinstance(array, Coded)})


def _filled(tensors: Tensors, value: float) -> Tensors:
    return tensors | {name: np.full(array.shape, value, array.dtype) for name, array in floating(tensors).items()}

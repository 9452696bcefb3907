"""One step's work on a stage: converts between loss scales, and tells an overflow that arose here from one that came.

A non-finite tensor that arrives is replaced by zeros, and NaN is passed on in place of the result. So whatever is
non-finite in this stage arose in this stage, and nobody downstream waits for ever.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from splitfl.core.stopwatch import Stopwatch
from splitfl.core.tensors import Tensors, all_finite, floating
from splitfl.engines.stage import MicroBatch, Stage, tied_rows

# Waits until the party may have the cores that it shares with others.
Turn = Callable[[], AbstractContextManager[object]]


class ScaledStage:
    def __init__(self, stage: Stage, scale: float, stopwatch: Stopwatch, turn: Turn = nullcontext) -> None:
        self._stopwatch, self._turn = stopwatch, turn
        self.stage = stage
        self.scale = scale
        self.overflowed = False
        self._received_overflow = False

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        with self._turn(), self._stopwatch.span("compute", f"forward {micro.index}"):
            sound = all_finite(inputs)
            return self._pass_on(self.stage.forward(micro, inputs if sound else _filled(inputs, 0)), sound)

    def backward(self, index: int, gradients: Tensors, scale: float) -> Tensors:
        """Takes gradients that carry `scale`, and returns gradients that carry this party's."""
        with self._turn(), self._stopwatch.span("compute", f"backward {index}"):
            sound = all_finite(gradients)
            own = {name: self._convert(array, scale) for name, array in gradients.items()} if sound else None
            return self._pass_on(self.stage.backward(index, own or _filled(gradients, 0)), sound)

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
        self.overflowed |= not self._received_overflow and not all_finite(totals)

    @property
    def is_sound(self) -> bool:
        return not (self.overflowed or self._received_overflow)

    def spoil(self) -> None:
        """What is not finite has come here by another way, so the step is to be skipped."""
        self._received_overflow = True

    def squared_norms(self, group: str) -> dict[str, float]:
        """Ends the step. Not finite if anything overflowed here, or before it came here."""
        with self._stopwatch.span("compute", "norm"):
            squares = self.stage.squared_norms(self.scale)
        self.overflowed |= not math.isfinite(sum(squares.values()))
        return squares if self.is_sound else {group: math.inf}

    def _pass_on(self, result: Tensors, from_sound: bool) -> Tensors:
        if not from_sound:
            self._received_overflow = True
            return _filled(result, np.nan)
        self.overflowed |= not all_finite(result)
        return result

    def _convert(self, array: np.ndarray, scale: float) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return array if scale == self.scale else array * np.float32(self.scale / scale)


class UnscaledStage(ScaledStage):
    """For DP-SGD. What is not finite is passed on as it is, so that it stays within its own record's row."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage, 1.0, Stopwatch())

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        return self.stage.forward(micro, inputs)

    def backward(self, index: int, gradients: Tensors, scale: float) -> Tensors:
        return self.stage.backward(index, gradients)


def _filled(tensors: Tensors, value: float) -> Tensors:
    return tensors | {name: np.full_like(array, value) for name, array in floating(tensors).items()}

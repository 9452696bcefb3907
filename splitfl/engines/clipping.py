"""Each record's own gradient, for DP-SGD: its squared norm, and then its scaled part in a sum."""

from typing import Protocol, runtime_checkable

import numpy as np

from splitfl.core.tensors import Tensors
from splitfl.engines.stage import Replicable


class RecordGradients(Protocol):
    """After each micro-batch's backward come `squared_norms` and then `add`."""

    # Whether a micro-batch may hold several records, one to a row.
    takes_many_rows: bool

    def squared_norms(self, rows: int) -> np.ndarray:
        """For each row, over all that the stage trains."""

    def add(self, factors: np.ndarray) -> None:
        """Adds each row's gradient times its factor to the sum. With a factor of 0, it need not be finite."""

    def take_sum(self) -> Tensors:
        """Begins a new sum, and drops any micro-batch that has not been added."""


@runtime_checkable
class SeparatesRows(Protocol):
    """A stage that may be able to tell the gradients of a micro-batch's rows apart."""

    def separate_rows(self) -> RecordGradients | None: ...


class OneRecordAtATime:
    """On any engine and for any model: with one row in a micro-batch, the stage's gradient is that record's."""

    takes_many_rows = False

    def __init__(self, stage: Replicable) -> None:
        self._stage = stage
        self._sum: Tensors = {}

    def squared_norms(self, rows: int) -> np.ndarray:
        assert rows == 1
        return np.array([sum(self._stage.squared_norms(1.0).values())], np.float64)

    def add(self, factors: np.ndarray) -> None:
        factor = np.float32(factors[0])
        for name, gradient in self._stage.gradients().items() if factor else ():
            if name in self._sum:
                self._sum[name] += factor * gradient
            else:
                self._sum[name] = factor * gradient
        self._stage.replace_gradients({})

    def take_sum(self) -> Tensors:
        found, self._sum = self._sum, {}
        return found


def record_gradients(stage: Replicable) -> RecordGradients:
    separate = stage.separate_rows() if isinstance(stage, SeparatesRows) else None
    return separate or OneRecordAtATime(stage)

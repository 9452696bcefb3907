"""Finds out whether the scores of a custom head depend on the labels, by giving it other labels for the same rows."""

import logging
from collections.abc import Callable

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import LABEL_PREFIX, SCORES, Tensors
from splitfl.tasks.metrics import Metrics

_CAUSE = f'the head\'s "{SCORES}" depend on the labels, which new data does not have'
_REMEDY = (
    f'use the labels, as for a margin, only in the "loss", and return "{SCORES}" that are computed without them.'
    " The trained weights stay valid"
)

log = logging.getLogger(__name__)


class LabelProbe:
    def __init__(self, predicts: bool) -> None:
        self._predicts, self._has_found = predicts, False
        # The last row's labels, of the micro-batch before.
        self._last: Tensors = {}

    def observe(
        self, metrics: Metrics, outputs: Tensors, targets: Tensors, forward: Callable[[Tensors], Tensors]
    ) -> None:
        """Passes sound scores on to `metrics`. `forward` gave the `outputs` for the `targets`."""
        if self._has_found:
            return
        if SCORES not in outputs or not self._depend(outputs[SCORES].copy(), targets, forward):
            metrics.observe(outputs, targets)
            return
        if self._predicts:
            raise InputError(f"this model cannot predict, because {_CAUSE}; {_REMEDY}")
        log.warning("No metric but the loss is reported, and predict will refuse, because %s; %s.", _CAUSE, _REMEDY)
        self._has_found = True
        metrics.clear()

    def _depend(self, scores: np.ndarray, targets: Tensors, forward: Callable[[Tensors], Tensors]) -> bool:
        """A head that draws random numbers differs even from itself, and then nothing can be told."""

        def are_repeated(given: Tensors) -> bool:
            return np.allclose(forward(given)[SCORES], scores, rtol=1e-4, atol=1e-5, equal_nan=True)

        labels = {name: array for name, array in targets.items() if name.startswith(LABEL_PREFIX)}
        return not are_repeated(targets | self._others(labels)) and are_repeated(targets)

    def _others(self, labels: Tensors) -> Tensors:
        """In an evaluation each row gets those of the row before it, so that all are labels which the head knows."""
        if self._predicts:
            return {name: _with_a_one(zeros) for name, zeros in labels.items()}
        before = {name: self._last.get(name, array[-1:]) for name, array in labels.items()}
        self._last = {name: array[-1:] for name, array in labels.items()}
        return {name: np.concatenate([before[name], array[:-1]]) for name, array in labels.items()}


def _with_a_one(zeros: np.ndarray) -> np.ndarray:
    """Class 1 in place of class 0. Of one-hot labels, the last class."""
    others = zeros.reshape(len(zeros), -1).copy()
    others[:, -1:] = 1
    return others.reshape(zeros.shape)

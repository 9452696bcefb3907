"""A party's slice on the torch engine, run by hand."""

import numpy as np
import torch

from splitfl.core.tensors import HIDDEN, LABELS, STARTS, WEIGHTS, Lazy
from splitfl.engines import sequence
from splitfl.engines.stage import LanguagePlan, MicroBatch, build_stage
from splitfl.engines.torch.stage import TorchStage

_TOKENS_AT_ONCE = 1024


class Slice:
    """Takes and gives arrays of (rows, length, ...), for any number of rows."""

    def __init__(self, plan: LanguagePlan, weights: Lazy) -> None:
        stage = build_stage(plan)
        assert isinstance(stage, TorchStage)
        stage.load(weights, Lazy.of({}))
        self._stage = stage

    def output(self, hidden: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """A head's is what it scores with the embedding table."""
        network = self._stage.network.eval()
        with torch.no_grad():
            parts = [
                network.compute(
                    torch.from_numpy(hidden[rows]), sequence.positions(starts[rows]), MicroBatch(0, 0, range(0), False)
                )
                for rows in _groups(hidden)
            ]
        return torch.cat(parts).numpy()

    def gradient(self, hidden: np.ndarray, starts: np.ndarray, labels: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """A head's, of the sum of its losses."""
        found = []
        for rows in _groups(hidden):
            inputs = {
                HIDDEN: hidden[rows],
                STARTS: starts[rows],
                LABELS: labels[rows],
                WEIGHTS: counted[rows].astype("f4"),
            }
            self._stage.forward(MicroBatch(0, 0, range(0), True), inputs)
            found.append(self._stage.backward(0, {})[HIDDEN])
        return np.concatenate(found)


def _groups(hidden: np.ndarray) -> list[slice]:
    size = max(1, _TOKENS_AT_ONCE // hidden.shape[1])
    return [slice(start, start + size) for start in range(0, len(hidden), size)]

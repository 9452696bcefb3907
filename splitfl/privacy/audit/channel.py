"""What becomes of a tensor between two parties, as someone sees it who has watched every epoch."""

import math
from collections.abc import Callable

import numpy as np

from splitfl.core.tensors import HIDDEN, Tensors
from splitfl.job.load import override
from splitfl.job.schema import Config
from splitfl.job.topology import Edge, topology_of
from splitfl.privacy.defences import Defences
from splitfl.transport.wire import chunks

# Flipped signs are averaged over at most this many epochs.
_MAX_REPEATS = 16


class Channel:
    """The job's defences and codecs, a micro-batch at a time. It draws noise of its own.

    A row is sent once in each epoch, with other noise, so an attacker takes the mean of all that it has seen of it.
    """

    def __init__(self, config: Config, epochs: int = 1, rows_are_vectors: bool = False) -> None:
        self._rows, self.edges = config.train.evaluation_size, topology_of(config).routes[0].edges
        privacy, noises = config.privacy, {}
        for key in ("activations", "gradients"):
            if gaussian := getattr(privacy, key):
                noises[f"privacy.{key}.noise"] = gaussian.noise / math.sqrt(epochs)
        self.defences = Defences(override(config, noises), None, rows_are_vectors)
        self._repeats = (
            min(epochs, _MAX_REPEATS) if privacy.embedding_dp and privacy.embedding_dp.eps is not None else 1
        )
        self._uses = 0

    def forward(self, edge: Edge, array: np.ndarray) -> np.ndarray:
        coding = chunks.Coding(edge.activation_codec)
        if not edge.defends_activations:
            return self._carry(array, coding, None)
        seen = (self._carry(array, coding, self.defences.activations) for _ in range(self._repeats))
        return sum(seen, np.float32(0)) / np.float32(self._repeats)  # type: ignore[return-value]

    def backward(self, edge: Edge, array: np.ndarray) -> np.ndarray:
        def defend(tensors: Tensors, use: int) -> Tensors:
            return self.defences.gradients(tensors, 1.0, use)

        return self._carry(array, chunks.Coding(edge.gradient_codec, True), defend if edge.defends_gradients else None)

    def _carry(
        self, array: np.ndarray, coding: chunks.Coding, defend: Callable[[Tensors, int], Tensors] | None
    ) -> np.ndarray:
        arrived = []
        for start in range(0, len(array), self._rows):
            tensors, self._uses = {HIDDEN: array[start : start + self._rows]}, self._uses + 1
            arrived.append(chunks.as_received(defend(tensors, self._uses) if defend else tensors, coding)[HIDDEN])
        return np.concatenate(arrived)

"""What becomes of a micro-batch between two parties, as someone sees it who has watched every epoch."""

import itertools
import math

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import Tensors, all_finite
from splitfl.job.load import override
from splitfl.job.schema import Config
from splitfl.job.topology import Edge, topology_of
from splitfl.privacy.defences import Defences
from splitfl.transport.wire.chunks import Coding, as_received

# Flipped signs are averaged over at most this many epochs.
_MAX_REPEATS = 16


class Channel:
    """The job's defences and codecs. It draws noise of its own.

    A row is sent once in each epoch, with other noise, so an attacker takes the mean of all that it has seen of it.
    """

    def __init__(self, config: Config, epochs: int, rows_are_vectors: bool = False) -> None:
        self._rows, self.edges = config.train.evaluation_size, topology_of(config).routes[0].edges
        noises = {}
        for key in ("activations", "gradients"):
            if gaussian := getattr(config.privacy, key):
                noises[f"privacy.{key}.noise"] = gaussian.noise / math.sqrt(epochs)
        self.defences = Defences(override(config, noises), None, rows_are_vectors)
        signs = config.privacy.embedding_dp
        self._repeats = min(epochs, _MAX_REPEATS) if signs and signs.eps is not None else 1
        self._uses = itertools.count()

    def batches(self, start: int, stop: int) -> list[slice]:
        """Those rows, in micro-batches."""
        return [slice(first, min(stop, first + self._rows)) for first in range(start, stop, self._rows)]

    def forward(self, edge: Edge, clean: Tensors) -> Tensors:
        coding = Coding(edge.activation_codec)
        if not edge.defends_activations:
            return _received(clean, coding)
        seen = [_received(self.defences.activations(clean, next(self._uses)), coding) for _ in range(self._repeats)]
        return seen[0] if len(seen) == 1 else {name: np.mean([one[name] for one in seen], 0) for name in clean}

    def backward(self, edge: Edge, clean: Tensors) -> Tensors:
        return _received(self.defences.sent_back(edge, clean, 1.0, next(self._uses)), Coding(edge.gradient_codec, True))


def _received(sent: Tensors, coding: Coding) -> Tensors:
    received = as_received(sent, coding)
    if not all_finite(received):
        raise InputError("this checkpoint's activations are not finite; choose another with --step")
    return received

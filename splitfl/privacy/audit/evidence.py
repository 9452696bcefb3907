"""The two sides of an audit: what the backbone is sent, and what its provider can know without the owner."""

from typing import NamedTuple

import numpy as np

from splitfl.core.tensors import HIDDEN, STARTS, Tensors
from splitfl.data.batches import Batch
from splitfl.privacy.audit.channel import Channel
from splitfl.privacy.audit.model import EVALUATION, Model


class Seen(NamedTuple):
    """All of it is in the provider's hands. The first rows are attacked, and the others only counted."""

    activations: np.ndarray
    starts: np.ndarray
    # By micro-batch of the attacked rows: the backbone's own output as the head gets it, and any gradients for it.
    outputs: list[Tensors]
    gradients: list[np.ndarray]

    @property
    def attacked(self) -> slice:
        return slice(sum(len(output[STARTS]) for output in self.outputs))


class Knowledge(NamedTuple):
    """The public model, public text, and what the job's defences and codecs do."""

    model: Model
    text: Batch
    channel: Channel

    def sent(self, tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of about that many tokens of the public text: their ids, their starts, and what would arrive for them."""
        count = -(-tokens // self.text.inputs.shape[1])
        ids, starts = self.text.inputs[:count], self.text.starts[:count]
        arrived = (_first_cut(self.model, self.text, rows, self.channel) for rows in self.channel.batches(0, len(ids)))
        return ids, starts, np.concatenate([self.model.vectors(one) for one in arrived])

    def expected(self, ids: np.ndarray, starts: np.ndarray, shift: np.ndarray | float = 0.0) -> np.ndarray:
        """The mean, over the noise, of what is sent. `shift` is added to the hidden states before their defence."""
        found = []
        for rows in self.channel.batches(0, len(ids)):
            clean = self.model.embed(ids[rows], starts[rows])
            clean[HIDDEN] = clean[HIDDEN] + shift
            found.append(self.model.vectors({name: self.channel.defences.expected(x) for name, x in clean.items()}))
        return np.concatenate(found)


def observe(model: Model, batch: Batch, attacked: int, channel: Channel) -> Seen:
    batches = channel.batches(0, attacked)
    outputs = [_first_cut(model, batch, rows, channel) for rows in batches]
    counted = (_first_cut(model, batch, rows, channel) for rows in channel.batches(attacked, len(batch.inputs)))
    activations = np.concatenate([*map(model.vectors, outputs), *map(model.vectors, counted)])
    for index, edge in enumerate(channel.edges[1:], 1):
        backbone = model.stage(index)
        outputs = [channel.forward(edge, backbone.forward(EVALUATION, one)) | {STARTS: one[STARTS]} for one in outputs]
        del backbone  # So that the next can take its memory.
    gradients = []
    if model.sends_gradients:
        for rows, output in zip(batches, outputs, strict=True):
            gradients.append(sent_back(model, output, batch.labels[rows], batch.counted[rows], channel))
    return Seen(activations, batch.starts, outputs, gradients)


def sent_back(model: Model, output: Tensors, labels: np.ndarray, counted: np.ndarray, channel: Channel) -> np.ndarray:
    """(tokens, width): the gradient of a micro-batch's hidden states, as the last backbone gets it."""
    return channel.backward(channel.edges[-1], model.gradient(output, labels, counted))[HIDDEN].reshape(labels.size, -1)


def _first_cut(model: Model, batch: Batch, rows: slice, channel: Channel) -> Tensors:
    starts = batch.starts[rows]
    return channel.forward(channel.edges[0], model.embed(batch.inputs[rows], starts)) | {STARTS: starts}

"""A party's means for one step, one evaluation or one text."""

import numpy as np

from splitfl.data.batches import micro_batches
from splitfl.data.feed import Feed
from splitfl.engines.stage import MicroBatch
from splitfl.roles import EMBEDDING, Role
from splitfl.runtime.outfit import Outfit
from splitfl.runtime.scaled import ScaledStage
from splitfl.tensors import HIDDEN, STARTS, Layout, Tensors, TensorType
from splitfl.transport.mailbox import Delivery, Mailbox

ROWS = "rows"


class Work:
    def __init__(self, outfit: Outfit, mailbox: Mailbox, stage: ScaledStage, step: int) -> None:
        self.config, self.plan, self.mailbox, self.stage, self.step = outfit.config, outfit.plan, mailbox, stage, step
        self.evaluation_size = self.config.train.evaluation_size
        self._feed = outfit.feed

    @property
    def feed(self) -> Feed:
        assert self._feed, "the backbone has no data"
        return self._feed

    def training_micro_batches(self) -> list[MicroBatch]:
        slices = micro_batches(self.config.train.batch_size, self.config.train.micro_batches)
        return [MicroBatch(self.step, index, range(s.start, s.stop), True) for index, s in enumerate(slices)]

    def evaluation_micro_batch(self, index: int) -> MicroBatch:
        return MicroBatch(self.step, index, range(self.evaluation_size), False)

    def send(self, peer: Role, body: str, index: int, tensors: Tensors) -> None:
        scale = self.stage.scale if body.endswith("gradients") else 1.0
        self.mailbox.send_tensors(peer, body, self.step, index, tensors, scale)

    def receive(self, peer: Role, body: str, index: int, layout: Layout) -> Delivery:
        return self.mailbox.receive_tensors(peer, body, self.step, index, layout)

    def receive_activations(self, peer: Role, micro: MicroBatch) -> Tensors:
        layout = self._hidden(micro)
        if peer == EMBEDDING:
            layout[STARTS] = TensorType("uint8", layout[HIDDEN].shape[:2])
        return self.receive(peer, "activations", micro.index, layout).tensors

    def receive_gradients(self, peer: Role, micro: MicroBatch) -> Delivery:
        """A party that has no use for them is sent an empty message, which still bounds what is in flight."""
        return self.receive(peer, "gradients", micro.index, self._hidden(micro) if self.plan.output_gradients else {})

    def receive_rows(self, peer: Role, body: str, index: int, count: int) -> tuple[np.ndarray, float]:
        layout = {ROWS: TensorType("float32", (count, self.plan.model.hidden_size))}
        tensors, scale = self.receive(peer, body, index, layout)
        return tensors[ROWS], scale

    def _hidden(self, micro: MicroBatch) -> Layout:
        shape = (len(micro.rows), self.config.data.seq_length, self.plan.model.hidden_size)
        return {HIDDEN: TensorType("float32", shape)}

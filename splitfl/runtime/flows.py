"""How micro-batches flow through each role, in a training step and in an evaluation.

Every party takes forwards in order and backwards in order, so gradients add up alike whatever the timing.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from splitfl.config.schema import Config
from splitfl.data.batches import micro_batches
from splitfl.data.feed import Feed
from splitfl.engines.stage import HIDDEN, LABELS, LOSSES, STARTS, MicroBatch
from splitfl.roles import BACKBONE, EMBEDDING, HEAD, Role
from splitfl.runtime.scaled import ScaledStage
from splitfl.tensors import Layout, Tensors, TensorType
from splitfl.transport.mailbox import Delivery, Mailbox
from splitfl.wire import splitfl_pb2 as pb

ROWS = "rows"


@dataclass
class Work:
    """A party's means for one step or one evaluation."""

    config: Config
    width: int
    mailbox: Mailbox
    stage: ScaledStage
    step: int
    owner_feed: Feed | None

    @property
    def feed(self) -> Feed:
        assert self.owner_feed, "the backbone has no data"
        return self.owner_feed

    def training_micro_batches(self) -> list[MicroBatch]:
        slices = micro_batches(self.config.train.batch_size, self.config.train.micro_batches)
        return [MicroBatch(self.step, index, range(s.start, s.stop), True) for index, s in enumerate(slices)]

    def evaluation_micro_batch(self, index: int) -> MicroBatch:
        return MicroBatch(self.step, index, range(self.evaluation_size), False)

    @property
    def evaluation_size(self) -> int:
        return self.config.train.evaluation_size

    def send(self, peer: Role, body: str, index: int, tensors: Tensors) -> None:
        scale = self.stage.scale if body.endswith("gradients") else 1.0
        self.mailbox.send_tensors(peer, body, self.step, index, tensors, scale)

    def receive(self, peer: Role, body: str, micro: MicroBatch) -> Delivery:
        shape = (len(micro.rows), self.config.data.seq_length)
        layout: Layout = {HIDDEN: TensorType("float32", (*shape, self.width))}
        if (peer, body) == (EMBEDDING, "activations"):
            layout[STARTS] = TensorType("uint8", shape)
        return self.mailbox.receive_tensors(peer, body, self.step, micro.index, layout)

    def receive_rows(self, peer: Role, body: str, index: int, count: int) -> tuple[np.ndarray, float]:
        layout = {ROWS: TensorType("float32", (count, self.width))}
        tensors, scale = self.mailbox.receive_tensors(peer, body, self.step, index, layout)
        return tensors[ROWS], scale


def train_embedding(work: Work) -> pb.Score:
    batch = work.feed.training_batch(work.step)
    ids, places = batch.distinct()
    table, _ = work.receive_rows(HEAD, "rows", 0, len(ids))
    table_gradient = np.zeros_like(table)
    micros = work.training_micro_batches()
    sent = 0
    for micro in micros:
        while sent < min(len(micros), micro.index + work.config.wire.in_flight):
            rows = micros[sent].rows
            _embed(work, micros[sent], table[places[rows]], batch.starts[rows])
            sent += 1
        gradients = work.stage.backward(micro.index, *work.receive(BACKBONE, "gradients", micro))
        _add_rows(table_gradient, places[micro.rows].reshape(-1), gradients[HIDDEN].reshape(-1, work.width))
    work.send(HEAD, "row_gradients", 0, {ROWS: table_gradient})
    work.stage.check_sum(table_gradient)
    return pb.Score()


def train_backbone(work: Work) -> pb.Score:
    micros = work.training_micro_batches()
    forwards = backwards = 0
    while backwards < len(micros):
        # A gradient goes first: its backward frees memory.
        awaited: list[Role] = [HEAD] if backwards < forwards else []
        if forwards < min(len(micros), backwards + work.config.wire.in_flight):
            awaited.append(EMBEDDING)
        if work.mailbox.first_ready(*awaited) == HEAD:
            gradients = work.stage.backward(backwards, *work.receive(HEAD, "gradients", micros[backwards]))
            work.send(EMBEDDING, "gradients", backwards, gradients)
            backwards += 1
        else:
            _relay(work, micros[forwards])
            forwards += 1
    return pb.Score()


def train_head(work: Work) -> pb.Score:
    batch = work.feed.training_batch(work.step)
    ids, _ = batch.distinct()
    work.send(EMBEDDING, "rows", 0, {ROWS: work.stage.stage.read_rows(ids)})
    score = pb.Score(tokens=int(batch.counted.sum()))
    for micro in work.training_micro_batches():
        counted = batch.counted[micro.rows]
        score.loss_sum += _score(work, micro, batch.starts[micro.rows], batch.labels[micro.rows], counted)
        seed = counted * np.float32(1 / max(1, score.tokens))
        work.send(BACKBONE, "gradients", micro.index, work.stage.backward(micro.index, {LOSSES: seed}, 1.0))
    work.stage.add_row_gradients(ids, *work.receive_rows(EMBEDDING, "row_gradients", 0, len(ids)))
    return score


def evaluate_embedding(work: Work, stretch: range) -> pb.Score:
    for index in stretch:
        batch = work.feed.evaluation_batch(index, work.evaluation_size)
        ids, places = batch.distinct()
        table, _ = work.receive_rows(HEAD, "rows", index, len(ids))
        _embed(work, work.evaluation_micro_batch(index), table[places], batch.starts)
    return pb.Score()


def evaluate_backbone(work: Work, stretch: range) -> pb.Score:
    for index in stretch:
        _relay(work, work.evaluation_micro_batch(index))
    return pb.Score()


def evaluate_head(work: Work, stretch: range) -> pb.Score:
    score = pb.Score()
    offered = stretch.start
    for index in stretch:
        # The embedding cannot start a micro-batch without its rows, so they bound what is in flight.
        while offered < min(stretch.stop, index + work.config.wire.in_flight):
            ids, _ = work.feed.evaluation_batch(offered, work.evaluation_size).distinct()
            work.send(EMBEDDING, "rows", offered, {ROWS: work.stage.stage.read_rows(ids)})
            offered += 1
        batch = work.feed.evaluation_batch(index, work.evaluation_size)
        score.loss_sum += _score(work, work.evaluation_micro_batch(index), batch.starts, batch.labels, batch.counted)
        score.tokens += int(batch.counted.sum())
    return score


TRAIN: dict[Role, Callable[[Work], pb.Score]] = {
    EMBEDDING: train_embedding,
    BACKBONE: train_backbone,
    HEAD: train_head,
}
EVALUATE: dict[Role, Callable[[Work, range], pb.Score]] = {
    EMBEDDING: evaluate_embedding,
    BACKBONE: evaluate_backbone,
    HEAD: evaluate_head,
}


def _embed(work: Work, micro: MicroBatch, vectors: np.ndarray, starts: np.ndarray) -> None:
    activations = work.stage.forward(micro, {HIDDEN: vectors, STARTS: starts})
    work.send(BACKBONE, "activations", micro.index, activations | {STARTS: starts})


def _relay(work: Work, micro: MicroBatch) -> None:
    activations = work.stage.forward(micro, work.receive(EMBEDDING, "activations", micro).tensors)
    work.send(HEAD, "activations", micro.index, activations)


def _score(work: Work, micro: MicroBatch, starts: np.ndarray, labels: np.ndarray, counted: np.ndarray) -> float:
    inputs = work.receive(BACKBONE, "activations", micro).tensors | {STARTS: starts, LABELS: labels}
    return float(work.stage.forward(micro, inputs)[LOSSES].sum(dtype=np.float64, where=counted))


def _add_rows(total: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    """`np.add.at(total, places, rows)`, which is several times slower."""
    order = np.argsort(places, kind="stable")
    distinct, firsts = np.unique(places[order], return_index=True)
    with np.errstate(over="ignore", invalid="ignore"):
        total[distinct] += np.add.reduceat(rows[order], firsts)

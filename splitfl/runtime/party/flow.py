"""The one flow of every party, in training and in evaluation: it does what its schedule says, action by action."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import LOSSES, ROWS, Layout, Tensors, floating, layout_of
from splitfl.data.batches import micro_batches
from splitfl.engines.stage import MicroBatch
from splitfl.privacy.defences import Defences
from splitfl.runtime import schedule
from splitfl.runtime.party.label_probe import LabelProbe
from splitfl.runtime.party.scaled import ScaledStage
from splitfl.runtime.schedule import Action, Schedule
from splitfl.tasks.lookup import Lookup
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.task import Task
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.chunks import Coding

# Enough to keep a route of three parties busy when the link takes no time.
MIN_IN_FLIGHT = 4


def covering(round_trip: float, interval: float, parties: int) -> int:
    """One for each party and one to spare, and as many more as start while one crosses the link four times."""
    return parties + 1 + round(2 * round_trip / interval)


class Flow:
    def __init__(self, task: Task, mailbox: Mailbox, defences: Defences) -> None:
        self._task, self._mailbox, self._defences = task, mailbox, defences
        self._step_seconds = math.inf
        self._probe = LabelProbe(task.job.predicts) if task.config.model.is_custom else None

    def train(self, step: int, batch: int, stage: ScaledStage) -> pb.Vote:
        """The vote has what a head knows of the loss."""
        dataset = self._task.dataset
        return self.train_on(step, dataset.training_batch(batch) if dataset else None, stage)

    def train_on(self, step: int, rows: Any, stage: ScaledStage) -> pb.Vote:
        task, began = self._task, time.monotonic()
        count = task.config.train.micro_batches
        order = schedule.training(self._mailbox.topology, task.party.name, count, self._in_flight(), self._returns_rows)
        work = _ScheduleRun(task, self._mailbox, self._defences, stage, step, batch=rows)
        score = work.run(order)
        self._step_seconds = time.monotonic() - began
        return pb.Vote(score=score, loss_weight=score.tokens / work.loss_divisor if task.topology.row_owners else 0)

    def train_records(self, step: int, route: int, batch: Any, micro: MicroBatch, stage: ScaledStage) -> None:
        """One micro-batch along one route, as a whole `batch`. The loss is the plain sum of those that count."""
        order = schedule.training(self._mailbox.topology, self._task.party.name, 1, 1, self._returns_rows, route)
        _RecordsRun(self._task, self._mailbox, self._defences, stage, step, batch, micro).run(order)

    def evaluate(self, step: int, stage: ScaledStage, batches: Mapping[int, range], metrics: Metrics) -> pb.Score:
        return self.evaluate_on(step, stage, batches, metrics, self.held_out)

    def held_out(self, index: int) -> Any:
        assert self._task.dataset
        return self._task.dataset.evaluation_batch(index, self._task.config.train.evaluation_size)

    def evaluate_on(
        self, step: int, stage: ScaledStage, batches: Mapping[int, range], metrics: Metrics, read: Callable[[int], Any]
    ) -> pb.Score:
        """`read` gives the micro-batch of that number."""
        task = self._task
        in_flight = task.config.wire.in_flight or 2 * MIN_IN_FLIGHT
        order = schedule.evaluation(self._mailbox.topology, task.party.name, batches, in_flight)
        work = _ScheduleRun(task, self._mailbox, self._defences, stage, step, None, read, metrics, self._probe)
        return work.run(order)

    @property
    def _returns_rows(self) -> bool:
        table = self._task.tied_table
        return bool(table and table.is_trained)

    def _in_flight(self) -> int:
        """Where a route starts, this is the window that the link needs. Elsewhere it only bounds memory."""
        task, name = self._task, self._task.party.name
        wire, count = task.config.wire, task.config.train.micro_batches
        route, *_ = task.topology.routes_through(name).values()
        if wire.in_flight or count <= MIN_IN_FLIGHT or route.into(name) or not (onward := route.out_of(name)):
            return wire.max_in_flight
        needed = covering(self._mailbox.round_trip(onward.target), self._step_seconds / count, len(route.names))
        return min(wire.max_in_flight, needed)


class _ScheduleRun:
    """One training step on that `batch` or, given `read` and `metrics` to add to, one range of an evaluation."""

    def __init__(
        self,
        task: Task,
        mailbox: Mailbox,
        defences: Defences,
        stage: ScaledStage,
        step: int,
        batch: Any = None,
        read: Callable[[int], Any] | None = None,
        metrics: Metrics | None = None,
        probe: LabelProbe | None = None,
    ) -> None:
        self._task, self._mailbox, self._defences, self._stage, self._step = task, mailbox, defences, stage, step
        self._metrics, self._probe, self._training = metrics, probe, metrics is None
        # A defence works on the host's arrays, so under one the host also does the coding.
        self._on_device = stage.streams and defences.are_off
        self._name, self._routes = task.party.name, task.topology.routes
        self._route_numbers = list(mailbox.topology.routes_through(self._name))
        train = task.config.train
        self._rows = micro_batches(train.batch_size, train.micro_batches)
        self._score = pb.Score()
        self._training_batch, self._evaluation_batch = batch, read
        self._inputs: Lookup | None = None
        # The routes along which the gradients were asked for.
        self._asked = set(self._route_numbers if task.asks_for_gradients else ())
        # By micro-batch, until its backward: what came from each source, what went on, and that before its defence.
        self._received: dict[int, list[Layout]] = {}
        self._sent: dict[int, Layout] = {}
        self._undefended: dict[int, Tensors] = {}
        self._penalties: dict[int, Tensors] = {}

    @property
    def loss_divisor(self) -> int:
        """The losses that the step counts. Owners learn that only later, and take the most that it can be."""
        if not self._training_batch:  # A backbone needs it by columns, where every row counts.
            return self._task.config.train.batch_size
        counted = self._training_batch.counted
        return counted.size * len(self._routes) if self._task.topology.row_owners else max(1, int(counted.sum()))

    def run(self, order: Schedule) -> pb.Score:
        while ready := order.ready():
            action = ready[self._mailbox.first_ready(*(action.sources for action in ready))]
            getattr(self, f"_{action.kind}")(action)
            order.complete(action)
        return self._score

    def _forward(self, action: Action) -> None:
        route, mailbox = self._routes[action.route], self._mailbox
        rows = self._rows[action.micro_batch] if self._training else range(self._task.config.train.evaluation_size)
        inputs, layouts = self._inputs.inputs(rows) if self._inputs else {}, []
        for edge in route.into(self._name):
            expected, coding = self._task.cut(edge, len(rows)), self._coding(edge.activation_codec)
            arrived = mailbox.receive_tensors(
                edge.source, "activations", self._step, action.micro_batch, expected, coding
            )
            if twice := sorted(inputs.keys() & arrived.tensors.keys()):
                raise ProtocolError(edge.source, f"a tensor named {twice[0]:.80}, as another owner's is")
            inputs |= arrived.tensors
            layouts.append(layout_of(arrived.tensors))
            self._asked |= {action.route} if arrived.wants_gradients else set()
        micro = self._micro_batch(action)
        self._received[micro.index] = layouts
        if not (onward := route.out_of(self._name)):
            self._add_loss(action, micro, rows, inputs)
            return
        coding = self._coding(onward.activation_codec)
        outputs = self._stage.forward(self._task.micro_batch(micro, inputs), inputs, coding)
        if onward.defends_activations:
            if self._training:
                self._undefended[micro.index] = outputs
                self._penalties[micro.index] = self._defences.penalty(inputs, outputs)
            outputs = self._defences.activations(outputs, self._task.noise_key(micro))
        self._sent[micro.index] = layout_of(floating(outputs))
        if not self._task.topology.parties[onward.target].reads:
            outputs = outputs | self._task.context(inputs)
        mailbox.send_tensors(
            onward.target, "activations", self._step, action.micro_batch, outputs, 1.0, coding, micro.input_gradients
        )

    def _backward(self, action: Action) -> None:
        route, micro, mailbox = self._routes[action.route], self._micro_batch(action), self._mailbox
        gradients, scale = dict[str, np.ndarray](), self._stage.scale
        if onward := route.out_of(self._name):
            sent, coding = self._sent.pop(micro.index), self._coding(onward.gradient_codec, True)
            expected = sent if self._task.is_sent_gradients or micro.input_gradients else {}
            gradients, scale, _ = mailbox.receive_tensors(
                onward.target, "gradients", self._step, action.micro_batch, expected, coding
            )
            if onward.defends_activations:
                gradients = self._defences.backward(self._undefended.pop(micro.index), gradients)
                penalty, share = self._penalties.pop(micro.index), np.float32(scale / self.loss_divisor)
                gradients |= {
                    name: gradients[name] + share * penalty[name] for name in penalty.keys() & gradients.keys()
                }
        # They stay on the device only if they have one way to go.
        inward = route.into(self._name)
        only_way = self._coding(inward[0].gradient_codec, True) if len(inward) == 1 and not self._inputs else None
        gradients = self._stage.backward(micro.index, gradients, scale, only_way)
        if self._inputs:
            self._inputs.add(self._rows[action.micro_batch], gradients)
        for edge, layout in zip(inward, self._received.pop(micro.index), strict=True):
            theirs = {name: gradient for name, gradient in gradients.items() if name in layout}
            theirs = self._defences.sent_back(edge, theirs, self._share(), micro.noise_key)
            coding = Coding(edge.gradient_codec, True)
            mailbox.send_tensors(
                edge.source, "gradients", self._step, action.micro_batch, theirs, self._stage.scale, coding
            )
        # Near the end of a step, the last party sends its gradients first, and catches up while the others use them.
        near_end = 0 < len(self._rows) - 1 - action.micro_batch < MIN_IN_FLIGHT
        if onward or not (near_end and all(map(mailbox.has_frame, action.targets))):
            self._stage.backward_weights(micro.index)

    def _send_rows(self, action: Action) -> None:
        table = self._task.tied_table
        tied_rows = table.rows(self._batch(action), self._stage.stage) if table else {}
        self._mailbox.send_tensors(action.targets[0], "rows", self._step, action.micro_batch, tied_rows)

    def _read(self, action: Action) -> None:
        batch, tied_rows = self._batch(action), dict[str, np.ndarray]()
        for holder in action.sources:
            expected = self._task.tied_table.layout(batch) if self._task.tied_table else {}
            tied_rows = self._mailbox.receive_tensors(holder, "rows", self._step, action.micro_batch, expected).tensors
        self._inputs = self._task.inputs(batch, tied_rows, self._stage.stage)

    def _return(self, action: Action) -> None:
        assert self._inputs
        gradients, stage = self._inputs.row_gradients(), self._stage
        stage.check_sums(gradients)
        if action.targets:
            self._mailbox.send_tensors(action.targets[0], "row_gradients", self._step, 0, gradients, stage.scale)
        elif gradients:
            stage.add_row_gradients(self._batch(action).ids, gradients[ROWS], stage.scale)

    def _collect(self, action: Action) -> None:
        assert self._task.tied_table
        batch = self._batch(action)
        expected = self._task.tied_table.layout(batch)
        gradients, scale, _ = self._mailbox.receive_tensors(action.sources[0], "row_gradients", self._step, 0, expected)
        self._stage.add_row_gradients(batch.ids, gradients[ROWS], scale)

    def _add_loss(self, action: Action, micro: MicroBatch, rows: range, inputs: Tensors) -> None:
        batch = self._batch(action)
        targets, counted = batch.targets(rows, self._share()), batch.counted[rows.start : rows.stop]
        micro = self._task.with_loss(self._task.micro_batch(micro, inputs | targets), batch, rows, self._share())
        outputs = self._stage.forward(micro, inputs | targets)
        if self._metrics and self._probe:
            self._probe.observe(self._metrics, outputs, targets, lambda own: self._stage.forward(micro, inputs | own))
        elif self._metrics:
            self._metrics.observe(outputs, targets)
        self._score.loss_sum += float(outputs[LOSSES].sum(dtype=np.float64, where=counted))
        self._score.tokens += int(counted.sum())

    def _coding(self, codec: str, gradients: bool = False) -> Coding:
        return Coding(codec, gradients, self._on_device)

    def _share(self) -> float:
        """The weight of each loss that counts."""
        return self._stage.scale / self.loss_divisor if self._training else 1.0

    def _batch(self, action: Action) -> Any:
        return self._evaluation_batch(action.micro_batch) if self._evaluation_batch else self._training_batch

    def _micro_batch(self, action: Action) -> MicroBatch:
        """As the stage knows it. The routes' batches follow one another, as the rows of one batch would."""
        train, numbers = self._task.config.train, self._route_numbers
        if not self._training:
            return MicroBatch(self._step, action.micro_batch, range(train.evaluation_size), False)
        rows, offset = self._rows[action.micro_batch], action.route * train.batch_size
        slot = action.micro_batch * len(numbers) + numbers.index(action.route)
        last = slot == len(self._rows) * len(numbers) - 1
        return MicroBatch(
            self._step, slot, range(offset + rows.start, offset + rows.stop), True, last, action.route in self._asked
        )


class _RecordsRun(_ScheduleRun):
    def __init__(
        self,
        task: Task,
        mailbox: Mailbox,
        defences: Defences,
        stage: ScaledStage,
        step: int,
        batch: Any,
        micro: MicroBatch,
    ) -> None:
        super().__init__(task, mailbox, defences, stage, step, batch)
        self._micro, self._rows = micro, [range(len(micro.rows))]

    @property
    def loss_divisor(self) -> int:
        return 1

    def _micro_batch(self, action: Action) -> MicroBatch:
        return replace(self._micro, input_gradients=action.route in self._asked)

"""The flow under an objective. Before the usual pass, it samples and scores whatever the objective asks for."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import TensorType
from splitfl.data.batches import micro_batches
from splitfl.data.text.sequences import Example
from splitfl.engines.stage import HasReference
from splitfl.job.topology import Route
from splitfl.privacy.defences import Defences
from splitfl.runtime.party.decoding import CACHE_BUDGET, MAX_RUN, Decoder
from splitfl.runtime.party.flow import Flow
from splitfl.runtime.party.scaled import ScaledStage
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.objectives import sampling
from splitfl.tasks.objectives.batches import Means
from splitfl.tasks.objectives.task import ObjectiveTask
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

_ANSWERS, _PADDING = "answers", -1


class ObjectiveFlow(Flow):
    def __init__(self, task: ObjectiveTask, mailbox: Mailbox, defences: Defences) -> None:
        super().__init__(task, mailbox, defences)
        self.task, self.mailbox, self.defences = task, mailbox, defences

    def train(self, step: int, batch: int, stage: ScaledStage) -> pb.Vote:
        task, train, means = self.task, self.task.config.train, self.task.metrics()
        routes = dict.fromkeys(self.mailbox.topology.routes_through(task.party.name), range(train.micro_batches))
        model = _SplitModel(self, stage, step, routes, micro_batches(train.batch_size, train.micro_batches), True)
        examples, references = task.prepare(model, task.dataset.training_batch(batch) if task.dataset else [])
        is_prepared = stage.is_sound
        vote = self.train_on(step, task.judged(examples, references, means, True) if task.dataset else None, stage)
        if is_prepared:
            vote.score.metrics.update(means.figures())
        else:
            vote.score.loss_sum = math.nan
        return vote

    def evaluate(self, step: int, stage: ScaledStage, batches: Mapping[int, range], metrics: Metrics) -> pb.Score:
        """The range's examples are one batch to the objective."""
        assert isinstance(metrics, Means)
        task, size = self.task, self.task.config.train.evaluation_size
        routes = {number: range(len(own)) for number, own in batches.items() if own}
        indices = max(batches.values(), key=len)
        parts = [range(start, start + size) for start in range(0, len(indices) * size, size)]
        held_out = [one for index in indices for one in self.held_out(index)] if task.dataset else []
        examples, references = task.prepare(_SplitModel(self, stage, step, routes, parts, False), held_out)
        judged = [
            task.judged(examples[rows.start : rows.stop], references[rows.start : rows.stop], metrics, False)
            for rows in parts
        ]
        score = self.evaluate_on(step, stage, routes, metrics, judged.__getitem__)
        if not stage.is_sound:
            score.loss_sum = math.nan
        return score


class _SplitModel:
    """The objective's `Model`, at one party."""

    def __init__(
        self,
        flow: ObjectiveFlow,
        stage: ScaledStage,
        step: int,
        routes: Mapping[int, range],
        parts: Sequence[range],
        training: bool,
    ) -> None:
        """`routes` has each one's micro-batches, and `parts` the examples of each micro-batch."""
        self._flow, self._task, self._stage, self._routes, self._parts = flow, flow.task, stage, routes, parts
        self.step, self.training, self.is_head = step, training, flow.task.party.reads == "labels"
        self.text_of = flow.task.text_of

    def log_probabilities(self, examples: Sequence[Example], of_reference: bool) -> list[np.ndarray]:
        parts = [self._task.scored(examples[rows.start : rows.stop]) for rows in self._parts]
        assert isinstance(self._stage.stage, HasReference)
        # An interruption leaves them exchanged, but is always followed by a load.
        if of_reference:
            self._stage.stage.swap_reference()
        self._flow.evaluate_on(self.step, self._stage, self._routes, Metrics(), parts.__getitem__)
        if of_reference:
            self._stage.stage.swap_reference()
        return [one for part in parts for one in part.log_probabilities]

    def complete(self, prompts: Sequence[Example], count: int) -> list[Example]:
        """A backbone serves the routes in turn."""
        flow, answers = self._flow, list[np.ndarray]()
        for number in self._routes:
            route = self._task.topology.routes[number]
            decoder = Decoder(self._task, self._stage.stage, flow.mailbox, flow.defences, self.step, route)
            if decoder.leads:
                answers = self._lead(decoder, route, prompts, count)
                continue
            decoder.follow(functools.partial("answers of step {}, round {}".format, self.step))
            if prompts:
                answers = self._receive(route, len(prompts) * count)
        return sampling.completed(prompts, answers, count)

    def _lead(self, decoder: Decoder, route: Route, prompts: Sequence[Example], count: int) -> list[np.ndarray]:
        sampler = sampling.Sampler(self._task, decoder.go_round, MAX_RUN, CACHE_BUDGET)
        answers = sampler.answers(prompts, count, self.step if self.training else None)
        decoder.dismiss()
        if sampler.overflowed:
            self._stage.spoil()
        table = np.full((len(answers), self._task.objective.new_tokens), _PADDING, np.int32)
        for row, answer in zip(table, answers, strict=True):
            row[: len(answer)] = answer
        self._flow.mailbox.send_tensors(route.names[0], "rows", self.step, 0, {_ANSWERS: table})
        return answers

    def _receive(self, route: Route, count: int) -> list[np.ndarray]:
        """The embedding is told what the head has written."""
        expected = {_ANSWERS: TensorType("int32", (count, self._task.objective.new_tokens))}
        table = self._flow.mailbox.receive_tensors(route.last, "rows", self.step, 0, expected).tensors[_ANSWERS]
        if table.min() < _PADDING or table.max() >= self._task.model.vocab_size:
            raise ProtocolError(route.last, "an id that is outside the vocabulary")
        return [row[row != _PADDING] for row in table]

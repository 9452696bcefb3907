"""What a party can do. Its loop, in `loop.py`, says when."""

import logging
import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core import prometheus
from splitfl.core.control import Control
from splitfl.core.errors import InputError, ProtocolError
from splitfl.core.memory import return_freed_memory
from splitfl.core.stopwatch import Span
from splitfl.data.batches import batches_in
from splitfl.engines.stage import Stage, Update
from splitfl.job.fingerprint import first_difference, job_fingerprint
from splitfl.job.names import SCHEDULER
from splitfl.privacy.defences import Defences
from splitfl.reporting.site_log import SiteLog
from splitfl.runs.checkpoints import lineage
from splitfl.runs.checkpoints.data_state import LABELS, wording_of
from splitfl.runtime.party import generation
from splitfl.runtime.party.checkpointer import Checkpointer
from splitfl.runtime.party.dp_flow import DpFlow
from splitfl.runtime.party.flow import Flow
from splitfl.runtime.party.gate import Gate
from splitfl.runtime.party.objective_flow import ObjectiveFlow
from splitfl.runtime.party.scaled import ScaledStage, Turn
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.objectives.task import ObjectiveTask
from splitfl.tasks.task import BASE, Task
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import frames
from splitfl.transport.wire import splitfl_pb2 as pb

_ID = "[0-9a-f]{1,64}"

log = logging.getLogger(__name__)


class Gradients(NamedTuple):
    """Describes those that the stage holds."""

    # Unscaled, by clip group. Not finite after an overflow.
    squared_norms: dict[str, float]
    # The loss scale that they carry.
    scale: float
    # If the size of their values must stay secret: one that none exceeds.
    bound: float | None = None

    @property
    def are_finite(self) -> bool:
        return math.isfinite(sum(self.squared_norms.values()))


class Worker:
    def __init__(
        self,
        task: Task,
        build_stage: Callable[[], Stage],
        state: Checkpointer,
        mailbox: Mailbox,
        control: Control,
        advises: bool = True,
        metrics: Metrics | None = None,
        gate: Gate | None = None,
        turn: Turn = nullcontext,
    ) -> None:
        """With a read-only `state`, it evaluates a checkpoint on any data, or generates from it.

        One that `advises` warns of what is unwise in the job. `metrics` take the place of the task's.
        """
        self.task, self.state, self.mailbox, self.control = task, state, mailbox, control
        self._build_stage, self._given_metrics, self._gate = build_stage, metrics, gate or Gate()
        self._defences, self._turn = Defences(task.config, state.secret, task.rows_are_vectors), turn
        if isinstance(task, ObjectiveTask):
            self._flow: Flow = ObjectiveFlow(task, mailbox, self._defences)
        else:
            self._flow = Flow(task, mailbox, self._defences)
        self.log = SiteLog(task.party.name)
        self._warned = state.read_only or not advises
        self._is_built = self._partner_has_seed = False
        # Under `privacy.dp`, by route: what the next command may train on.
        self.draws: dict[int, pb.Draw] = {}

    def build(self) -> None:
        self.stage, self._is_built = self._build_stage(), True
        self.state.attach(self.stage)
        if self.task.config.privacy.dp and not self.state.read_only:
            self.dp_flow = DpFlow(self.task, self.mailbox, self._flow, self.stage)
        self.metrics = self._given_metrics or self.task.metrics()
        for note in () if self.state.read_only else self.task.notes:
            log.info("%s", note)
        for warning in self.task.data_warnings():
            log.warning("%s", warning)

    def join(self) -> tuple[int, pb.Begin]:
        """Answers the next invitation. Returns the step to begin from, and how."""
        mailbox, state = self.mailbox, self.state
        mailbox.await_links(invited=True)
        mailbox.quorum_id, mailbox.invitation = mailbox.invitation, 0
        held = [pb.Held(**part._asdict()) for part in state.held()]
        fingerprint = job_fingerprint(self.task.config, resolved=True)
        join = pb.Join(fingerprint=fingerprint, checkpoints=held, lineage=_lineage_of(state.folder))
        join.scores_requests = self.task.job.scores_requests
        mailbox.send(SCHEDULER, join=join)

        frame = mailbox.next_frame(SCHEDULER)
        begin = frames.expect(frame, SCHEDULER, "begin", frame.step if frame.begin.restore else 0).begin
        source = self._source(frame.step, begin)
        if (source is not None or state.read_only) and not any(part.step == source for part in held):
            raise ProtocolError(SCHEDULER, f"step {frame.step} to begin from, which this party does not hold")
        if not re.fullmatch(_ID, begin.run_id):
            raise ProtocolError(SCHEDULER, "a run id that is none")
        state.run_id = mailbox.status.run_id = begin.run_id
        mailbox.status.activity = frames.ACTIVITIES["begin"]
        self._gate.begin(frame.step)
        return frame.step, begin

    def load(self, step: int, begin: pb.Begin) -> pb.Ready:
        task, state, source = self.task, self.state, self._source(step, begin)
        self._partner_has_seed, self.draws = self._compare_data(step), {}
        if source is None:
            state.start()
        else:
            state.restore(source)
        return_freed_memory()
        if task.party.owner in begin.behind:
            state.step, state.updates = step, begin.updates
        sizes = [(math.prod(p.shape), p.trained) for p in task.spec.parameters.values() if not p.buffer]
        ready = pb.Ready(parameters=sum(size for size, _ in sizes), trained=sum(size for size, on in sizes if on))
        ready.has_new_eval_rows = state.has_new_eval_rows
        if task.dataset:
            ready.train_rows, ready.eval_rows = task.dataset.rows("data.train"), task.dataset.rows("data.eval")
        return ready

    def report(self, ready: pb.Ready) -> None:
        self.mailbox.received_bytes.clear()
        self.mailbox.send(SCHEDULER, step=self.state.step, ready=ready)
        self.log.began(self.state.step)
        for warning in () if self._warned else self.task.warnings(self._partner_has_seed):
            log.warning("%s", warning)
        self._warned = True

    def leave(self, reason: str) -> None:
        self.log.interrupted(reason)
        prometheus.INTERRUPTIONS.labels(self.mailbox.name).inc()
        self.mailbox.send(SCHEDULER, broken=pb.Broken(reason=reason))
        if self._is_built:
            self.stage.discard()

    def next_command(self) -> pb.Frame:
        frame, status = self.mailbox.next_frame(SCHEDULER), self.mailbox.status
        command = frames.kind(frame)
        frames.expect(frame, SCHEDULER, command, self.state.step + (command == "train"))
        status.activity, status.step = frames.ACTIVITIES.get(command, status.activity), self.state.step
        if command != "train":
            self.draws = {}
        return frame

    def forward_and_backward(self, step: int, command: pb.Train) -> tuple[pb.Vote, Gradients]:
        dataset, cell, stage = self.task.dataset, self.state.cell, self._scaled()
        if dataset and not dataset.rows("data.train"):
            raise ProtocolError(SCHEDULER, "a training step for a job that has none")
        self._gate.before_step(step, command.total_steps)
        if not step <= command.batch < 2**63:
            raise ProtocolError(SCHEDULER, f"batch {command.batch} for step {step}")
        if self.task.config.privacy.dp:
            vote, bound = self._train_with_dp(step)
        else:
            vote, bound = self._flow.train(step, command.batch, stage), None
        vote.score.stop = self.control.stop.is_set()
        vote.score.wants_checkpoint = self._gate.wants_checkpoint(step)
        gradients = Gradients(stage.squared_norms(self.task.party.clip_group), cell.scale, bound)
        vote.overflowed, vote.loss_scale, vote.scale_is_fixed = stage.overflowed, cell.scale, cell.is_fixed
        return vote, gradients

    def vote_and_update(self, step: int, command: pb.Train, vote: pb.Vote, gradients: Gradients) -> None:
        mailbox, state = self.mailbox, self.state
        vote.squared_norms.update(gradients.squared_norms)
        spans = mailbox.stopwatch.take()
        if not self.task.config.privacy.dp:  # Bytes and times would tell of the batch.
            vote.received_bytes.update(mailbox.received_bytes)
            _add_times(vote, spans, command.trace)
        mailbox.received_bytes.clear()
        mailbox.send(SCHEDULER, step=step, vote=vote)
        _publish(vote, mailbox.name)
        decision = mailbox.receive(SCHEDULER, "decision", step)
        if decision.apply:
            with mailbox.stopwatch.span("compute", "update"):
                self.stage.apply(self._update(decision, gradients))
            state.updates += 1
        else:
            self.stage.discard()
        state.cell.update(decision.apply, vote.overflowed)
        state.step = step
        if command.total_steps:
            mailbox.status.total_steps = command.total_steps
        self.log.stepped(step, command.total_steps)

    def evaluate(self, command: pb.Evaluate) -> pb.Score:
        task, step, first = self.task, self.state.step, command.first
        routes = self.mailbox.topology.routes_through(task.party.name)
        batches = {number: range(first, first + command.counts.get(number, 0)) for number in routes}
        longest = max(batches.values(), key=len)
        rows = task.dataset.rows("data.eval") if task.dataset else 0
        available = batches_in(rows, task.config.train.evaluation_size) if task.party.reads else 2**32
        if longest and longest.stop > min(first + frames.MAX_EVAL_BATCHES, available):
            raise ProtocolError(SCHEDULER, f"an evaluation of the micro-batches {first} to {longest.stop}")
        self._gate.before_evaluation(step)
        if not first:
            self.metrics.clear()
        # An interruption leaves them exchanged, but is always followed by a load.
        self.stage.swap_averages(latest=command.validation)
        score = self._flow.evaluate(step, self._scaled(), batches, self.metrics)
        # Read before the stage's last call. When a rank dies, torchrun signals the rest, and that call then fails.
        score.stop = self.control.stop.is_set()
        self.stage.swap_averages(latest=command.validation)
        score.wants_checkpoint = self._gate.wants_checkpoint(step)
        score.metrics.update(self.metrics.figures() if longest and longest.stop == available else {})
        return score

    def save(self) -> None:
        self.answer(saved=pb.Saved(digest=self.state.save()))
        return_freed_memory()

    def release(self, command: pb.Release) -> None:
        if not re.fullmatch(_ID, command.branch) or max(command.keep, default=0) >= 2**63:
            raise ProtocolError(SCHEDULER, "a branch or a step that is none")
        keep = set(command.keep)
        lineage.serve(self.state.folder, command.branch, max(keep, default=0))
        released = self.state.release(keep)
        if keep:
            self.mailbox.status.checkpoint = max(keep)
        self.log.committed(self.state.step, keep)
        if command.last:
            self._gate.end(self.state.step)
        self.answer(released=released)

    def generate(self) -> None:
        step, base = self.state.step, self.state.folder / BASE
        generation.Generator(self.task, self.stage, self.mailbox, self._defences, step, base).take_part()

    def _train_with_dp(self, step: int) -> tuple[pb.Vote, float]:
        """The vote has no loss, and only the count of records that was to be expected. Also returns the bound."""
        draws, self.draws = self.draws, {}
        if not draws:
            raise ProtocolError(SCHEDULER, "a training step that the budget of privacy.dp has not covered")
        self.dp_flow.train(step, draws)
        draw, vote = next(iter(draws.values())), pb.Vote()
        if self.task.party.reads == "labels":
            vote.score.loss_sum, vote.score.tokens = math.nan, round(draw.expected_records)
            vote.loss_weight = min(1.0, draw.expected_records / draw.divisor)
        return vote, draw.bound

    def answer(self, **body: Any) -> None:
        self.mailbox.send(SCHEDULER, step=self.state.step, **body)
        # The next vote accounts for the time and the bytes of its own step, and of what followed the last.
        self.mailbox.stopwatch.take()
        self.mailbox.received_bytes.clear()

    def _source(self, step: int, begin: pb.Begin) -> int | None:
        """The checkpoint to load. None stands for the first weights."""
        if self.task.party.owner in begin.behind:
            return begin.own_step if begin.HasField("own_step") else None
        return step if begin.restore else None

    def _update(self, decision: pb.Decision, gradients: Gradients) -> Update:
        rescale = decision.rescale if decision.HasField("rescale") else 1.0
        clips = {group: decision.clip_factors.get(group, math.nan) for group in self.task.topology.clip_groups}
        in_range = (
            0 <= decision.lr < math.inf and 0 <= rescale < math.inf and all(0 <= clip <= 1 for clip in clips.values())
        )
        if not (in_range and gradients.are_finite and decision.update == self.state.updates + 1):
            raise ProtocolError(SCHEDULER, "a decision that this party cannot apply")
        factors = {group: clip * rescale / gradients.scale for group, clip in clips.items()}
        return Update(decision.update, decision.lr, factors)

    def _scaled(self) -> ScaledStage:
        return ScaledStage(self.stage, self.state.cell.scale, self.mailbox.stopwatch, self._turn)

    def _compare_data(self, step: int) -> bool:
        """With the other end of this party's tie, which must read the same rows. Returns whether that has a seed."""
        task, name = self.task, self.task.party.name
        tie = next((route.tie for route in task.topology.routes if route.tie and name in route.tie), None)
        if task.dataset is None or tie is None:
            return False
        (partner,) = set(tie) - {name}
        # A digest of labels alone could be undone by trying, and the partner has no use for it.
        state = {key: value for key, value in task.dataset.data_state().items() if key not in LABELS.values()}
        ours = pb.DataState(values=state, private_seed=task.spec.local.seed is not None)
        self.mailbox.send(partner, step=step, data_state=ours)
        theirs = self.mailbox.receive(partner, "data_state", step)
        if key := first_difference(task.dataset.data_state(), theirs.values):
            raise InputError(
                f"the {tie.reader} and the {tie.holder} differ on {wording_of(key)};"
                " give both the same rows, in the same order",
                public=True,
            )
        return theirs.private_seed


def _lineage_of(folder: Path) -> pb.Lineage:
    own = lineage.read(folder)
    copied = not own.place.is_same(lineage.Place.of(folder))
    return pb.Lineage(copied=copied, **own.model_dump(include={"branch", "committed", "restored", "fetched"}))


def _publish(vote: pb.Vote, name: str) -> None:
    prometheus.LOSS_SCALE.labels(name).set(vote.loss_scale)
    for peer, count in vote.received_bytes.items():
        prometheus.RECEIVED_BYTES.labels(name, peer).inc(count)
    for activity, seconds in vote.seconds.items():
        prometheus.SPENT_SECONDS.labels(name, activity).inc(max(seconds, 0))


def _add_times(vote: pb.Vote, spans: list[Span], trace: bool) -> None:
    for span in spans:
        vote.seconds[span.kind] += span.seconds
    if trace:
        vote.spans.extend(pb.Span(**span._asdict()) for span in spans[: frames.MAX_SPANS])

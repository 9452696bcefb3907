"""A party: joins a quorum, then does what the scheduler asks until the run or the quorum ends."""

import logging
import math
import re
from collections.abc import Callable
from pathlib import Path

from splitfl.core import prometheus
from splitfl.core.control import Control
from splitfl.core.errors import InputError, ProtocolError
from splitfl.core.memory import return_freed_memory
from splitfl.core.stopwatch import Span
from splitfl.data.batches import batches_in
from splitfl.data.files.discovery import cache_folder
from splitfl.engines.stage import Stage, Update
from splitfl.federation.vertical.aligner import Aligner, Shared
from splitfl.federation.vertical.relay import RelayedChannel
from splitfl.job.names import SCHEDULER
from splitfl.job.terms import first_difference, job_terms
from splitfl.privacy.defences import Defences
from splitfl.reporting.site_log import SiteLog
from splitfl.runs.checkpoints import lineage
from splitfl.runtime.party import baseline, generation, owner_records
from splitfl.runtime.party.checkpointer import Checkpointer
from splitfl.runtime.party.flow import Flow
from splitfl.runtime.party.gate import Gate
from splitfl.runtime.party.replica import Replica
from splitfl.runtime.party.scaled import ScaledStage
from splitfl.tasks.metrics import Quality
from splitfl.tasks.task import BASE, Task
from splitfl.transport.mailbox import Finished, Interrupted, Mailbox
from splitfl.transport.wire import frames
from splitfl.transport.wire import splitfl_pb2 as pb

_ID = "[0-9a-f]{1,64}"

log = logging.getLogger(__name__)


class PartyLoop:
    def __init__(
        self,
        task: Task,
        build_stage: Callable[[], Stage],
        state: Checkpointer,
        mailbox: Mailbox,
        control: Control,
        run: Path | None,
        advises: bool = True,
        quality: Quality | None = None,
        gate: Gate | None = None,
    ) -> None:
        """With a read-only `state`, it evaluates a checkpoint on any data, or generates from it.

        One that `advises` warns of what is unwise in the job. A `quality` takes the place of the task's.
        """
        self._task, self._state, self._mailbox, self._control, self._run = task, state, mailbox, control, run
        self._build_stage, self._given_quality, self._gate = build_stage, quality, gate or Gate()
        self._defences = Defences(task.config, state.secret, task.rows_are_vectors)
        self._flow = Flow(task, mailbox, self._defences)
        self._log = SiteLog(task.party.name)
        self._warned = state.read_only or not advises
        has_own_rows = bool(task.topology.row_owner(task.party.name)) and not state.read_only
        self._has_copies = has_own_rows and task.topology.ends_are_common
        self._keeps_records = has_own_rows and task.party.reads == "labels"
        self._shared: Shared = {}
        self._aligner: Aligner | None = None
        if run and task.ids:
            self._aligner = Aligner(task.topology, task.party.name, task.ids, cache_folder(task.config, run))
        else:
            self._prepare()

    def run(self) -> Finished:
        try:
            while True:
                try:
                    self._join()
                    with self._control.training(not self._state.read_only):
                        self._serve()
                except Interrupted as why:
                    self._log.interrupted(str(why))
                    prometheus.INTERRUPTIONS.labels(self._mailbox.name).inc()
                    self._mailbox.send(SCHEDULER, broken=pb.Broken(reason=str(why)))
                    if self._shared or not self._aligner:
                        self._stage.discard()
        except Finished as finished:
            for peer in self._mailbox.peers:
                self._mailbox.send(peer, bye=pb.Empty())
            return finished

    def _serve(self) -> None:
        mailbox, state = self._mailbox, self._state
        while True:
            frame = mailbox.next_frame(SCHEDULER)
            command = frames.kind(frame)
            frames.expect(frame, SCHEDULER, command, state.step + (command == "train"))
            mailbox.status.activity, mailbox.status.step = (
                frames.ACTIVITIES.get(command, mailbox.status.activity),
                state.step,
            )
            match command, state.read_only:
                case "train", False:
                    self._train(frame.step, frame.train)
                case "average", False if self._replica:
                    self._replica.average(frame.average)
                    mailbox.send(SCHEDULER, step=state.step, averaged=pb.Empty())
                case "owner_update", False if self._keeps_records:
                    owner_records.keep(state.folder, frame.owner_update, self._log)
                case "evaluate", _:
                    self._evaluate(frame.evaluate)
                case "compare", False if self._run and self._shared and self._task.party.reads == "labels":
                    found = baseline.compare(
                        self._task, self._shared, self._run, state.updates, self._quality, self._control.stop
                    )
                    mailbox.send(SCHEDULER, step=state.step, comparison=found)
                case "save", False:
                    mailbox.send(SCHEDULER, step=state.step, saved=pb.Saved(digest=state.save()))
                    return_freed_memory()
                case "release", False:
                    self._release(frame.release)
                case "generate", True:
                    text = generation.Pass(
                        self._task, self._stage, mailbox, self._defences, state.step, state.folder / BASE
                    )
                    text.take_part(frame.generate)
                case _:
                    raise ProtocolError(SCHEDULER, f"{command}, which this {mailbox.name} was not started for")
            if command not in (
                "train",
                "average",
                "owner_update",
            ):  # The next vote accounts for what followed the last.
                mailbox.stopwatch.take()
                mailbox.received_bytes.clear()

    def _train(self, step: int, command: pb.Train) -> None:
        mailbox, state, dataset = self._mailbox, self._state, self._task.dataset
        if dataset and not dataset.rows("data.train"):
            raise ProtocolError(SCHEDULER, "a training step for a job that has none")
        self._gate.before_step(step, command.total_steps)
        if not step <= command.batch < 2**63:
            raise ProtocolError(SCHEDULER, f"batch {command.batch} for step {step}")
        vote = self._flow.train(step, command.batch, stage := self._scaled())
        vote.score.stop = self._control.stop.is_set()
        vote.score.wants_checkpoint = self._gate.wants_checkpoint(step)
        squared_norms, scale = stage.squared_norms(self._task.party.clip_group), state.cell.scale
        if self._replica and self._replica.adds_gradients:
            self._replica.add_gradients(scale, sound := math.isfinite(sum(squared_norms.values())))
            squared_norms, scale = self._stage.squared_norms(1.0) if sound else squared_norms, 1.0
        vote.squared_norms.update(squared_norms)
        vote.overflowed, vote.loss_scale, vote.scale_is_fixed = stage.overflowed, state.cell.scale, state.cell.is_fixed
        vote.received_bytes.update(mailbox.received_bytes)
        mailbox.received_bytes.clear()
        _add_times(vote, mailbox.stopwatch.take(), command.trace)
        mailbox.send(SCHEDULER, step=step, vote=vote)
        _publish(vote, mailbox.name)
        decision = mailbox.receive(SCHEDULER, "decision", step)
        if decision.apply:
            with mailbox.stopwatch.span("compute", "update"):
                self._stage.apply(self._update(decision, sum(squared_norms.values()), scale))
            state.updates += 1
        else:
            self._stage.discard()
        state.cell.update(decision.apply, vote.overflowed)
        state.step = step
        if command.total_steps:
            mailbox.status.total_steps = command.total_steps
        self._log.stepped(step, command.total_steps)

    def _update(self, decision: pb.Decision, squared_norm: float, scale: float) -> Update:
        """`scale` is the loss scale that the gradients carry."""
        rescale = decision.rescale if decision.HasField("rescale") else 1.0
        clips = {group: decision.clip_factors.get(group, math.nan) for group in self._task.topology.clip_groups}
        in_range = (
            0 <= decision.lr < math.inf and 0 <= rescale < math.inf and all(0 <= clip <= 1 for clip in clips.values())
        )
        if not (in_range and math.isfinite(squared_norm) and decision.update == self._state.updates + 1):
            raise ProtocolError(SCHEDULER, "a decision that this party cannot apply")
        factors = {group: clip * rescale / scale for group, clip in clips.items()}
        return Update(decision.update, decision.lr, factors)

    def _evaluate(self, command: pb.Evaluate) -> None:
        task, step, first = self._task, self._state.step, command.first
        routes = self._mailbox.topology.routes_through(task.party.name)
        batches = {number: range(first, first + command.counts.get(number, 0)) for number in routes}
        longest = max(batches.values(), key=len)
        rows = task.dataset.rows("data.eval") if task.dataset else 0
        available = batches_in(rows, task.config.train.evaluation_size) if task.party.reads else 2**32
        if longest and longest.stop > min(first + frames.MAX_EVAL_BATCHES, available):
            raise ProtocolError(SCHEDULER, f"an evaluation of the micro-batches {first} to {longest.stop}")
        self._gate.before_evaluation(step)
        if not first:
            self._quality.clear()
        # An interruption leaves them exchanged, but is always followed by a load.
        self._stage.swap_averages()
        score = self._flow.evaluate(step, self._scaled(), batches, self._quality)
        # Read before the stage's last call. When a rank dies, torchrun signals the rest, and that call then fails.
        score.stop = self._control.stop.is_set()
        self._stage.swap_averages()
        score.wants_checkpoint = self._gate.wants_checkpoint(step)
        score.quality.update(self._quality.figures() if longest and longest.stop == available else {})
        self._mailbox.send(SCHEDULER, step=step, score=score)

    def _scaled(self) -> ScaledStage:
        return ScaledStage(self._stage, self._state.cell.scale, self._mailbox.stopwatch)

    def _release(self, command: pb.Release) -> None:
        if not re.fullmatch(_ID, command.branch) or max(command.keep, default=0) >= 2**63:
            raise ProtocolError(SCHEDULER, "a branch or a step that is none")
        keep = set(command.keep)
        lineage.serve(self._state.folder, command.branch, max(keep, default=0))
        released = self._state.release(keep)
        if keep:
            self._mailbox.status.checkpoint = max(keep)
        self._log.committed(self._state.step, keep)
        if command.last:
            self._gate.end(self._state.step)
        self._mailbox.send(SCHEDULER, step=self._state.step, released=released)

    def _join(self) -> None:
        mailbox, task, state = self._mailbox, self._task, self._state
        mailbox.await_links(invited=True)
        mailbox.quorum_id, mailbox.invitation = mailbox.invitation, 0
        held = [pb.Held(**part._asdict()) for part in state.held()]
        terms = job_terms(task.config, resolved=True)
        mailbox.send(SCHEDULER, join=pb.Join(terms=terms, checkpoints=held, lineage=_lineage_of(state.folder)))

        frame = mailbox.next_frame(SCHEDULER)
        begin = frames.expect(frame, SCHEDULER, "begin", frame.step if frame.begin.restore else 0).begin
        source = frame.step if begin.restore else None
        if task.party.owner in begin.behind:
            source = begin.own_step if begin.HasField("own_step") else None
        if (source is not None or state.read_only) and not any(part.step == source for part in held):
            raise ProtocolError(SCHEDULER, f"step {frame.step} to begin from, which this party does not hold")
        if not re.fullmatch(_ID, begin.run_id):
            raise ProtocolError(SCHEDULER, "a run id that is none")
        state.run_id = mailbox.status.run_id = begin.run_id
        mailbox.status.activity = frames.ACTIVITIES["begin"]
        self._gate.begin(frame.step)
        self._align()
        partner_has_seed = self._compare_data(frame.step)
        if source is None:
            state.start()
        else:
            state.restore(source)
        return_freed_memory()
        if task.party.owner in begin.behind:
            state.step, state.updates = frame.step, begin.updates
        if self._replica:
            self._replica.join(begin)
        if self._keeps_records and task.party.owner in begin.behind:
            owner_records.rewind(state.folder, begin.last_step, evaluated=True)
        elif self._keeps_records:
            owner_records.rewind(state.folder, frame.step, begin.evaluated)
        mailbox.received_bytes.clear()
        sizes = [(math.prod(p.shape), p.trained) for p in task.plan.parameters.values() if not p.buffer]
        ready = pb.Ready(parameters=sum(size for size, _ in sizes), trained=sum(size * on for size, on in sizes))
        ready.has_new_eval_rows = state.has_new_eval_rows
        ready.averages = bool(self._replica and self._replica.averaged)
        if task.dataset:
            ready.train_rows, ready.eval_rows = task.dataset.rows("data.train"), task.dataset.rows("data.eval")
        mailbox.send(SCHEDULER, step=state.step, ready=ready)
        self._log.began(state.step)
        for warning in () if self._warned else task.warnings(partner_has_seed):
            log.warning("%s", warning)
        self._warned = True

    def _align(self) -> None:
        """By columns, the model's shape follows from the shared rows, so it is built once those are known."""
        shared = self._aligner.align(RelayedChannel(self._mailbox)) if self._aligner else {}
        if any(key not in self._shared or (rows != self._shared[key]).any() for key, rows in shared.items()):
            self._task.keep_rows(shared)
            self._prepare()
            self._shared = shared

    def _prepare(self) -> None:
        task, self._stage = self._task, self._build_stage()
        self._state.attach(self._stage)
        self._quality = self._given_quality or task.quality()
        self._replica = Replica(task, self._stage, self._mailbox) if self._has_copies else None
        for note in () if self._state.read_only else task.data_notes():
            log.info("%s", note)
        for warning in task.data_warnings():
            log.warning("%s", warning)

    def _compare_data(self, step: int) -> bool:
        """With the other end of this party's tie, which must read the same rows. Returns whether that has a seed."""
        task, name = self._task, self._task.party.name
        tie = next((route.tie for route in task.topology.routes if route.tie and name in route.tie), None)
        if task.dataset is None or tie is None:
            return False
        (partner,) = set(tie) - {name}
        # A digest of labels alone could be undone by trying, and the partner has no use for it.
        terms = {key: value for key, value in task.dataset.terms().items() if not key.endswith("(labels)")}
        ours = pb.DataTerms(terms=terms, private_seed=task.plan.local.seed is not None)
        self._mailbox.send(partner, step=step, data_terms=ours)
        theirs = self._mailbox.receive(partner, "data_terms", step)
        if key := first_difference(task.dataset.terms(), theirs.terms):
            raise InputError(
                f"the {tie.reader} and the {tie.holder} differ on {key}; give both the same rows, in the same order",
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
    vote.spans.extend(pb.Span(**span._asdict()) for span in spans[: frames.MAX_SPANS * trace])

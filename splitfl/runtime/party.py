"""A party: joins a generation, then does what the scheduler asks until the run or the generation ends."""

import logging
import math
import re
from pathlib import Path

from splitfl.checkpoint.record import Damaged
from splitfl.checkpoint.store import Progress, Store
from splitfl.config import saved
from splitfl.config.schema import Config
from splitfl.config.terms import first_difference, job_terms
from splitfl.data.batches import batches_in
from splitfl.engines.stage import Update, build_stage
from splitfl.errors import InputError, ProtocolError
from splitfl.roles import EMBEDDING, HEAD, PARTIES, SCHEDULER, Role
from splitfl.runtime import flows
from splitfl.runtime.control import Control
from splitfl.runtime.loss_scale import LossScaleCell
from splitfl.runtime.outfit import Outfit
from splitfl.runtime.scaled import ScaledStage
from splitfl.transport.mailbox import Finished, Interrupted, Mailbox
from splitfl.wire import frames
from splitfl.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


class Party:
    def __init__(self, config: Config, run: Path, mailbox: Mailbox, control: Control, read_only: bool = False) -> None:
        """A `read_only` party evaluates a checkpoint, on data that need not be the run's."""
        self._role = mailbox.role
        self._mailbox = mailbox
        self._control = control
        self._read_only = read_only
        self._outfit = Outfit(config, self._role, run)
        self._stage = build_stage(self._outfit.plan)
        self._store = Store(run / self._role)
        self._damaged: set[int] = set()
        self._cell = LossScaleCell(self._outfit.plan.site)
        self._run_id = ""
        self._step = self._updates = 0

    def run(self) -> Finished:
        try:
            while True:
                try:
                    self._join()
                    with self._control.training():
                        self._obey()
                except Interrupted as why:
                    log.info("Interrupted: %s.", why)
                    self._mailbox.send(SCHEDULER, broken=pb.Broken(reason=str(why)))
                    self._stage.discard()
        except Finished as finished:
            self._mailbox.send(SCHEDULER, bye=pb.Empty())
            return finished

    def _obey(self) -> None:
        while True:
            frame = self._mailbox.next_frame(SCHEDULER)
            command = frames.kind(frame)
            frames.expect(frame, SCHEDULER, command, self._step + (command == "train"))
            self._mailbox.status.activity = frames.ACTIVITIES.get(command, "")
            self._mailbox.status.step = self._step
            match command:
                case "train":
                    self._train(frame.step)
                case "evaluate":
                    self._evaluate(range(frame.evaluate.first, frame.evaluate.first + frame.evaluate.count))
                case "save":
                    self._save()
                case "release":
                    self._release(set(frame.release.keep))
                case _:
                    raise ProtocolError(SCHEDULER, f"{command} in place of a command")

    def _train(self, step: int) -> None:
        if self._read_only or (self._outfit.feed and not self._outfit.feed.rows("data.train")):
            raise ProtocolError(SCHEDULER, "a training step for a job that has none")
        work = self._work(step)
        self._mailbox.received_bytes.clear()
        score = flows.TRAIN[self._role](work)
        score.stop = self._control.stop.is_set()
        squared_norms = work.stage.squared_norms(self._role)
        vote = pb.Vote(
            squared_norms=squared_norms,
            overflowed=work.stage.overflowed,
            loss_scale=self._cell.scale,
            received_bytes=self._mailbox.received_bytes,
            score=score,
        )
        self._mailbox.send(SCHEDULER, step=step, vote=vote)
        decision = self._mailbox.receive(SCHEDULER, "decision", step)
        if decision.apply:
            self._stage.apply(self._update(decision, sum(squared_norms.values())))
            self._updates += 1
        else:
            self._stage.discard()
        self._cell.update(decision.apply, vote.overflowed)
        self._step = step

    def _update(self, decision: pb.Decision, squared_norm: float) -> Update:
        clips = {group: decision.clip_factors.get(group, math.nan) for group in PARTIES}
        in_range = 0 <= decision.lr < math.inf and all(0 <= clip <= 1 for clip in clips.values())
        if not (in_range and math.isfinite(squared_norm) and decision.update == self._updates + 1):
            raise ProtocolError(SCHEDULER, "a decision that this party cannot apply")
        return Update(decision.update, decision.lr, {group: clip / self._cell.scale for group, clip in clips.items()})

    def _evaluate(self, stretch: range) -> None:
        feed, size = self._outfit.feed, self._outfit.config.train.evaluation_size
        if stretch.stop > min(
            stretch.start + frames.MAX_STRETCH, batches_in(feed.rows("data.eval"), size) if feed else 2**32
        ):
            raise ProtocolError(SCHEDULER, f"an evaluation of the micro-batches {stretch.start} to {stretch.stop}")
        score = flows.EVALUATE[self._role](self._work(self._step), stretch)
        score.stop = self._control.stop.is_set()
        self._mailbox.send(SCHEDULER, step=self._step, score=score)

    def _work(self, step: int) -> flows.Work:
        outfit = self._outfit
        stage = ScaledStage(self._stage, self._cell.scale)
        return flows.Work(outfit.config, outfit.plan.model.hidden_size, self._mailbox, stage, step, outfit.feed)

    def _save(self) -> None:
        progress = Progress(
            run_id=self._run_id,
            step=self._step,
            updates=self._updates,
            loss_scale=self._cell.stored_scale,
            good_steps=self._cell.good_steps,
            data_terms=self._outfit.feed.terms() if self._outfit.feed else {},
        )
        digest = self._store.save(progress, *self._stage.state())
        self._damaged.discard(self._step)
        self._mailbox.send(SCHEDULER, step=self._step, saved=pb.Saved(digest=digest))

    def _release(self, keep: set[int]) -> None:
        self._store.release(keep)
        if keep:
            self._mailbox.status.checkpoint = max(keep)
        saved.save(self._outfit.config, self._store.folder)
        self._mailbox.send(SCHEDULER, step=self._step, released=pb.Empty())

    def _join(self) -> None:
        mailbox, feed = self._mailbox, self._outfit.feed
        mailbox.await_links(invited=True)
        mailbox.generation, mailbox.invitation = mailbox.invitation, 0
        held = [pb.Held(**part._asdict()) for part in self._store.held() if part.step not in self._damaged]
        mailbox.send(SCHEDULER, join=pb.Join(terms=job_terms(self._outfit.config), checkpoints=held))

        frame = mailbox.next_frame(SCHEDULER)
        begin = frames.expect(frame, SCHEDULER, "begin", frame.step if frame.begin.restore else 0).begin
        if begin.restore and not any(part.step == frame.step for part in held):
            raise ProtocolError(SCHEDULER, f"step {frame.step} to begin from, which this party does not hold")
        if not re.fullmatch("[0-9a-f]{1,64}", begin.run_id):
            raise ProtocolError(SCHEDULER, "a run id that is none")
        self._run_id, self._step = begin.run_id, frame.step
        mailbox.status.run_id, mailbox.status.activity = begin.run_id, frames.ACTIVITIES["begin"]
        self._compare_data()
        if begin.restore:
            self._restore()
        else:
            self._stage.load(self._outfit.first_weights(), {})
            self._cell, self._updates = LossScaleCell(self._outfit.plan.site), 0
        ready = pb.Ready(parameters=sum(math.prod(p.shape) for p in self._outfit.plan.parameters.values()))
        if feed and self._role == HEAD:
            ready.train_rows, ready.eval_rows = feed.rows("data.train"), feed.rows("data.eval")
        mailbox.send(SCHEDULER, step=self._step, ready=ready)

    def _compare_data(self) -> None:
        if self._outfit.feed is None:
            return
        other: Role = HEAD if self._role == EMBEDDING else EMBEDDING
        ours = pb.DataTerms(terms=self._outfit.feed.terms(), private_seed=self._outfit.plan.site.seed is not None)
        self._mailbox.send(other, step=self._step, data_terms=ours)
        theirs = self._mailbox.receive(other, "data_terms", self._step)
        if key := first_difference(self._outfit.feed.terms(), theirs.terms):
            raise InputError(
                f"the embedding and the head differ on {key}; give both the same files and the same tokenizer",
                public=True,
            )
        if self._role == EMBEDDING and ours.private_seed and not theirs.private_seed:
            log.warning("The head holds the word table, so set parties.head.seed too, or the provider can compute it.")

    def _restore(self) -> None:
        step, feed = self._step, self._outfit.feed
        try:
            progress = self._store.progress(step)
            if feed and not self._read_only and (key := first_difference(feed.terms(), progress.data_terms)):
                raise InputError(
                    f"this run was started with another {key}, or another tokenizer;"
                    " restore that to continue it, or choose another --out",
                    public=True,
                )
            self._stage.load({}, {})  # Frees the old state before the new is read.
            self._stage.load(self._store.weights(step), {} if self._read_only else self._store.optimizer(step))
        except Damaged as damage:
            log.warning("%s", damage)
            self._damaged.add(step)
            raise Interrupted(f"the {self._role}'s checkpoint of step {step} is damaged") from None
        self._cell = LossScaleCell(self._outfit.plan.site, progress.loss_scale, progress.good_steps)
        self._updates = progress.updates

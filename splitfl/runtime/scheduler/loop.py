"""The scheduler: gathers the parties, then runs steps, evaluations and checkpoints. It sees scalars only."""

import functools
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from splitfl.core import prometheus
from splitfl.core.control import Control
from splitfl.core.errors import RunError
from splitfl.job import saved
from splitfl.job.load import Settings, override
from splitfl.job.names import PROVIDER, SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.terms import Terms, agree, first_difference, job_terms, model_settings
from splitfl.privacy.exposure import has_small_sums
from splitfl.reporting import comparison, metrics
from splitfl.reporting.records import EvalRecord, StepRecord, Summary
from splitfl.reporting.reporter import Reporter
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runtime.scheduler import length
from splitfl.runtime.scheduler.commits import CommitLog
from splitfl.runtime.scheduler.decisions import (
    decide,
    idle_warning,
    is_due,
    is_out_of_patience,
    total_steps,
    unrecoverable_overflows,
    weigh,
)
from splitfl.runtime.scheduler.quorum import Quorum
from splitfl.runtime.scheduler.sums import SumLog
from splitfl.tasks.registry import unit_of
from splitfl.transport.mailbox import Interrupted, Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

# A run stops after this many steps in a row that overflow where no scale is left to lower.
MAX_UNRECOVERABLE_STEPS = 10
_FAREWELL_SECONDS = 30.0
_MIRROR_POLL_SECONDS = 0.3

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        config: Config,
        run: Path,
        commits: CommitLog,
        mailbox: Mailbox,
        control: Control,
        reporter: Reporter,
        kept: Settings | None = None,
    ) -> None:
        """`kept` are the run's earlier values of the keys that `config` leaves pending."""
        self._config, self._kept = config, kept or {}
        self._terms = job_terms(config)
        self._run = run
        self._control = control
        self._reporter = reporter
        self._quorum = Quorum(mailbox, config, control.stop)
        self._status = mailbox.status
        self._commits = commits
        has_sums = mailbox.topology.row_owners and mailbox.topology.ends_are_common
        self._sums = SumLog(run, commits.manifest.run_id) if has_sums else None
        self._step = self._updates = self._total = self._unrecoverable = 0
        self._publish()

    def run(self) -> Summary:
        commits = self._commits
        if commits.last and commits.manifest.finishing and not first_difference(self._terms, commits.manifest.job):
            # The last scheduler died while it dismissed the parties, so some of them have gone for good.
            self._step = self._total = commits.last.step
            self._reporter.unit = unit_of(override(self._config, model_settings(commits.manifest.job)))
            return self._finish()
        while True:
            try:
                self._begin()
                with self._control.training():
                    if not (change := self._train()):
                        self._compare()
                        self._await_mirrors()
                        return self._finish()
                self._reporter.interruption = change
                log.info("At step %d, %s.", self._step, change)
            except Interrupted as why:
                self._reporter.interruption = str(why)
                prometheus.INTERRUPTIONS.labels(SCHEDULER).inc()
                log.warning("Interrupted: %s. All return to the last checkpoint once they are connected.", why)

    def _train(self) -> str | None:
        """To the end of the run, or until owners come or go, which it then describes."""
        train, commits = self._config.train, self._commits
        while True:
            self._publish()
            step = self._step
            stored = commits.last if commits.last and commits.last.step == step else None
            due = step == 0 or step >= self._total or is_due(step, train.eval_every)
            evaluation = self._evaluate() if due and not (stored and stored.evaluated) else None
            if step < self._total and is_out_of_patience(self._reporter.eval_losses, train.early_stopping):
                log.info(
                    "Stopping early: %d evaluations in a row were no better (train.early_stopping)."
                    " To train on, add --set train.early_stopping=0.",
                    train.early_stopping,
                )
                self._total = step
            stopping = self._control.stop.is_set()
            change = None if stopping or step >= self._total else self._change_of_owners()
            ends = stopping or bool(change) or step >= self._total
            regular = ends or (step > 0 and (self._quorum.wants_checkpoint or is_due(step, train.checkpoint_every)))
            self._checkpoint(stored, regular, evaluation)
            if change:
                self._quorum.dismiss_leaving(step)
            if ends:
                return change
            self._take_step(step + 1)

    def _evaluate(self) -> EvalRecord | None:
        size = self._config.train.evaluation_size
        if not (scores := self._quorum.evaluate(self._step, size)):
            return None
        self._record(evaluation := EvalRecord.of(self._step, self._quorum.topology, scores, self._reporter.unit))
        return evaluation

    def _compare(self) -> None:
        """When a tabular run by columns has ended, with the model that the labels' owner would have alone."""
        quorum, step, topology = self._quorum, self._step, self._quorum.topology
        has_both = topology.partners and topology.routes[0].tie and self._config.model.is_tabular and quorum.evaluates
        if not (has_both and 0 < self._total <= step) or comparison.read(self._run, step):
            return
        if scores := quorum.evaluate(step, self._config.train.evaluation_size):
            self._reporter.compared(step, topology, scores, quorum.compare(step))

    def _record(self, record: StepRecord | EvalRecord) -> None:
        self._reporter.add(record)
        self._quorum.inform(self._step, lambda owner: pb.OwnerUpdate(line=metrics.line(record.seen_by(owner))))

    def _change_of_owners(self) -> str | None:
        changes = [f"{owner} joins" for owner in self._quorum.attendance.arrivals()]
        return ", and ".join([*changes, *(f"{owner} leaves" for owner in sorted(self._quorum.leaving))]) or None

    def _take_step(self, step: int) -> None:
        began = time.perf_counter()
        batch = self._sums.take_batch(step) if self._sums else step
        votes = self._quorum.train(step, batch, self._total, self._reporter.tracing)
        topology, federation = self._quorum.topology, self._config.federation
        weighed, rescales = weigh(topology, federation.ends, votes)
        decision, norm = decide(weighed, topology.clip_groups, self._config.optimizer, self._updates)
        self._quorum.decide(step, decision, rescales)
        if topology.ends_are_common and (federation.ends == "shared" or federation.averages_at(step)):
            self._quorum.average(step)
        self._step, self._updates = step, self._updates + decision.apply
        self._record(StepRecord.of(step, topology, votes, decision, norm, time.perf_counter() - began))
        self._reporter.trace(step, votes)
        self._watch_overflows(votes, decision)

    def _checkpoint(self, stored: Commit | None, regular: bool, evaluation: EvalRecord | None) -> None:
        loss = evaluation.loss if evaluation else None
        is_best = loss is not None and self._commits.would_be_best(loss)
        has_newcomers = stored and not stored.digests.keys() >= self._quorum.topology.present.keys()
        if not (regular or is_best or (stored and evaluation) or has_newcomers):
            return
        digests = self._quorum.save(self._step, stored.digests if stored else {})
        commit = Commit(
            step=self._step,
            updates=self._updates,
            digests=digests,
            earlier=self._commits.left_behind(digests),
            regular=regular or bool(stored and stored.regular),
            evaluated=bool(evaluation or (stored and stored.evaluated)),
            eval_loss=stored.eval_loss if stored and not evaluation else loss,
            averaged=stored.averaged if stored else self._config.federation.averages_at(self._step),
        )
        self._reporter.sync()
        self._commits.commit(commit, self._config.train.keep_checkpoints)
        self._release()

    def _release(self) -> bool:
        """True if the mirrors, where there are any, have every checkpoint."""
        commits = self._commits
        self._quorum.inform(
            self._step, lambda owner: pb.OwnerUpdate(manifest=commits.manifest.seen_by(owner).model_dump_json())
        )
        is_last = self._step >= self._total
        return commits.mirrored(self._quorum.release(self._step, commits.manifest.branch.id, commits.steps_of, is_last))

    def _await_mirrors(self) -> None:
        deadline = time.monotonic() + self._config.timeouts.wait
        while not self._release():
            if time.monotonic() > deadline:
                log.warning("A mirror still lacks a checkpoint. The same command, run again, copies it.")
                return
            time.sleep(_MIRROR_POLL_SECONDS)

    def _watch_overflows(self, votes: dict[str, pb.Vote], decision: pb.Decision) -> None:
        culprits = [] if decision.apply else unrecoverable_overflows(votes)
        self._unrecoverable = self._unrecoverable + 1 if culprits else 0
        if self._unrecoverable >= MAX_UNRECOVERABLE_STEPS:
            raise RunError(
                f"the {' and the '.join(culprits)} overflowed in {self._unrecoverable} steps in a row, up to step"
                f" {self._step}, with no loss scale left to lower; lower optimizer.lr, or raise its precision",
                public=True,
            )

    def _publish(self) -> None:
        status, last = self._status, self._commits.last
        status.run_id, status.step = self._commits.manifest.run_id, self._step
        if last:
            status.checkpoint = last.step

    def _begin(self) -> None:
        """Start-up and recovery alike. Nothing in the run is changed until every party is ready."""
        joins = self._quorum.gather(self._commits.holders & set(self._quorum.topology.row_owners))
        self._quorum.admit(joins, self._common_job, self._commits.holders)
        job = self._common_job(joins)
        self._quorum.turn_away(self._commits.stale_owners(joins))
        start = self._commits.starting_point(joins)
        if self._sums:
            self._resume_sums(self._sums, start)
        last_step_of = functools.partial(metrics.last_step_of, self._run, start.step if start else 0)
        self._quorum.begin(self._commits.manifest.run_id, start, self._commits.manifest.rows, last_step_of)
        self._step, self._updates = (start.step, start.updates) if start else (0, 0)
        absent = sorted(self._quorum.topology.absent)
        rows = [self._quorum.train_rows, *(self._commits.manifest.rows.get(owner, 0) for owner in absent)]
        if self._config.origins.pending:
            job = self._settle(joins, max(rows))
        self._total = total_steps(self._config, max(rows))
        self._status.total_steps, self._unrecoverable = min(self._total, 2**63), 0

        has_new_eval_rows = any(self._quorum.ready[head].has_new_eval_rows for head in self._quorum.heads)
        self._commits.open(job, start, self._quorum.rows_by_owner, joins, has_new_eval_rows)
        self._reporter.comparable_from = self._commits.manifest.comparable_from
        saved.save(resolved := override(self._config, model_settings(job)), self._run)
        self._reporter.unit = unit_of(resolved)
        self._reporter.began(
            self._quorum.topology,
            start,
            self._total,
            self._quorum.ready,
            self._quorum.evaluates,
            bool(self._commits.ahead),
        )
        if absent:
            log.warning("The run goes on without %s (federation.min_owners).", ", ".join(absent))
        if warning := idle_warning(self._config.optimizer, self._updates, self._total - self._step):
            log.warning("%s", warning)
        if self._config.train.early_stopping and not (self._quorum.evaluates and self._config.train.eval_every):
            log.warning("train.early_stopping has no effect without held-out data and train.eval_every.")
        self._release()

    def _resume_sums(self, sums: SumLog, start: Commit | None) -> None:
        present = [owner for owner in self._quorum.heads.values() if owner]
        if start and self._config.federation.ends == "averaged":
            refused = sums.give_mean(start, present, has_small_sums(self._config))
            self._quorum.turn_away(refused)
            if refused:
                raise next(iter(refused.values()))
        sums.resume(start.step if start else 0, present)

    def _settle(self, joins: Mapping[str, pb.Join], rows: int) -> Terms:
        """Chooses what the job leaves to the data, and returns the job with it. A provider has no say in that."""
        site_of = self._quorum.topology.site_of
        stated = agree({name: join.terms for name, join in joins.items() if site_of(name) != PROVIDER})
        self._config = length.settled(self._config, stated, rows, self._quorum.evaluates, self._kept)
        self._terms = job_terms(self._config)
        return self._common_job(joins)

    def _common_job(self, joins: Mapping[str, pb.Join]) -> Terms:
        """Refuses parties that have another job, or belong to another run."""
        job = agree({SCHEDULER: self._terms} | {name: join.terms for name, join in joins.items()})
        self._commits.check(job, joins)
        return job

    def _finish(self) -> Summary:
        early, self._status.activity = self._step < self._total, "finishing"
        self._commits.set_finishing(not early)
        self._quorum.finish(self._step, early, min(_FAREWELL_SECONDS, self._config.timeouts.wait))
        self._commits.set_finishing(False)
        return self._reporter.ended(self._step, self._total, self._commits.best, self._commits.last, self._config)

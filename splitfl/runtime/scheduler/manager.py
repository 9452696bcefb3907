"""The scheduler's state, and what it can do. Its loop, in `loop.py`, says when."""

import logging
import time
from collections.abc import Mapping, Sequence

from splitfl.core import prometheus
from splitfl.core.control import Control
from splitfl.core.errors import RunError
from splitfl.job import saved
from splitfl.job.fingerprint import Fingerprint, agree, first_difference, job_fingerprint, model_settings
from splitfl.job.load import Settings, override
from splitfl.job.names import PROVIDER, SCHEDULER
from splitfl.job.schema import Config
from splitfl.reporting.records import EvalRecord, StepRecord, Summary
from splitfl.reporting.reporter import Reporter
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runtime.scheduler import length
from splitfl.runtime.scheduler.commits import CommitLog
from splitfl.runtime.scheduler.decisions import (
    idle_warning,
    is_due,
    is_out_of_patience,
    total_steps,
    unrecoverable_overflows,
)
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.quorum import Quorum
from splitfl.tasks.registry import task_of
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

# A run stops after this many steps in a row that overflow where no scale is left to lower.
MAX_UNRECOVERABLE_STEPS = 10
_FAREWELL_SECONDS = 30.0
_MIRROR_POLL_SECONDS = 0.3

log = logging.getLogger(__name__)


class Manager:
    def __init__(
        self,
        config: Config,
        commits: CommitLog,
        mailbox: Mailbox,
        control: Control,
        reporter: Reporter,
        extensions: Sequence[SchedulerExtension],
        kept: Settings,
    ) -> None:
        """`kept` are the run's earlier values of the keys that `config` leaves pending."""
        self.config, self.commits, self.control, self.reporter = config, commits, control, reporter
        self.extensions, self.quorum = extensions, Quorum(mailbox, config, control.stop, extensions)
        self._fingerprint, self._kept, self._status = job_fingerprint(config), kept, mailbox.status
        self.step = self.updates = self.total = self._unrecoverable = 0
        # This quorum's last one.
        self._evaluation: EvalRecord | None = None
        self.publish()

    @property
    def stored(self) -> Commit | None:
        """The checkpoint of the current step, if one is committed."""
        last = self.commits.last
        return last if last and last.step == self.step else None

    def resumes_finishing(self) -> bool:
        """Whether the last scheduler died while it dismissed the parties, so that some of them have gone for good."""
        last, manifest = self.commits.last, self.commits.manifest
        if not (last and manifest.finishing) or first_difference(self._fingerprint, manifest.job):
            return False
        self.step = self.total = last.step
        self.reporter.unit = task_of(override(self.config, model_settings(manifest.job))).unit
        return True

    def begin(self) -> None:
        """Start-up and recovery alike. Nothing in the run is changed until every party is ready."""
        quorum, commits, reporter = self.quorum, self.commits, self.reporter
        self._evaluation = None
        joins = quorum.gather(commits.holders)
        for extension in self.extensions:
            extension.admit(self, joins)
        job, start = self.common_job(joins), commits.starting_point(joins)
        begins = quorum.begins(commits.manifest.run_id, start)
        for extension in self.extensions:
            extension.before_begin(self, start, begins)
        quorum.begin(start.step if start else 0, begins)
        self.step, self.updates = (start.step, start.updates) if start else (0, 0)
        rows = max([quorum.train_rows, *(commits.manifest.rows.get(site, 0) for site in quorum.topology.absent)])
        if self.config.origins.pending:
            job = self._settle(joins, rows)
        self.total = total_steps(self.config, rows, quorum.validates)
        self._status.total_steps, self._unrecoverable = min(self.total, 2**63), 0

        rows_by_site = {site: quorum.ready[head].train_rows for head, site in quorum.topology.remote_heads.items()}
        has_new_eval_rows = any(quorum.ready[head].has_new_eval_rows for head in quorum.heads)
        commits.open(job, start, rows_by_site, joins, has_new_eval_rows)
        resolved = override(self.config, model_settings(job))
        saved.save(resolved, commits.run)
        reporter.unit, reporter.comparable_from = task_of(resolved).unit, commits.manifest.comparable_from
        reporter.began(quorum.topology, start, self.total, quorum.ready, quorum.evaluates, bool(commits.ahead))
        if warning := idle_warning(self.config.optimizer, self.updates, self.total - self.step):
            log.warning("%s", warning)
        if self.config.train.early_stopping and not (quorum.evaluates and self.config.train.eval_every):
            log.warning("train.early_stopping has no effect without held-out data and train.eval_every.")
        for extension in self.extensions:
            extension.after_begin(self)
        self._release()

    def evaluate_if_due(self) -> EvalRecord | None:
        step, train = self.step, self.config.train
        due = step == 0 or step >= self.total or is_due(step, train.eval_every)
        if not due or (self.stored and self.stored.evaluated):
            return None
        if self._evaluation and self._evaluation.step == step:
            return self._evaluation
        scores = self.quorum.evaluate(step, train.evaluation_size)
        if not scores:
            return None
        self._evaluation = EvalRecord.of(step, self.quorum.topology, scores, self.reporter.unit)
        self.record(self._evaluation)
        return self._evaluation

    def stop_early_if_due(self) -> None:
        patience = self.config.train.early_stopping
        if self.step < self.total and is_out_of_patience(self.reporter.eval_losses, patience):
            log.info(
                "Stopping early: %d evaluations in a row were no better (train.early_stopping)."
                " To train on, add --set train.early_stopping=0.",
                patience,
            )
            self.total = self.step

    def change(self) -> str:
        """Why a new quorum should be formed. Empty if none should."""
        return ", and ".join(change for extension in self.extensions for change in extension.changes())

    def record(self, record: StepRecord | EvalRecord) -> None:
        self.reporter.add(record)
        for extension in self.extensions:
            extension.after_record(self, record)

    def checkpoint_if_due(self, evaluation: EvalRecord | None, is_last: bool) -> None:
        """`is_last`: this quorum takes no further step."""
        step, stored, train = self.step, self.stored, self.config.train
        regular = is_last or (step > 0 and (self.quorum.wants_checkpoint or is_due(step, train.checkpoint_every)))
        loss = evaluation.loss if evaluation else None
        is_best = loss is not None and self.commits.would_be_best(loss)
        has_newcomers = stored and not stored.digests.keys() >= self.quorum.topology.present.keys()
        if not (regular or is_best or (stored and evaluation) or has_newcomers):
            return
        digests = self.quorum.save(step, stored.digests if stored else {})
        commit = Commit(
            step=step,
            updates=self.updates,
            digests=digests,
            earlier=self.commits.left_behind(digests),
            regular=regular or bool(stored and stored.regular),
            evaluated=bool(evaluation or (stored and stored.evaluated)),
            eval_loss=stored.eval_loss if stored and not evaluation else loss,
        )
        self.reporter.sync()
        for extension in self.extensions:
            commit = extension.before_commit(self, commit)
        self.commits.commit(commit, train.keep_checkpoints)
        self._release()

    def interrupted(self, reason: str) -> None:
        self.reporter.interruption = reason
        prometheus.INTERRUPTIONS.labels(SCHEDULER).inc()
        log.warning("Interrupted: %s. All return to the last checkpoint once they are connected.", reason)

    def await_mirrors(self) -> None:
        deadline = time.monotonic() + self.config.timeouts.wait
        while not self._release():
            if time.monotonic() > deadline:
                log.warning("A mirror still lacks a checkpoint. The same command, run again, copies it.")
                return
            time.sleep(_MIRROR_POLL_SECONDS)

    def watch_overflows(self, votes: dict[str, pb.Vote], decision: pb.Decision) -> None:
        culprits = [] if decision.apply else unrecoverable_overflows(votes)
        self._unrecoverable = self._unrecoverable + 1 if culprits else 0
        if self._unrecoverable >= MAX_UNRECOVERABLE_STEPS:
            raise RunError(
                f"the {' and the '.join(culprits)} overflowed in {self._unrecoverable} steps in a row, up to step"
                f" {self.step}, with no loss scale left to lower; lower optimizer.lr, or raise its precision",
                public=True,
            )

    def publish(self) -> None:
        status, last = self._status, self.commits.last
        status.run_id, status.step = self.commits.manifest.run_id, self.step
        if last:
            status.checkpoint = last.step

    def finish(self) -> Summary:
        early, self._status.activity = self.step < self.total, "finishing"
        self.commits.set_finishing(not early)
        self.quorum.finish(self.step, early, min(_FAREWELL_SECONDS, self.config.timeouts.wait))
        self.commits.set_finishing(False)
        return self.reporter.ended(self.step, self.total, self.commits.best, self.commits.last, self.config)

    def _release(self) -> bool:
        """True if the mirrors, where there are any, have every checkpoint."""
        commits, is_last = self.commits, self.step >= self.total
        for extension in self.extensions:
            extension.before_release(self)
        return commits.mirrored(self.quorum.release(self.step, commits.manifest.branch.id, commits.steps_of, is_last))

    def _settle(self, joins: Mapping[str, pb.Join], rows: int) -> Fingerprint:
        """Chooses what the job leaves to the data, and returns the job with it. A provider has no say in that."""
        site_of = self.quorum.topology.site_of
        stated = agree({name: join.fingerprint for name, join in joins.items() if site_of(name) != PROVIDER})
        self.config = length.settled(self.config, stated, rows, self.quorum.evaluates, self._kept)
        self._fingerprint = job_fingerprint(self.config)
        return self.common_job(joins)

    def common_job(self, joins: Mapping[str, pb.Join]) -> Fingerprint:
        """Refuses parties that have another job, or belong to another run."""
        job = agree({SCHEDULER: self._fingerprint} | {name: join.fingerprint for name, join in joins.items()})
        self.commits.check(job, joins)
        return job

"""The one place where a job's topology picks what the party's loop and the scheduler's loop are extended with."""

from collections.abc import Callable
from pathlib import Path

from splitfl.federation.baseline import Baseline, BaselineRequest
from splitfl.federation.horizontal.aggregator import Aggregator
from splitfl.federation.horizontal.agreement import Agreement
from splitfl.federation.horizontal.attendance import Attendance
from splitfl.federation.horizontal.owner_records import OwnerRecords, OwnerUpdates
from splitfl.federation.horizontal.replica import Replica
from splitfl.federation.vertical.aligner import Aligner
from splitfl.federation.vertical.relay import ChunkRelay
from splitfl.job.schema import Config
from splitfl.privacy.exposure import Exposure
from splitfl.runtime.party.dp_draws import DpDraws
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.table_rows import EvaluatedRows, Validator
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler.budget import BudgetRequests
from splitfl.runtime.scheduler.commits import CommitLog
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.validation import Validation
from splitfl.tasks.calibration import Total, alone
from splitfl.tasks.tabular import TabularTask
from splitfl.transport.mailbox import Mailbox


def for_party(worker: Worker, run: Path | None, permit: Callable[[Exposure], None]) -> list[PartyExtension]:
    """Without a `run`, the party reads no data. `permit` refuses an exposure that the party has measured itself."""
    task = worker.task
    topology, party, trains = task.topology, task.party, not worker.state.read_only
    extensions: list[PartyExtension] = []
    aligner = Aligner(worker, run) if run and task.ids else None
    if aligner:
        extensions.append(aligner)
    if isinstance(task, TabularTask):
        extensions += _for_a_table(worker, task, run, aligner, permit)
    all_gather = None
    if topology.row_owner(party.name) and trains:
        if topology.ends_are_common:
            replica = Replica(worker)
            extensions.append(replica)
            all_gather = replica.all_gather if replica.adds_gradients else None
        if party.reads == "labels":
            extensions.append(OwnerRecords(worker))
    if task.config.privacy.dp and trains:
        extensions.append(DpDraws(worker, all_gather))
    return extensions


def _for_a_table(
    worker: Worker, task: TabularTask, run: Path | None, aligner: Aligner | None, permit: Callable[[Exposure], None]
) -> list[PartyExtension]:
    extensions: list[PartyExtension] = []
    total: Total = alone
    if task.is_pooled:
        agreement = Agreement(worker)
        extensions.append(agreement)
        total = agreement.total if task.topology.ends == "shared" else alone
    if task.dataset:
        extensions.append(EvaluatedRows(worker, task.dataset))
    if task.config.model.is_scorecard:
        from splitfl.federation.vertical import rounds  # It needs the extra.

        extensions.append(rounds.extension_for(worker, permit))
    if task.config.train.validation_fraction:
        extensions.append(Validator(worker, total))
    if run and task.party.reads == "labels" and not worker.state.read_only:
        extensions.append(Baseline(worker, run, lambda: aligner.shared if aligner else None))
    return extensions


def for_scheduler(
    mailbox: Mailbox, config: Config, commits: CommitLog | None = None, only: str | None = None
) -> list[SchedulerExtension]:
    """Without `commits`, the quorum only reads a checkpoint. With `only`, that owner alone takes part."""
    topology = mailbox.topology
    extensions: list[SchedulerExtension] = [ChunkRelay(mailbox)] if topology.by_columns else []
    if commits and config.train.validation_fraction:
        extensions.append(Validation())
    if commits and config.model.is_tabular and not config.privacy.dp:
        extensions.append(BaselineRequest())
    attendance = Attendance(mailbox, config, only) if topology.min_owners else None
    if commits and topology.row_owners:
        extensions.append(OwnerUpdates(mailbox))
        if topology.ends_are_common:
            extensions.append(Aggregator(mailbox, commits, attendance))
    if attendance:
        extensions.append(attendance)
    if commits and config.privacy.dp:
        extensions.append(BudgetRequests())
    return extensions

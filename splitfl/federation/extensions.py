"""The one place where a job's topology picks what the party's loop and the scheduler's loop are extended with."""

from pathlib import Path

from splitfl.federation.horizontal.aggregator import Aggregator
from splitfl.federation.horizontal.attendance import Attendance
from splitfl.federation.horizontal.owner_records import OwnerRecords, OwnerUpdates
from splitfl.federation.horizontal.replica import Replica
from splitfl.federation.vertical.aligner import Aligner
from splitfl.federation.vertical.baseline import Baseline, BaselineRequest
from splitfl.federation.vertical.relay import ChunkRelay
from splitfl.job.schema import Config
from splitfl.runtime.party.dp_draws import DpDraws
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler.budget import BudgetRequests
from splitfl.runtime.scheduler.commits import CommitLog
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.transport.mailbox import Mailbox


def for_party(worker: Worker, run: Path | None) -> list[PartyExtension]:
    """Without a `run`, the party reads no data."""
    topology, party = worker.task.topology, worker.task.party
    extensions: list[PartyExtension] = []
    all_gather = None
    if run and worker.task.ids:
        aligner = Aligner(worker, run)
        extensions.append(aligner)
        if party.reads == "labels":
            extensions.append(Baseline(worker, aligner, run))
    if topology.row_owner(party.name) and not worker.state.read_only:
        if topology.ends_are_common:
            replica = Replica(worker)
            extensions.append(replica)
            all_gather = replica.all_gather if replica.adds_gradients else None
        if party.reads == "labels":
            extensions.append(OwnerRecords(worker))
    if worker.task.config.privacy.dp and not worker.state.read_only:
        extensions.append(DpDraws(worker, all_gather))
    return extensions


def for_scheduler(
    mailbox: Mailbox, config: Config, commits: CommitLog | None = None, only: str | None = None
) -> list[SchedulerExtension]:
    """Without `commits`, the quorum only reads a checkpoint. With `only`, that owner alone takes part."""
    topology = mailbox.topology
    if topology.by_columns:
        return [ChunkRelay(mailbox), BaselineRequest()]
    extensions: list[SchedulerExtension] = []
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

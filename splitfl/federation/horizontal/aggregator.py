"""The scheduler's part in keeping the owners' replicas in step: it adds up their shares, and calls for averages."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from splitfl.federation.horizontal import relay
from splitfl.federation.horizontal.attendance import Attendance
from splitfl.federation.horizontal.sums import SumLog
from splitfl.job.names import SCHEDULER, owner_of
from splitfl.privacy.exposure import has_small_sums
from splitfl.reporting.records import StepRecord
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runtime.scheduler.commits import CommitLog
from splitfl.runtime.scheduler.decisions import shares
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb


class Aggregator(SchedulerExtension):
    def __init__(self, mailbox: Mailbox, commits: CommitLog, attendance: Attendance | None) -> None:
        self._mailbox, self._commits, self._attendance = mailbox, commits, attendance
        self._sums = SumLog(commits.run, commits.manifest.run_id)

    def relay(self, command: str, asked: Collection[str]) -> None:
        mailbox = self._mailbox
        groups = [group for group in mailbox.topology.replica_groups if all(name in asked for name in group)]
        while groups:
            group = groups.pop(mailbox.first_ready(*groups))
            if mailbox.next_body(group[0]) == "share":
                relay.add_up(mailbox, group)
                groups.append(group)

    def before_begin(self, manager: Manager, start: Commit | None, begins: dict[str, pb.Begin]) -> None:
        present = self._mailbox.topology.present_owners
        if start and self._mailbox.topology.ends == "averaged":
            refused = self._sums.give_mean(start, present, has_small_sums(manager.config))
            if self._attendance:
                self._attendance.turn_away(refused)
            if refused:
                raise next(iter(refused.values()))
        self._sums.resume(start.step if start else 0, present)
        weights = self._shares([owner for owner in present if not start or owner in start.owners])
        for name, begin in begins.items():
            begin.share = weights.get(owner_of(name) or "", 0.0)

    def before_step(self, manager: Manager, step: int, command: pb.Train) -> None:
        command.batch = self._sums.take_batch(step)

    def after_decision(self, manager: Manager, step: int) -> None:
        federation, quorum = manager.config.federation, manager.quorum
        self._averaged_bytes: dict[str, int] = {}
        if federation.ends == "shared" or federation.averages_at(step):
            weights = self._shares(quorum.topology.present_owners)
            replicas = [name for name, ready in quorum.ready.items() if ready.averages and owner_of(name)]
            own_weights = {name: weights[str(owner_of(name))] for name in replicas}
            self._averaged_bytes = quorum.ask_each(step, "averaged", "average", own_weights)

    def before_record(self, manager: Manager, record: StepRecord) -> StepRecord:
        """An average comes after the votes, which count the step's other bytes."""
        links = Counter(record.bytes)
        for name, count in self._averaged_bytes.items():
            links.update({f"{name}>{SCHEDULER}": count, f"{SCHEDULER}>{name}": count})
        return replace(record, bytes=dict(links))

    def before_commit(self, manager: Manager, commit: Commit) -> Commit:
        stored = manager.stored
        averaged = stored.averaged if stored else manager.config.federation.averages_at(commit.step)
        return commit.model_copy(update={"averaged": averaged})

    def _shares(self, owners: Collection[str]) -> dict[str, float]:
        return shares({owner: self._commits.manifest.rows.get(owner, 1) for owner in owners})

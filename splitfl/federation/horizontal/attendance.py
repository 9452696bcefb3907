"""Which owners take part in the next quorum, where the run may go on without some."""

import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

from splitfl.core.errors import InputError, RunError
from splitfl.job.names import owner_of
from splitfl.job.schema import Config
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager
from splitfl.runtime.scheduler.resumption import Joins
from splitfl.transport.mailbox import Interrupted, Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


class Attendance(SchedulerExtension):
    def __init__(self, mailbox: Mailbox, config: Config, only: str | None = None) -> None:
        """With `only`, that owner alone takes part."""
        self._mailbox, self._timeouts = mailbox, config.timeouts
        self._owners = (only,) if only else mailbox.topology.row_owners
        self._least = config.federation.min_owners or 0
        # Those that are worth a short wait: all at first, and later those of the last quorum.
        self._expected = set(self._owners)
        self._told = ""
        # The owners that were asked to stop, and that the others can do without.
        self._leaving: set[str] = set()

    def before_invite(self, holders: Collection[str]) -> None:
        self._mailbox.go_without(self._await_owners(set(holders).intersection(self._owners)))
        self._leaving = set()

    def admit(self, manager: Manager, joins: Joins) -> None:
        """Turns away those with another job, or with a stale folder. The holders of the checkpoint are heard first."""
        topology, commits = self._mailbox.topology, manager.commits
        accepted = {name: join for name, join in joins.items() if not owner_of(name)}
        manager.common_job(accepted)
        refused: dict[str, InputError] = {}
        for owner in sorted(topology.present_owners, key=lambda owner: owner not in commits.holders):
            own = {name: joins[name] for name in topology.at_site(owner)}
            try:
                manager.common_job(accepted | own)
                accepted |= own
            except InputError as error:
                refused[owner] = error
        self.turn_away(refused or commits.stale_owners(joins))

    def before_begin(self, manager: Manager, start: Commit | None, begins: dict[str, pb.Begin]) -> None:
        if absent := self._mailbox.topology.absent:
            log.warning("The run goes on without %s (federation.min_owners).", ", ".join(sorted(absent)))

    def lets_leave(self, name: str) -> bool:
        topology, owner = self._mailbox.topology, owner_of(name)
        if owner and topology.may_go_without({*topology.absent, *self._leaving, owner}):
            self._leaving.add(owner)
        return owner in self._leaving

    def changes(self) -> list[str]:
        absent = self._mailbox.topology.absent
        if absent:
            self._mailbox.drain()
        joining = [f"{owner} joins" for owner in sorted(absent & self._present())]
        return joining + [f"{owner} leaves" for owner in sorted(self._leaving)]

    def after_training(self, manager: Manager, regroups: bool) -> None:
        for owner in self._leaving if regroups else ():
            self._dismiss(owner, step=manager.step, finish=pb.Finish(early=True))

    def turn_away(self, refused: Mapping[str, InputError]) -> None:
        """Ends the quorum without those owners, unless too few would be left, counting those that may still come."""
        if not (refused and self._mailbox.topology.may_go_without(refused)):
            return
        for owner, why in refused.items():
            self._dismiss(owner, abort=pb.Abort(status=why.status, reason=str(why)))
        raise Interrupted("; ".join(f"{owner} was turned away, because {why}" for owner, why in refused.items()))

    def _await_owners(self, one_of: Collection[str]) -> set[str]:
        """Returns the absent ones. If `one_of` has any, one of those must be there."""
        mailbox, began, enough_since = self._mailbox, time.monotonic(), None
        while True:
            mailbox.await_links()
            present, now = self._present(), time.monotonic()
            enough = len(present) >= self._least and (not one_of or not present.isdisjoint(one_of))
            enough_since = (enough_since or now) if enough else None
            late, out_of_time = self._expected - present, now - began > self._timeouts.wait
            if enough_since:
                waits = now - enough_since < self._timeouts.liveness or any(map(self._is_starting, late))
                if not (late and waits) or out_of_time:
                    self._expected = present
                    return set(mailbox.topology.row_owners) - present
            else:
                self._report(present, one_of, now - began)
            mailbox.poll()

    def _dismiss(self, owner: str, **fields: Any) -> None:
        self._expected.discard(owner)
        for name in self._mailbox.topology.at_site(owner):
            self._mailbox.presence[name] = False
            self._mailbox.send(name, **fields)

    def _present(self) -> set[str]:
        presence, topology = self._mailbox.presence, self._mailbox.topology
        return {owner for owner in self._owners if all(map(presence.get, topology.at_site(owner)))}

    def _is_starting(self, owner: str) -> bool:
        """One of its processes is linked, but is still reading its data or building its model."""
        mailbox = self._mailbox
        return any(mailbox.is_linked(name) and name not in mailbox.presence for name in mailbox.topology.at_site(owner))

    def _report(self, present: set[str], one_of: Collection[str], waited: float) -> None:
        missing = ", ".join(owner for owner in self._owners if owner not in present)
        wanted = f"{self._least} owners (federation.min_owners), and {missing} did not come"
        if len(present) >= self._least:
            wanted = f"one of {', '.join(sorted(one_of))}, who alone hold the last checkpoint"
        if waited > self._timeouts.wait:
            raise RunError(f"the scheduler waited {self._timeouts.wait:g} s for {wanted}", public=True)
        if waited > self._timeouts.liveness and wanted != self._told:
            self._told = wanted
            log.warning("The scheduler is waiting for %s.", wanted)

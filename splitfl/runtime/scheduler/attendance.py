"""Which owners take part in the next quorum, where the run may go on without some."""

import logging
import time
from collections.abc import Collection

from splitfl.core.errors import RunError
from splitfl.job.schema import Config
from splitfl.transport.mailbox import Mailbox

log = logging.getLogger(__name__)


class Attendance:
    def __init__(self, mailbox: Mailbox, config: Config, only: str | None = None) -> None:
        """With `only`, that owner alone takes part."""
        self._mailbox, self._timeouts = mailbox, config.timeouts
        self._owners = (only,) if only else mailbox.topology.row_owners
        self._least = config.federation.min_owners
        # Those that are worth a short wait: all at first, and later those of the last quorum.
        self._expected = set(self._owners)
        self._told = ""

    def await_owners(self, one_of: Collection[str]) -> set[str]:
        """Returns the absent ones. If `one_of` has any, one of those must be there."""
        mailbox, began, enough_since = self._mailbox, time.monotonic(), None
        while True:
            mailbox.await_links()
            if not self._least:
                return set()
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

    def arrivals(self) -> list[str]:
        """Absent owners that are now ready to take part."""
        absent = self._mailbox.topology.absent
        if absent:
            self._mailbox.drain()
        return sorted(absent & self._present())

    def dismiss(self, owner: str) -> None:
        self._expected.discard(owner)
        for name in self._mailbox.topology.at_site(owner):
            self._mailbox.presence[name] = False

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
        if self._least and len(present) >= self._least:
            wanted = f"one of {', '.join(sorted(one_of))}, who alone hold the last checkpoint"
        if waited > self._timeouts.wait:
            raise RunError(f"the scheduler waited {self._timeouts.wait:g} s for {wanted}", public=True)
        if waited > self._timeouts.liveness and wanted != self._told:
            self._told = wanted
            log.warning("The scheduler is waiting for %s.", wanted)

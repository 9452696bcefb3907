"""Notices that every process waits for another. None of them has hung, so no watchdog would."""

import time

from splitfl.transport.wire import splitfl_pb2 as pb

# A party that has waited for `timeouts.hang` says so this often in each further such time.
_REPORTS = 8


class DeadlockDetector:
    """A party reports its long wait to the scheduler, which judges."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._idle_since = self._reported = time.monotonic()
        # By party: when its last report came, and the report.
        self._reports: dict[str, tuple[float, pb.Waiting]] = {}

    def reset(self) -> None:
        """This process has just worked, or has been sent something."""
        self._idle_since = time.monotonic()

    def report(self, awaited: tuple[str, ...]) -> pb.Waiting | None:
        """What a party should now tell the scheduler, if anything."""
        now = time.monotonic()
        if now - self._idle_since < self._patience or now - self._reported < self._patience / _REPORTS:
            return None
        self._reported = now
        return pb.Waiting(peers=awaited, seconds=self._patience)

    def note(self, party: str, report: pb.Waiting) -> None:
        self._reports[party] = time.monotonic(), report

    def verdict(self, parties: tuple[str, ...]) -> str | None:
        """A report that is not recent may be from a party that has gone back to work."""
        now = time.monotonic()
        recent = {name: report for name, (then, report) in self._reports.items() if now - then < report.seconds / 2}
        if now - self._idle_since < self._patience or not recent.keys() >= set(parties):
            return None
        waits = ", ".join(f"the {name} for the {' or the '.join(recent[name].peers):.200}" for name in parties)
        return f"all processes have waited for each other for {self._patience:g} s (timeouts.hang): {waits}"

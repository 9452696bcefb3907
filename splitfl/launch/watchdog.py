"""Notices a party or a scheduler that has hung.

Pings show only that a process exists. Whether its work goes on can be told only from inside: a long computation uses
the CPU, and a thread that is stuck does not.
"""

import faulthandler
import os
import sys
import threading
import time
import traceback

from splitfl.core.errors import RunError
from splitfl.job.schema import Timeouts
from splitfl.reporting.console import say
from splitfl.transport.mailbox import Mailbox

TICK_SECONDS = 0.25
# The share of a core below which a process is doing nothing but keep its links.
_IDLE_SHARE = 0.03


class HangDetector:
    """Judges one thread from readings of the clocks."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._attended: float | None = None
        self._busy_since = self._window_start = self._window_cpu = 0.0

    def verdict(self, now: float, cpu: float, attended: float | None) -> str | None:
        """`attended` changes whenever the thread looks at its links, and is None until it first does."""
        hang, busy = self._timeouts.hang, self._timeouts.busy
        if attended is None:  # A start may take any time, and a download or a wait for the cache uses little CPU.
            hang, self._busy_since = busy, now
        moved = attended != self._attended
        if moved:
            self._attended, self._busy_since = attended, now
        if moved or cpu - self._window_cpu > _IDLE_SHARE * self._timeouts.hang:
            self._window_start, self._window_cpu = now, cpu
        if now - self._window_start > hang:
            return f"has done nothing for {hang:g} s (timeouts.{'hang' if attended is not None else 'busy'})"
        if now - self._busy_since > busy:
            return f"has spent {busy:g} s on one piece of work (timeouts.busy)"
        return None


class Watchdog:
    def __init__(self, timeouts: Timeouts, exits: bool) -> None:
        """One that `exits` ends the process, as a crash would, so that a supervisor starts it again."""
        self._timeouts, self._exits = timeouts, exits
        self._watched: dict[Mailbox, tuple[int, HangDetector]] = {}
        self._ticks = 0

    def watch(self, mailbox: Mailbox) -> None:
        """Called on the thread that uses the mailbox."""
        self._watched[mailbox] = threading.get_ident(), HangDetector(self._timeouts)

    def forget(self, mailbox: Mailbox) -> None:
        del self._watched[mailbox]

    def tick(self) -> None:
        """Time is counted in ticks, so that a process which was frozen and has thawed is not taken for hung."""
        self._ticks += 1
        watched = dict(self._watched)
        # What the others spend on waiting is no sign of life in the one that they wait for.
        cpu = time.process_time() - sum(mailbox.polling_seconds for mailbox in watched)
        # Threads can be stuck behind the one that hung, which has then been away from its links the longest.
        for mailbox in sorted(watched, key=lambda mailbox: mailbox.attended or 0):
            thread, detector = watched[mailbox]
            if verdict := detector.verdict(self._ticks * TICK_SECONDS, cpu, mailbox.attended):
                self._give_up(f"the {mailbox.name} {verdict}", thread)
        if self._exits:
            # This timer needs no GIL, so it also ends a process that is stuck while holding it.
            faulthandler.dump_traceback_later(self._timeouts.busy + self._timeouts.hang, exit=True, file=2)

    def close(self) -> None:
        if self._exits:
            faulthandler.cancel_dump_traceback_later()

    def _give_up(self, reason: str, thread: int) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames().get(thread)))
        message = f"{reason}, and the run ends. It was here:\n{stack.rstrip()}"
        if not self._exits:
            raise RunError(message)
        # On a thread of its own, in case the one that hung holds the terminal.
        telling = threading.Thread(target=say, args=(f"error: {message}", True), daemon=True)
        telling.start()
        telling.join(1.0)
        os._exit(1)

"""The process that sends a run's numbers to one tracker. Each line of its standard output is a warning for the user.

When its standard input has a line or closes, the run has ended or was killed. It then sends what is left.
"""

import importlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from splitfl.reporting import metrics
from splitfl.reporting.trackers.tail import MAX_POINTS, Tail
from splitfl.reporting.trackers.tracker import Subject, Tracker
from splitfl.runs.checkpoints import manifest

_POLL_SECONDS, _RETRY_SECONDS = 1.0, 15.0
# Once the run has ended: how long the tracker may take over one thing.
_PATIENCE_SECONDS = 15.0
_REMEDY = "The same command, run again, sends the rest."


class Sender:
    def __init__(self, name: str, folder: Path, owner: str, earlier_inode: int, warn: Callable[[str], object]) -> None:
        """`folder` holds the metrics and the manifest. `earlier_inode` is that of the metrics before this start."""
        self._name, self._folder, self._owner, self._earlier_inode = name, folder, owner, earlier_inode
        self._warn = warn
        self.ended = threading.Event()
        self._active_at: float | None = None

    def run(self) -> None:
        while not self._has_begun():
            if self.ended.wait(_POLL_SECONDS) and not self._has_begun():
                return
        open_tracker = importlib.import_module(f"{__package__}.{self._name}").Tracker
        self._active_at, has_warned = time.monotonic(), False
        # The sender of a start that was killed may still be at work.
        with FileLock(self._folder / f".{self._name}.lock"):
            while True:
                is_last = self.ended.is_set()
                try:
                    if self._follow(open_tracker):
                        return
                except Exception as error:  # Each of a library's stores fails in its own way.
                    if is_last:
                        self._warn(f"Cannot report to {self._name}: {_reason(error)}. {_REMEDY}")
                        return
                    if not has_warned:
                        self._warn(f"Cannot report to {self._name}: {_reason(error)}. Training goes on without it.")
                    has_warned = True
                    self.ended.wait(_RETRY_SECONDS)

    def give_up_in_time(self) -> None:
        """Returns once the run has ended, and the tracker has then been silent for too long."""
        self.ended.wait()
        ended_at = time.monotonic()
        while self._active_at is None or time.monotonic() - max(ended_at, self._active_at) < _PATIENCE_SECONDS:
            time.sleep(_POLL_SECONDS)
        self._warn(f"Cannot report to {self._name}: it does not answer. {_REMEDY}")

    def _has_begun(self) -> bool:
        """Every start that is not refused replaces the metrics. Until then they may be those of another copy."""
        path = self._folder / metrics.FILE
        return path.exists() and path.stat().st_ino != self._earlier_inode and (self._folder / manifest.FILE).exists()

    def _subject(self) -> Subject:
        found = manifest.read(self._folder)
        assert found, "the run has begun"
        return Subject.of(found, self._owner, self._folder)

    def _follow(self, open_tracker: Callable[[Subject], Tracker]) -> bool:
        """Returns True when all is sent, and False if the run has gone over to another branch."""
        subject = self._subject()
        tracker = open_tracker(subject)
        with closing(Tail(self._folder / metrics.FILE, tracker.reached)) as tail:
            while True:
                self._active_at = time.monotonic()
                is_last, points = self.ended.is_set(), tail.read()
                is_same = self._subject().id == subject.id
                if not is_same or (is_last and not points):
                    tracker.close()
                    return is_same
                if points:
                    tracker.send(points)
                if len(points) < MAX_POINTS:
                    self.ended.wait(_POLL_SECONDS)


def _reason(error: Exception) -> str:
    """Without the password that a tracker's URL may hold."""
    text = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))
    return f"{text or type(error).__name__:.300}".rstrip(".")


def main() -> None:
    name, folder, owner, earlier_inode = sys.argv[1:]
    del sys.argv[1:]
    warnings, commands = os.dup(1), os.dup(0)
    with Path(os.devnull).open("r+b") as null:  # The libraries chatter, and would ask for a login.
        os.dup2(null.fileno(), 0)
        os.dup2(null.fileno(), 1)

    def warn(text: str) -> None:
        with suppress(BrokenPipeError):
            os.write(warnings, f"{text}\n".encode(errors="replace"))

    sender = Sender(name, Path(folder), owner, int(earlier_inode), warn)

    def watch() -> None:
        try:
            os.read(commands, 1)
            sender.ended.set()
            sender.give_up_in_time()
        finally:
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    sender.run()


if __name__ == "__main__":
    main()

"""Shows how far tokenising has come: a bar on a terminal, and a line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# Shorter work shows nothing.
_QUIET_SECONDS, _LINE_SECONDS = 1.0, 10.0

log = logging.getLogger(__name__)


@contextmanager
def showing(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the bytes read so far."""
    columns = TextColumn("Tokenising"), BarColumn(), TaskProgressColumn(), DownloadColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2)
    task, shown, on_terminal = bar.add_task("", total=total_bytes), time.monotonic(), sys.stderr.isatty()

    def advance(done: int) -> None:
        nonlocal shown
        bar.update(task, completed=done)
        if on_terminal and time.monotonic() - shown > _QUIET_SECONDS:
            bar.start()
        elif time.monotonic() - shown > _LINE_SECONDS:
            shown = time.monotonic()
            log.info("Tokenising: %d%% of %d MB", 100 * done // max(1, total_bytes), total_bytes // 10**6)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()

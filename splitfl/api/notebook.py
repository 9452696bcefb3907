"""A progress bar in a notebook's cell. It is plain HTML, so it needs no widgets, and stays in the saved notebook."""

import html
import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

from splitfl.reporting import metrics
from splitfl.reporting.console import describe_evaluation, figure
from splitfl.reporting.records import EvalRecord

_REDRAW_SECONDS = 0.5
_EVALUATIONS_SHOWN = 10


def is_open() -> bool:
    """Whether this process is a notebook's kernel. IPython in a terminal is none."""
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


class ProgressBar:
    def __init__(self) -> None:
        self._step = self._total = 0
        self._status, self._left = "starting", ""
        self._seconds: deque[float] = deque(maxlen=20)
        self._evaluations: deque[str] = deque(maxlen=_EVALUATIONS_SHOWN)
        self._drawn_at = 0.0
        self._handle = sys.modules["IPython.display"].display(self._bundle(), raw=True, display_id=True)

    def add(self, line: dict[str, Any], total: int) -> None:
        record = metrics.record_of(line)
        self._step, self._total = record.step, total
        if isinstance(record, EvalRecord):
            self._evaluations.append(describe_evaluation(record, is_progress=True))
        else:
            self._seconds.append(record.seconds)
            left = sum(self._seconds) / len(self._seconds) * max(0, total - record.step)
            self._left = f"{timedelta(seconds=round(min(left, 1e9)))} left"
            self._status = ", ".join(_figures(line))
        if isinstance(record, EvalRecord) or time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw()

    def close(self) -> None:
        self._left = "stopped" if self._step < self._total else ""
        if not self._seconds:
            self._status = "no step was taken"
        self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        self._handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        place = f"step {self._step}/{self._total}" if self._total else ""
        lines = [", ".join(filter(None, (place, self._status, self._left))), *self._evaluations]
        bar = f'<progress value="{self._step}" max="{max(1, self._total)}" style="width: 20em"></progress>'
        return {"text/plain": "\n".join(lines), "text/html": f"{bar} {'<br>'.join(map(html.escape, lines))}"}


def _figures(line: dict[str, Any]) -> list[str]:
    """Under `privacy.dp` a step has no loss."""
    return [f"{name} {figure(line[name])}" for name in ("loss", "reward", "epsilon") if line.get(name) is not None]

"""All parties' spans as one trace, which chrome://tracing and Perfetto open."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from splitfl.core import outputs
from splitfl.transport.wire import splitfl_pb2 as pb

FILE = "trace.json"
# About 30 MB. Past it, tracing stops.
MAX_EVENTS = 200_000
_STARTS = (b'{"traceEvents": []}', b'{"traceEvents": [{"ph": "M", "name": "process_name", "pid": 1, "tid": 0,')
KIND = outputs.Kind(
    "a trace that splitfl wrote",
    lambda path: outputs.start_of(path).startswith(_STARTS),
    "move it, or leave out --trace",
)


class Trace:
    def __init__(self) -> None:
        self._events = list[dict[str, Any]]()
        self._processes: dict[str, int] = {}
        self._lanes: dict[tuple[str, str], int] = {}
        self._origin: float | None = None

    @property
    def full(self) -> bool:
        return len(self._events) >= MAX_EVENTS

    def add(self, step: int, votes: Mapping[str, pb.Vote]) -> None:
        for name in votes:
            if name not in self._processes:
                self._processes[name] = len(self._processes) + 1
                self._events.append(_label("process_name", self._processes[name], 0, name))
        spans = [(name, span) for name, vote in votes.items() for span in vote.spans if not self.full]
        for name, span in sorted(spans, key=lambda pair: pair[1].start):
            if not math.isfinite((span.start + span.seconds) * 1e7):
                continue
            self._origin = span.start if self._origin is None else self._origin
            process, lane = self._processes[name], (name, span.lane[:40])
            if lane not in self._lanes:
                self._lanes[lane] = len(self._lanes) + 1
                self._events.append(_label("thread_name", process, self._lanes[lane], lane[1]))
            place = {"ph": "X", "pid": process, "tid": self._lanes[lane], "args": {"step": step}}
            times = {"ts": round((span.start - self._origin) * 1e6), "dur": int(span.seconds * 1e6)}
            self._events.append({"name": span.name[:80], "cat": span.kind[:20]} | place | times)

    def write(self, run: Path) -> None:
        outputs.write(run / FILE, KIND, json.dumps({"traceEvents": self._events}))


def _label(kind: str, process: int, lane: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": process, "tid": lane, "args": {"name": name}}

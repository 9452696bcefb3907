"""Reads `metrics.jsonl` as it grows."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from splitfl.reporting import metrics
from splitfl.reporting.trackers.tracker import BEFORE_ALL, Point

MAX_POINTS = 200


class Tail:
    """A run replaces the file whenever it returns to a checkpoint. The steps that it then repeats are passed over."""

    def __init__(self, path: Path, reached: int = BEFORE_ALL) -> None:
        """It begins after the point whose position is `reached`."""
        self._path, self._reached = path, reached
        self._file: BinaryIO | None = None

    def read(self) -> list[Point]:
        """The next few points, or none if there are no more for now."""
        if not (self._file and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())):
            self.close()
            self._file = self._path.open("rb")
        points: list[Point] = []
        while len(points) < MAX_POINTS:
            start, text = self._file.tell(), self._file.readline()
            if not text.endswith(b"\n"):
                self._file.seek(start)
                break
            point = _point(text)
            if point and point.position > self._reached:
                points.append(point)
                self._reached = point.position
        return points

    def close(self) -> None:
        if self._file:
            self._file.close()


def _point(text: bytes) -> Point | None:
    """None for a line that a user has added."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        line = json.loads(text)
        record = metrics.record_of(line)
        return Point(record.step, record.kind == "eval", metrics.numbers(line))
    return None

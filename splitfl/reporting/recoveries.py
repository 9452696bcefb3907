"""`recoveries.jsonl`: a line for each time that a run went back to a checkpoint, or on from one."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from splitfl.core import files

FILE = "recoveries.jsonl"


class Recovery(NamedTuple):
    # The last step that had been taken, and the one that the run went on from.
    reached: int
    step: int
    reason: str


def append(run: Path, recovery: Recovery) -> None:
    files.append(run / FILE, json.dumps(recovery._asdict()).encode() + b"\n")


def read(run: Path) -> list[Recovery]:
    found = []
    for line in (run / FILE).read_bytes().splitlines() if (run / FILE).exists() else ():
        with suppress(ValueError, TypeError, KeyError, AttributeError):  # A crash cut it short.
            found.append(Recovery(*map(json.loads(line).__getitem__, Recovery._fields)))
    return found

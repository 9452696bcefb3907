"""`metrics.jsonl`: one line a step or evaluation, and no step twice.

Users and later releases may add keys and lines to it. So it is rewritten as text, and never from what was understood.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from splitfl.core import files
from splitfl.reporting.records import OPTIONAL_KEYS, EvalRecord, StepRecord

FILE = "metrics.jsonl"
# The file as it was before a fall back to an older checkpoint, while a later checkpoint may still become usable.
_BEFORE_FALLBACK = ".metrics-before-fallback.jsonl"
# In the order in which a step's lines are written.
_KINDS: dict[str, TypeAdapter[Any]] = {"train": TypeAdapter(StepRecord), "eval": TypeAdapter(EvalRecord)}

log = logging.getLogger(__name__)


class _Line(NamedTuple):
    text: bytes
    # Empty if the line is no JSON object.
    fields: dict[str, Any]

    @property
    def place(self) -> tuple[int, int] | None:
        """The step, and whether this is its evaluation. None for a line that is not one of ours."""
        step, kind = self.fields.get("step"), self.fields.get("kind")
        ours = isinstance(step, int | float) and 0 <= step < 2**63 and kind in tuple(_KINDS)
        return (int(self.fields["step"]), kind == "eval") if ours else None


def fields(record: StepRecord | EvalRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if value is not None or name not in OPTIONAL_KEYS}


def line(record: StepRecord | EvalRecord) -> str:
    return json.dumps(fields(record))


def numbers(line: Mapping[str, Any]) -> dict[str, float]:
    """All of a line's but its step, under names such as `train/loss` and `train/time/head/compute`."""

    def within(value: Any, name: str) -> Iterator[tuple[str, float]]:
        if isinstance(value, Mapping):
            for key, inner in value.items():
                yield from within(inner, f"{name}/{key}")
        elif isinstance(value, int | float):
            yield name, float(value)

    return dict(within({key: value for key, value in line.items() if key != "step"}, line["kind"]))


def record_of(line: dict[str, Any]) -> StepRecord | EvalRecord:
    return _KINDS[line["kind"]].validate_python(line)


def read_fields(run: Path, kind: str) -> list[dict[str, Any]]:
    """The lines of one kind, with all their keys."""
    return [found.fields for found in _lines(run / FILE) if found.fields.get("kind") == kind]


def last_step_of(run: Path, until: int, owner: str) -> int:
    """The last one up to `until` in which that owner took part, or 0."""
    own = (record.step for record in read(run) if isinstance(record, StepRecord) and owner in (record.owners or ()))
    return max((step for step in own if step <= until), default=0)


def read(run: Path) -> Iterator[StepRecord | EvalRecord]:
    """Passes over keys and lines that it does not know."""
    warned = False
    for found in _lines(run / FILE):
        try:
            if found.place:
                yield record_of(found.fields)
        except ValidationError as error:
            if not warned:
                key, problem = error.errors()[0]["loc"][0], error.errors()[0]["msg"].lower()
                place = f"{run / FILE}, step {found.fields['step']}"
                log.warning("%s: %s: %s. Such lines are kept, but left out of the totals.", place, key, problem)
            warned = True


def append(run: Path, record: StepRecord | EvalRecord) -> None:
    files.append(run / FILE, line(record).encode() + b"\n")


def begins_as_ours(path: Path) -> bool:
    """Other programs give their metrics the same name."""
    try:
        record_of(next(_lines(path)).fields)
    except (StopIteration, ValidationError, KeyError, TypeError):
        return False
    return True


def rewind(run: Path, step: int, evaluated: bool, keep_later: bool = False) -> int:
    """Drops what comes after `step`, and its evaluation too unless `evaluated`. Returns the last step that it had.

    With `keep_later`, what is dropped is set aside, and comes back if the run ever goes on from a later step.
    """
    last = max((found.place for found in _lines(run / FILE) if found.place), default=(0, -1))

    def history() -> Iterator[_Line]:
        yield from _lines(run / FILE)
        yield from (found for found in _lines(run / _BEFORE_FALLBACK) if found.place and found.place > last)

    if keep_later:
        _write(run / _BEFORE_FALLBACK, history())
    _write(run / FILE, (found for found in history() if not found.place or found.place <= (step, evaluated)))
    if not keep_later:
        (run / _BEFORE_FALLBACK).unlink(missing_ok=True)
    return last[0]


def _lines(path: Path) -> Iterator[_Line]:
    """Leaves out empty lines, and a last one that a crash cut short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for text in filter(bytes.strip, file):
            try:
                found = json.loads(text, parse_constant=lambda _: None)
            except (ValueError, RecursionError):
                found = None
            if found is not None or text.endswith(b"\n"):
                yield _Line(text.rstrip(b"\r\n"), found if isinstance(found, dict) else {})


def _write(path: Path, lines: Iterable[_Line]) -> None:
    with files.replacing(path) as draft, draft.open("wb") as file:
        file.writelines(found.text + b"\n" for found in lines)

"""`metrics.jsonl`: one line a step or evaluation, and no step twice."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from splitfl import files
from splitfl.reporting.records import EvalRecord, StepRecord

FILE = "metrics.jsonl"


def line(record: StepRecord | EvalRecord) -> str:
    return json.dumps(asdict(record))


def read(run: Path) -> Iterator[StepRecord | EvalRecord]:
    """Passes over a line that a crash cut short."""
    if not (run / FILE).exists():
        return
    with (run / FILE).open("rb") as file:
        for text in file:
            try:
                fields = json.loads(text)
                yield (StepRecord if fields["kind"] == "train" else EvalRecord)(**fields)
            except (ValueError, KeyError, TypeError):
                continue


def append(run: Path, record: StepRecord | EvalRecord) -> None:
    with (run / FILE).open("a", encoding="utf-8") as file:
        file.write(line(record) + "\n")


def rewind(run: Path, step: int, evaluated: bool) -> None:
    """Drops what comes after `step`, and its evaluation too unless `evaluated`."""
    with files.replacing(run / FILE) as draft, draft.open("w", encoding="utf-8") as file:
        for record in read(run):
            if record.step < step or (record.step == step and (evaluated or isinstance(record, StepRecord))):
                file.write(line(record) + "\n")

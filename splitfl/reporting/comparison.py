"""`comparison.json`: by columns, the joint model beside the one that the labels' owner would have alone."""

import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from splitfl.core import outputs
from splitfl.reporting.console import headline
from splitfl.reporting.records import EvalRecord

FILE = "comparison.json"
KIND = outputs.Kind(
    "a run's own file",
    lambda path: bool(re.match(rb'\{"step":\d+,"owner":"[^"]*","joint":', outputs.start_of(path))),
    "move it, or choose another --out",
)


class Comparison(BaseModel):
    step: int
    owner: str
    joint: EvalRecord
    alone: EvalRecord
    # With two classes: the true positive rate, at false positive rates in even steps from 0 to 1.
    joint_roc: list[float]
    alone_roc: list[float]

    def describe(self) -> str:
        return f"{headline(self.joint)} together, and {headline(self.alone)} for {self.owner} alone"


def write(run: Path, comparison: Comparison) -> None:
    outputs.write(run / FILE, KIND, comparison.model_dump_json(exclude_defaults=True) + "\n")


def read(run: Path, step: int) -> Comparison | None:
    """None unless there is one of that step. A run that has ended makes it again."""
    try:
        found = Comparison.model_validate_json((run / FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    return found if found.step == step else None

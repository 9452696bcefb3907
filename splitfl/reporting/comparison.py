"""`comparison.json`: the review of a table's model, beside the model that its owner would have alone."""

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


class Gain(BaseModel):
    """By how much the AUC is higher, or the RMSE lower, with the ends of its 95% interval."""

    value: float
    low: float
    high: float


class Comparison(BaseModel):
    step: int
    owner: str
    # At a coordinator, these two have each owner's figures.
    joint: EvalRecord
    alone: EvalRecord | None = None
    gain: Gain | None = None
    # With two classes: the true positive rate, at false positive rates in even steps from 0 to 1.
    joint_roc: list[float] = []
    alone_roc: list[float] = []
    # For each tenth of the rows: their mean score, and the share of them that is positive.
    calibration: list[tuple[float, float]] = []
    positive: str | None = None
    threshold: float | None = None
    # By block of columns, the largest first: the mean size of its effect.
    importance: dict[str, float] = {}

    def by_owner(self) -> dict[str, str]:
        """What each that has trained alone gains."""
        if not self.alone:
            return {}
        if not self.alone.owners:
            return {self.owner: _described(self.owner, self.joint, self.alone)}
        found = {}
        for owner, figures in self.alone.owners.items():
            joint = EvalRecord(step=self.step, **(self.joint.owners or {})[owner])  # type: ignore[arg-type]
            found[owner] = _described(owner, joint, EvalRecord(step=self.step, **figures))  # type: ignore[arg-type]
        return found

    def verdict(self, others: str) -> str | None:
        """Whether the `others`, such as "the partner's columns", are worth having."""
        if not (self.alone and self.gain):
            return None
        gain, is_error = self.gain, self.joint.rmse is not None
        low, high = (f"{value:.3g}" if is_error else f"{value:.3f}" for value in (gain.low, gain.high))
        figures = (
            f"{_described(self.owner, self.joint, self.alone)}, on {self.joint.tokens:,} held-out rows."
            f" With 95% confidence, the gain lies between {low} and {high}."
        )
        if gain.low > 0:
            return f"Yes. With {others}, the model is better: {figures}"
        if gain.high < 0:
            return f"No. With {others}, the model is worse: {figures}"
        return f"It is not shown. With {others}, the model differs by no more than chance allows: {figures}"


def _described(owner: str, joint: EvalRecord, alone: EvalRecord) -> str:
    return f"{headline(joint)} together, and {headline(alone)} for {owner} alone"


def write(run: Path, comparison: Comparison) -> None:
    outputs.write(run / FILE, KIND, comparison.model_dump_json(exclude_defaults=True) + "\n")


def read(run: Path, step: int) -> Comparison | None:
    """None unless there is one of that step. A run that has ended makes it again."""
    try:
        found = Comparison.model_validate_json((run / FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    return found if found.step == step else None

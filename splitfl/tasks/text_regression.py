"""`text-regression`: a number, or a list of them, for a text or a pair of texts. The loss is the squared error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data import label_checks
from splitfl.data.classes import Classes, list_in
from splitfl.data.labelled import Example
from splitfl.data.labels import Labels
from splitfl.data.tabular import numbers
from splitfl.data.text.labelled import Texts
from splitfl.tasks import labelled, text_classification
from splitfl.tasks.metrics import Metrics

_LARGEST = float(np.finfo(np.float32).max)


class ScoredTexts(Texts):
    """Its classes are the head's outputs."""

    fields = Texts.fields | {"label": ("label", "labels", "score")}

    def read_labels(self, cell: Any, place: str) -> list[float] | None:
        if cell is None or label_checks.is_blank(str(cell)):
            return None
        values = [self._number(value, place) for value in list_in(cell) or [cell]]
        if not all(abs(value) <= _LARGEST for value in values):
            raise InputError(
                f"{place}: a label should be a number, not {cell!r:.60};"
                " for classes, set model.task: text-classification"
            )
        return values

    def _number(self, value: Any, place: str) -> float:
        """As a spreadsheet writes it, with either decimal mark."""
        if not isinstance(value, str):
            return float(value) if isinstance(value, int | float) and abs(value) <= _LARGEST else np.nan
        text, mark = value.strip().lower(), self.job.data.decimal
        by_point, by_comma = numbers.parse(text, "."), numbers.parse(text, ",")
        if mark == "," or (not mark and np.isnan(by_point)):
            return by_comma
        if not mark and "," in text and not np.isnan(by_comma):
            raise InputError(
                f"{place}: the label {value!r:.40} may have a decimal mark or a thousands separator;"
                f' set {self.job.key("data.decimal")} to "." or ","'
            )
        return by_point

    def numbers(self, example: Example) -> list[int]:
        outputs = len(self.classes.names)
        if example.labels and len(example.labels) != outputs:
            raise InputError(f"{example.place} has {len(example.labels)} numbers, and the model predicts {outputs}")
        return []

    def encode_labels(self, key: str, places: list[int]) -> np.ndarray:
        none = [0] * len(self.classes.names)
        return np.array([self.examples_of[key][place].labels or none for place in places], np.float32)

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        """Its outputs are no classes to the user."""
        found = super().describe(examples)
        for key, figures in found.items():
            del figures["classes"]
            if values := [value for example in self.examples_of[key] for value in example.labels or ()]:
                figures["columns"].append(f"the labels are numbers from {min(values):g} to {max(values):g}")
        return found

    def _fit_classes(self, examples: list[Example], known: Sequence[str]) -> Classes:
        return Classes.counted(len(examples[0].labels or known) or 1, known)


def losses(logits: Any, labels: Any) -> Any:
    return (logits - labels).square().mean(1)


MODEL = text_classification.MODEL._replace(task="text-regression", problem_type="regression", losses=losses)
TASK = labelled.task(MODEL, ScoredTexts, lambda _: Metrics(labels=Labels(is_regression=True)))

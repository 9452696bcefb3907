"""`token-classification`: a tag for each word of a text."""

from collections.abc import Sequence

import numpy as np

from splitfl.core.tensors import LABELS, NO_LABEL, PREDICTED, Tensors
from splitfl.data.labelled import Example
from splitfl.data.text.tagged import Tagged
from splitfl.models.auto import AutoModel
from splitfl.tasks import labelled
from splitfl.tasks.metrics import ByToken


class Tags(ByToken):
    """The F1 is that of whole entities, as CoNLL counts it."""

    def figures(self) -> dict[str, float]:
        counts, are_named = self._counts, not all(map(str.isdecimal, self._dataset.classes.names))
        return super().figures() | (
            {"f1": 2 * counts["found"] / counts["spans"]} if counts["spans"] and are_named else {}
        )

    def predictions(self, outputs: Tensors, targets: Tensors) -> dict[str, list[str]]:
        rows = zip(outputs[PREDICTED], targets[LABELS], strict=True)
        return {"prediction": [" ".join(self._names(predicted[labels != NO_LABEL])) for predicted, labels in rows]}

    def _add_row(self, example: Example, predicted: np.ndarray, labels: np.ndarray, written: np.ndarray | None) -> None:
        """The words past a row's cut get no tags, so they count as wrong, and their entities as missed."""
        tags = np.array([tag for tag in self._dataset.numbers(example) if tag != NO_LABEL], int)
        ours, theirs = entities(self._names(predicted)), entities(self._names(tags))
        self._counts.update(found=len(ours & theirs), spans=len(ours) + len(theirs), tokens=len(tags) - len(labels))

    def _names(self, numbers: np.ndarray) -> list[str]:
        return [self._dataset.classes.names[number] for number in numbers]


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each one's type, first word and last word. A tag without a prefix such as B- is an entity of one word."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(map(str.upper, tags)):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" else ("S", tag)
        if is_open and prefix in "IEL" and found[-1][0] == kind:
            found[-1] = kind, found[-1][1], place
        elif tag != "O":
            found.append((kind, place, place))
        is_open = prefix in "BI"
    return set(found)


MODEL = AutoModel("token-classification", "AutoModelForTokenClassification", ("ForTokenClassification",), "TOKEN_CLS")
TASK = labelled.task(MODEL, Tagged, Tags, unit="tokens")

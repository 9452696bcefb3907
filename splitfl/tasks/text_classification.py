"""`text-classification`: one class for a text, or for a pair of texts."""

from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.data.classes import covers, is_empty
from splitfl.data.problem_type import (
    MULTI_LABEL,
    REGRESSION,
    SINGLE_LABEL,
    OtherProblemType,
    joined_by_spaces,
    problem_type_of,
)
from splitfl.data.text.labelled import Texts
from splitfl.models.auto import AutoModel
from splitfl.tasks import labelled
from splitfl.tasks.metrics import Classified


class ClassifiedTexts(Texts):
    def _check_labels(self, cells: list[Any], path: Path) -> None:
        """Numbers to regress on, or several classes for a row, are for this task's siblings."""
        model = self.job.config.model
        if model.problem_type or covers(model.classes or self._known, (str(one) for one in cells if not is_empty(one))):
            return
        found = problem_type_of(cells, self.job.data.decimal)
        if found is None:
            label = next(cell for cell in cells if "," in str(cell))
            raise InputError(
                f"{path}: the label {label!r:.40} may be one number or several classes; set model.problem_type to"
                f" {REGRESSION} or {MULTI_LABEL}"
            )
        label = joined_by_spaces(cells) if found == SINGLE_LABEL else None
        if label:
            raise InputError(
                f"{path}: the label {label!r:.60} may be one class or several; put commas between classes, or set"
                f" model.problem_type: {SINGLE_LABEL}"
            )
        if found != SINGLE_LABEL and not (found == REGRESSION and model.classes):
            raise OtherProblemType(found)


MODEL = AutoModel(
    "text-classification", "AutoModelForSequenceClassification", ("ForSequenceClassification",), "SEQ_CLS"
)
TASK = labelled.task(MODEL, ClassifiedTexts, Classified, can_be_narrow=True)

"""Accuracy and AUC, or a regression's RMSE, which the head works out over a whole evaluation. No score leaves it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import LABELS, NO_LABEL, PREDICTED, SCORES, WRITTEN, Tensors
from splitfl.data.classes import Classes, name_of
from splitfl.data.files.discovery import EVAL
from splitfl.data.labelled import PLACES, Example, Labelled
from splitfl.data.labels import Labels
from splitfl.data.text.labelled import Texts

# Every score is kept until the evaluation ends, so past this many classes there is no AUC.
MAX_AUC_CLASSES = 100
POSITIVE = "data.positive"

# For each row, a text, or else one or several numbers.
Column = Sequence[str] | np.ndarray


class Metrics:
    # Among the classes: the number of the one that `data.positive` names.
    _chosen: int | None = None

    def __init__(self, key: str = LABELS, labels: Labels | None = None) -> None:
        """`key` is that of the labels among the head's targets."""
        self.key, self.labels = key, labels or Labels()
        self.clear()

    def choose_positive(self, name: str | None) -> None:
        """The class whose probability is a prediction's score. Classes without names go by their numbers."""
        if name is None:
            return
        if self.labels.classes:
            self._chosen = Classes(self.labels.classes).number(name_of(name, POSITIVE), POSITIVE)
        elif name.isdecimal() and not self.labels.is_regression and type(self) is Metrics:
            self._chosen = int(name)
        else:
            raise InputError(f"{POSITIVE} names one of a model's classes, and this model scores no class {name!r:.60}")

    def clear(self) -> None:
        self._right = self._rows = 0
        self._squared_error, self._regresses = 0.0, False
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        """Takes what a head gave, and what it was given. One that gives no scores has no figure."""
        if SCORES not in outputs or self.key not in targets:
            return
        scores, labels = outputs[SCORES], targets[self.key]
        self._regresses = self.labels.regress(scores.size // len(scores))
        if not self._regresses:
            self.add(scores, labels)
        elif scores.size == labels.size:
            self._squared_error += float(np.square(scores.ravel() - labels.ravel(), dtype=np.float64).sum())
            self._rows += scores.size

    def add(self, scores: np.ndarray, labels: np.ndarray) -> None:
        """`scores` are logits. Labels are classes, or one-hot."""
        scores, labels = log_probabilities(scores), labels.reshape(len(labels), -1)
        classes = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
        self._right += int((scores.argmax(1) == classes).sum())
        self._rows += len(scores)
        if scores.shape[1] <= MAX_AUC_CLASSES:
            self._kept.append((scores, classes))

    def predictions(self, outputs: Tensors, targets: Tensors) -> Mapping[str, Column]:
        """By column: what `splitfl predict` writes for these rows."""
        if SCORES not in outputs:
            raise InputError(f'this model predicts nothing, because its head returns no "{SCORES}"')
        scores, labels = outputs[SCORES].reshape(len(outputs[SCORES]), -1), self.labels
        if labels.regress(scores.shape[1]):
            return {"prediction": scores.astype(np.float64) * labels.deviation + labels.mean}
        likelihoods = log_probabilities(scores)
        names = labels.classes if len(labels.classes) == likelihoods.shape[1] else range(likelihoods.shape[1])
        found: dict[str, Column] = {"prediction": [str(names[best]) for best in likelihoods.argmax(1)]}
        if self._positive >= len(names):
            raise InputError(f"{POSITIVE} is {self._positive}, and the classes are 0 to {len(names) - 1}")
        probabilities = np.exp(likelihoods)
        if len(names) == 2 or self._chosen is not None:
            found["score"] = probabilities[:, self._positive]
        if len(names) > 2:
            found |= scores_by_class(names, probabilities)
        return found

    @property
    def positive_class(self) -> str:
        return self.labels.classes[self._positive]

    @property
    def _positive(self) -> int:
        """Unless the job chooses a class, the one that sorts last."""
        return self._last if self._chosen is None else self._chosen

    @property
    def _last(self) -> int:
        return 1

    def figures(self) -> dict[str, float]:
        """The AUC is each class's against the rest, averaged over the classes that occur."""
        if self._regresses:
            return {"rmse": self.labels.deviation * (self._squared_error / self._rows) ** 0.5} if self._rows else {}
        found = {"accuracy": self._right / self._rows} if self._rows else {}
        if self._kept:
            scores, classes = map(np.concatenate, zip(*self._kept, strict=True))
            members = [(column, classes == number) for number, column in enumerate(scores.T)]
            areas = [
                area_under_roc(column[inside], column[~inside]) for column, inside in members if 0 < inside.mean() < 1
            ]
            found |= {"auc": float(np.mean(areas))} if areas else {}
        return found


class Classified(Metrics):
    def __init__(self, dataset: Labelled) -> None:
        super().__init__(labels=Labels(classes=tuple(dataset.classes.names)))

    @property
    def _last(self) -> int:
        """A pretrained head's classes are not in sorted order."""
        return self.labels.classes.index(max(self.labels.classes))


class ByToken(Metrics, ABC):
    """Of a task that predicts a label for each token."""

    def __init__(self, dataset: Texts) -> None:
        self._dataset = dataset
        super().__init__()

    def clear(self) -> None:
        self._counts = Counter[str]()

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        rows = zip(outputs[PREDICTED], targets[LABELS], targets[PLACES].tolist(), strict=True)
        for row, (predicted, labels, place) in enumerate(rows):
            predicted, labels = predicted[labels != NO_LABEL], labels[labels != NO_LABEL]
            self._counts.update(rows=1, tokens=len(labels), right=int((predicted == labels).sum()))
            written = outputs[WRITTEN][row] if WRITTEN in outputs else None
            self._add_row(self._dataset.examples_of[EVAL][place], predicted, labels, written)

    def figures(self) -> dict[str, float]:
        return {"rows": self._counts["rows"], "accuracy": self._counts["right"] / max(1, self._counts["tokens"])}

    @abstractmethod
    def _add_row(self, example: Example, predicted: np.ndarray, labels: np.ndarray, written: np.ndarray | None) -> None:
        """`predicted` has the likeliest label at each of `labels`. `written` is what the model generated, if it did."""


def scores_by_class(names: Iterable[object], probabilities: np.ndarray) -> dict[str, Column]:
    return {f"score_{name}": column for name, column in zip(names, probabilities.T, strict=True)}


def log_probabilities(scores: np.ndarray) -> np.ndarray:
    """Of logits. A single one is that of class 1 against class 0."""
    scores = scores.reshape(len(scores), -1).astype(np.float64)
    scores = np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores
    with np.errstate(all="ignore"):
        return scores - np.logaddexp.reduce(scores, 1, keepdims=True)


def area_under_roc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The share of pairs that are in the right order. A tie counts half."""
    ordered = np.sort(negatives)
    beaten = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))

"""`multi-label-classification`: any number of classes for a text or a pair of texts. Each class has its own sigmoid."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import LABELS, SCORES, Tensors
from splitfl.data.classes import Classes, is_empty, list_in, name_of
from splitfl.data.labelled import Example
from splitfl.data.text.labelled import Texts
from splitfl.tasks import labelled, text_classification
from splitfl.tasks.metrics import Column, Metrics, scores_by_class


class MultiLabelTexts(Texts):
    """A row lists its classes, or else every row has a 0 or a 1 for each class."""

    def read_labels(self, cell: Any, place: str) -> list[str]:
        labels = list_in(cell)
        if labels is None and isinstance(cell, str):
            # A name may have spaces in it, and a number may not.
            separator = r"\s" if re.fullmatch(r"[\d\s]+", cell) else "[,;|]"
            labels = [name for name in re.split(separator, cell) if name.strip()]
        elif labels is None:
            labels = [] if is_empty(cell) else [cell]
        return [name_of(int(label) if isinstance(label, bool) else label, place) for label in labels]

    def numbers(self, example: Example) -> list[int]:
        if not (self._are_vectors and example.labels):
            return super().numbers(example)
        if len(example.labels) != len(self.classes.names):
            raise InputError(
                f"{example.place} has {len(example.labels)} zeros and ones, and the model has"
                f" {len(self.classes.names)} classes; give one for each class"
            )
        return [number for number, label in enumerate(example.labels) if label == "1"]

    def encode_labels(self, key: str, places: list[int]) -> np.ndarray:
        found = np.zeros((len(places), len(self.classes.names)), np.float32)
        for row, place in zip(found, places, strict=True):
            row[self.numbers(self.examples_of[key][place])] = 1
        return found

    def _prepare(self) -> None:
        """A list of classes' numbers repeats none, and not every row's is [0, 1]."""
        super()._prepare()
        rows = [example.labels for examples in self.contents.values() for example in examples if example.labels]
        are_bits = all(label in ("0", "1") for labels in rows for label in labels)
        repeats = any(len(set(labels)) < len(labels) for labels in rows)
        stated = self.job.config.model.classes
        are_pairs = {len(labels) for labels in rows} == {2} and (not stated or len(stated) == 2)
        self._are_vectors = are_bits and (repeats or are_pairs)

    def _fit_classes(self, examples: list[Example], known: Sequence[str]) -> Classes:
        if self._are_vectors:
            return Classes.counted(max(len(example.labels or ()) for example in examples), known)
        if not any(example.labels for example in examples):
            raise InputError(f"no row has a label (first: {examples[0].place}); check the column of the labels")
        return super()._fit_classes(examples, known)


class F1Scores(Metrics):
    """A class is predicted if its probability is above a half. The macro F1 leaves out a class that never comes up."""

    def __init__(self, dataset: MultiLabelTexts) -> None:
        self._names = np.array(dataset.classes.names)
        super().__init__()

    def clear(self) -> None:
        # By class: the rows that are predicted rightly, and those that are predicted plus those that are labelled.
        self._hits, self._mentions = np.zeros((2, len(self._names)))

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        predicted, labels = outputs[SCORES] > 0, targets[LABELS] > 0
        self._hits += (predicted & labels).sum(0)
        self._mentions += predicted.sum(0) + labels.sum(0)

    def figures(self) -> dict[str, float]:
        hits, mentions = self._hits[self._mentions > 0], self._mentions[self._mentions > 0]
        if not len(mentions):
            return {}
        return {"f1": float(2 * hits.sum() / mentions.sum()), "macro_f1": float(np.mean(2 * hits / mentions))}

    def predictions(self, outputs: Tensors, targets: Tensors) -> dict[str, Column]:
        chosen = (self._names[scores > 0].tolist() for scores in outputs[SCORES])
        found: dict[str, Column] = {"prediction": [json.dumps(names, ensure_ascii=False) for names in chosen]}
        return found | scores_by_class(self._names, np.exp(-np.logaddexp(0, -outputs[SCORES].astype(np.float64))))


def losses(logits: Any, labels: Any) -> Any:
    from torch.nn.functional import binary_cross_entropy_with_logits

    return binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)


MODEL = text_classification.MODEL._replace(
    task="multi-label-classification", problem_type="multi_label_classification", losses=losses
)
TASK = labelled.task(MODEL, MultiLabelTexts, F1Scores)

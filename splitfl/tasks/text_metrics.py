"""How classified examples, tagged words and rewritten texts are judged, and written as predictions."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from splitfl.core.tensors import LABELS, NO_LABEL, PREDICTED, SCORES, Tensors
from splitfl.data.labelled.dataset import Labelled
from splitfl.data.labelled.texts import Texts
from splitfl.data.labels import Labels
from splitfl.tasks.metrics import Quality


class Classified(Quality):
    def __init__(self, dataset: Labelled) -> None:
        super().__init__(labels=Labels(classes=tuple(dataset.classes.names)))

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        self.add(outputs[SCORES], targets[LABELS])

    @property
    def _positive(self) -> int:
        """A pretrained head's classes are not in sorted order."""
        return self.labels.classes.index(max(self.labels.classes))


class _ByToken(Quality):
    def __init__(self, dataset: Texts) -> None:
        self._dataset = dataset
        super().__init__()

    def clear(self) -> None:
        self._counts = Counter[str]()

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        for predicted, labels in zip(outputs[PREDICTED], targets[LABELS], strict=True):
            predicted, labels = predicted[labels != NO_LABEL], labels[labels != NO_LABEL]
            self._counts.update(rows=1, tokens=len(labels), right=int((predicted == labels).sum()))
            self._add_row(predicted, labels)

    def figures(self) -> dict[str, float]:
        return {"rows": self._counts["rows"], "accuracy": self._counts["right"] / max(1, self._counts["tokens"])}

    def _add_row(self, predicted: np.ndarray, labels: np.ndarray) -> None:
        raise NotImplementedError


class Tags(_ByToken):
    """The F1 is that of whole entities, as CoNLL counts it."""

    def figures(self) -> dict[str, float]:
        counts, are_named = self._counts, not all(map(str.isdecimal, self._dataset.classes.names))
        return super().figures() | (
            {"f1": 2 * counts["found"] / counts["spans"]} if counts["spans"] and are_named else {}
        )

    def predictions(self, outputs: Tensors, targets: Tensors) -> dict[str, list[str]]:
        rows = zip(outputs[PREDICTED], targets[LABELS], strict=True)
        return {"prediction": [" ".join(self._names(predicted[labels != NO_LABEL])) for predicted, labels in rows]}

    def _add_row(self, predicted: np.ndarray, labels: np.ndarray) -> None:
        ours, theirs = entities(self._names(predicted)), entities(self._names(labels))
        self._counts.update(found=len(ours & theirs), spans=len(ours) + len(theirs))

    def _names(self, numbers: np.ndarray) -> list[str]:
        return [self._dataset.classes.names[number] for number in numbers]


class Rewritten(_ByToken):
    """Greedy decoding writes a target exactly when each of its tokens is the likeliest after those before."""

    def figures(self) -> dict[str, float]:
        return super().figures() | {"exact_match": self._counts["exact"] / max(1, self._counts["rows"])}

    def predictions(self, outputs: Tensors, targets: Tensors) -> dict[str, list[str]]:
        texts = self._dataset.tokenizer.batch_decode(outputs[PREDICTED].tolist(), skip_special_tokens=True)
        return {"prediction": list(map(masker.restore, texts)) if (masker := self._dataset.masker) else texts}

    def _add_row(self, predicted: np.ndarray, labels: np.ndarray) -> None:
        self._counts.update(exact=int((predicted == labels).all()))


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

"""How a table's label column becomes the head's targets, and which of its rows have no label."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data import label_checks
from splitfl.data.labels import Fitted, Labels
from splitfl.data.tabular import codes, earlier, numbers
from splitfl.data.tabular.columns import Column, category
from splitfl.data.tabular.table import Table

MAX_CLASSES = 1000
# Labels that are whole numbers are classes, if there are no more of them than this.
_MAX_NUMBERED_CLASSES = 20
# Each is a label in some tables, and stands for none in others.
_DOUBTFUL = ("-1", "-100", "na", "none", "-", "--", ".")
_ANSWERS = {"yes", "no", "true", "false"}


class NoLabels(Fitted, frozen=True):
    """Both ends keep this, so that they leave the same rows out of any held-out file."""

    # Those of the doubtful labels that stand for none, beside the training files' labels.
    marks: tuple[str, ...]

    @classmethod
    def fit(cls, column: Column) -> "NoLabels":
        counts = Counter[str]()
        for key, count in zip(_keys(column), column.counts(np.arange(column.length)).tolist(), strict=True):
            counts[key] += count
        labels = {key: counts[key] for key in heapq.nsmallest(MAX_CLASSES, +counts)}
        marks = {mark for mark in _DOUBTFUL if mark in label_checks.unlabelled({mark: 1} | labels)}
        words = [text for text, is_word in zip(column.texts, column.is_word, strict=True) if is_word]
        # NA is Namibia or North America among such codes. Among other classes, it is how R writes an empty cell.
        are_codes = all(re.fullmatch("[A-Z]{2,5}", word) and word.lower() not in _ANSWERS for word in words)
        if not (words and are_codes):
            marks.add("na")
        return cls(marks=tuple(sorted(marks)))

    def among(self, column: Column, kind: str | None) -> np.ndarray:
        """By code: whether it stands for no label."""
        if kind == "category":
            return np.array([not text for text in column.texts])
        if kind == "number":
            return column.is_blank
        is_blank = column.is_blank & (not column.is_word.any())
        pairs = zip(_keys(column), is_blank.tolist(), strict=True)
        return np.array([key in self.marks if key in _DOUBTFUL else blank or _is_none(key) for key, blank in pairs])


def refuse_stray(table: Table, column: Column, rows: np.ndarray, trained: Sequence[str], types_key: str) -> None:
    """A held-out file is compared with the `trained` classes, and a training file with its own common labels."""
    occurring = column.counts(rows)
    if np.count_nonzero(occurring) > MAX_CLASSES:
        return
    as_typed = codes.are_spelled_as_codes(trained) if trained else _is_typed(column, occurring)
    counts: Mapping[str, int] = column.counts_by_key(rows, as_typed)
    if trained:
        counts = dict.fromkeys(counts, 1) | {_class_key(name, as_typed): MAX_CLASSES for name in trained}
    found = label_checks.stray(counts)
    if found:
        is_rare = np.array(column.keys(as_typed), object) == found[0]
        row = int(rows[is_rare[column.codes[rows]]].min())
        remedy = "correct it" if trained else f"correct it, or give {column.name:.80} the type category in {types_key}"
        raise InputError(f"the label {table.cell(column, row)} seems to stand for {found[1]!r:.60}; {remedy}")


def fit(
    column: Column, rows: np.ndarray, kind: str | None, class_names: Sequence[str], key: str, fewest: int = 2
) -> Labels:
    """`class_names` are those that the files give, whose order the classes keep."""
    counts, values = column.counts(rows), column.numbers[column.codes[rows]]
    known = values[~np.isnan(values)]
    if kind == "number" or (kind is None and not class_names and _are_measured(column, counts, known)):
        return regression(known.mean(), known.std()) if len(known) else regression(0, 0)
    if kind != "category" and np.count_nonzero(counts) > _MAX_NUMBERED_CLASSES and column.holds_dates(counts):
        raise InputError(f"the labels in {column.name:.80} are dates; predict a number of days, or check {key}")
    as_typed = _is_typed(column, counts)
    texts, keys = column.texts, _keys(column, as_typed)
    # A class is spelled as most of its rows spell it.
    spelled = {keys[code]: code for code in np.argsort(counts, kind="stable") if counts[code]}
    if not fewest <= len(spelled) <= MAX_CLASSES:
        raise InputError(
            f"the labels in {column.name:.80} have {len(spelled):,} different values in the training rows, where"
            f" classes need from 2 to {MAX_CLASSES:,}; check {key}"
        )
    order = sorted(spelled)
    if not np.isnan(values).any():
        order.sort(key=lambda one: column.numbers[spelled[one]])
    if class_names:
        stated = {_class_key(name, as_typed): number for number, name in enumerate(class_names)}
        order.sort(key=lambda one: stated.get(one, len(stated)))
    are_numbers = {one for one in order if not (as_typed or math.isnan(column.numbers[spelled[one]]))}
    return Labels(classes=tuple(one if one in are_numbers else texts[spelled[one]] for one in order))


def regression(mean: float, deviation: float) -> Labels:
    mean, deviation = (float(f"{figure:.9g}") for figure in (mean, deviation))
    return Labels(is_regression=True, mean=mean, deviation=deviation or 1.0, layout={"labels": ("float32", ())})


def merged(spellings: Sequence[str]) -> tuple[str, ...]:
    """Several owners' classes, each once, and in the order that `fit` gives."""
    as_typed = codes.are_spelled_as_codes(spellings)
    by_key = {_class_key(name, as_typed): name for name in spellings}
    classes = [by_key[key] for key in sorted(by_key)]
    values = {name: numbers.parse(name.lower(), ".") for name in classes}
    return tuple(classes if np.isnan(list(values.values())).any() else sorted(classes, key=values.__getitem__))


def encode(labels: Labels, column: Column, rows: np.ndarray) -> np.ndarray:
    """Standardised numbers, or the classes' indices. What cannot be scored is NaN or -1."""
    if labels.is_regression:
        return ((column.numbers[column.codes[rows]] - labels.mean) / labels.deviation).astype(np.float32)
    if isinstance(column, earlier.EarlierColumn):
        classes, keys = list(map(earlier.class_key, labels.classes)), column.keys(False)
    else:
        as_typed = codes.are_spelled_as_codes(labels.classes)
        classes, keys = [_class_key(name, as_typed) for name in labels.classes], _keys(column, as_typed)
    index = {key: at for at, key in enumerate(classes)}
    return np.array([index.get(key, -1) for key in keys], np.int64)[column.codes[rows]]


def describe(labels: Labels) -> str:
    if labels.is_regression:
        return f"the label: a number, with mean {labels.mean:.4g} and standard deviation {labels.deviation:.4g}"
    return f"the label: {len(labels.classes)} classes ({', '.join(labels.classes):.200})"


def _are_measured(column: Column, counts: np.ndarray, known: np.ndarray) -> bool:
    are_many = len(np.unique(known)) > (_MAX_NUMBERED_CLASSES if (known == np.rint(known)).all() else 2)
    return are_many and column.holds_numbers(counts) and not column.holds_codes(counts)


def _is_typed(column: Column, counts: np.ndarray) -> bool:
    texts = column.texts
    return codes.are_spelled_as_codes(sorted({texts[code] for code in np.flatnonzero(counts)}))


def _keys(column: Column, as_typed: bool = False) -> list[str]:
    """As a feature's categories, but N/A and the like keep their text, since they may be classes."""
    pairs = zip(column.keys(as_typed), column.texts, strict=True)
    return [key or text.casefold() for key, text in pairs]


def _class_key(name: str, as_typed: bool) -> str:
    return category(name, math.nan if as_typed else numbers.parse(name.lower(), ".")) or name.casefold()


def _is_none(key: str) -> bool:
    """Whether it stands for no label even among words."""
    return key in numbers.EMPTY or (not key[-1].isdigit() and key in label_checks.unlabelled({key: 1, "word": 1}))

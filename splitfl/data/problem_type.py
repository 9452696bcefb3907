"""Whether a text's labels are one class, several classes, or numbers to regress on, in the words of transformers."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from splitfl.data import label_checks
from splitfl.data.classes import list_in
from splitfl.data.tabular import codes, numbers

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
SEPARATOR = re.compile("[,;|]")
_MAX_NUMBERED_CLASSES = 20
# Labels are numbers if this share of them are. The others are then refused, each with its line.
_MOSTLY = 0.75
_WITH_A_COMMA = re.compile(r"[-+]?\d+(,\d+)?")
# These commas belong to one name, as in "under $10,000" and "Payday loan, title loan, or personal loan".
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_ENUMERATION = re.compile(r", (and|or|&) ")


class OtherProblemType(Exception):
    """The labels are for a sibling of the task that is reading them."""

    def __init__(self, problem_type: str) -> None:
        self.problem_type = problem_type


def problem_type_of(cells: Sequence[Any], decimal: str | None) -> str | None:
    """None if a label such as 4,8 may be one number or two classes."""
    lists = [found for found in map(list_in, cells) if found is not None]
    if lists:
        values = [_number(str(value)) for found in lists for value in found]
        return REGRESSION if not any(map(math.isnan, values)) and _has_fractions(values) else MULTI_LABEL
    counts = Counter(str(cell).strip() for cell in cells if cell is not None and not label_checks.is_blank(str(cell)))
    if all(map(_WITH_A_COMMA.fullmatch, counts)) and any("," in label for label in counts):
        return {",": REGRESSION, ".": MULTI_LABEL}.get(decimal or "")
    by_value = Counter[float]()
    for label, count in counts.items():
        if not math.isnan(value := _number(label)):
            by_value[value] += count
    if codes.are_codes([list(counts)], counts.total()):
        by_value.clear()
    if by_value and by_value.total() >= _MOSTLY * counts.total() and _are_measured(by_value):
        return REGRESSION
    return MULTI_LABEL if _are_lists(list(counts)) else SINGLE_LABEL


def joined_by_spaces(cells: Sequence[Any]) -> str | None:
    """A label such as "cs.CL cs.AI", if most labels with spaces are made of words that are labels by themselves."""
    labels = {cell.strip() for cell in cells if isinstance(cell, str)}
    spaced = sorted(label for label in labels if " " in label)
    joined = [label for label in spaced if labels.issuperset(label.split())]
    return joined[0] if 2 * len(joined) > len(spaced) else None


def _number(label: str) -> float:
    by_point = numbers.parse(label.lower(), ".")
    return numbers.parse(label.lower(), ",") if math.isnan(by_point) else by_point


def _has_fractions(values: Iterable[float]) -> bool:
    return any(not value.is_integer() for value in values)


def _are_measured(counts: Counter[float]) -> bool:
    """Whole numbers are classes, unless there are many, with gaps between them, and most occur once."""
    if _has_fractions(counts):
        return len(counts) > 2 or counts.total() == len(counts)
    if len(counts) <= _MAX_NUMBERED_CLASSES or max(counts) <= len(counts):
        return False
    return 2 * list(counts.values()).count(1) > len(counts)


def _are_lists(labels: Sequence[str]) -> bool:
    """One class may be called "Food, drink". Its parts are then no labels, nor do all come up in others."""
    if all(re.fullmatch(r"\d+( +\d+)*", label) for label in labels):
        return any(" " in label for label in labels)
    labels = [label if re.fullmatch(r"[\d,;| ]+", label) else _THOUSANDS.sub("", label) for label in labels]
    if any(re.search(r"[^\W\d][,;|]\w|\d[;|]\d|\d,\d+,\d", label) for label in labels):
        return True
    names = {label.casefold() for label in labels if not _ENUMERATION.search(label)}
    uses = Counter(part for name in names for part in _parts(name))
    for name in filter(SEPARATOR.search, names):
        parts = _parts(name)
        shared = {part for part in parts if uses[part] > 1}
        if parts & names or shared == parts or (shared and "," not in name):
            return True
    return False


def _parts(label: str) -> set[str]:
    return {part.strip() for part in SEPARATOR.split(label)} - {""}

"""How the first and the second release read a cell. The runs that they began go on reading so."""

import math
import re
from datetime import UTC, datetime

import numpy as np

from splitfl.data.tabular import numbers
from splitfl.data.tabular.columns import Column, category

_EMPTY = frozenset({"", "n/a", "#n/a", "na", "nan", "null"})
_DATE = re.compile(
    r"(?:(\d{4})[-/](\d\d?)[-/](\d\d?)|(\d\d?)\.(\d\d?)\.(\d{4}))(?!\d)(?:[ t](\d\d?):(\d\d)(?::(\d\d))?)?", re.ASCII
)


def _parse(text: str, mark: str) -> float:
    """A date is a number too: its days since 1970."""
    date = _DATE.match(text)
    if not date:
        return numbers.plain(text, mark)
    year, month, day = map(int, date.group(1, 2, 3) if date[1] else date.group(6, 5, 4))
    hour, minute, second = (int(part or 0) for part in date.group(7, 8, 9))
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp() / 86_400
    except ValueError:
        return math.nan


class EarlierColumn(Column):
    """It knows no codes and no accounting formats, and NA is always empty."""

    NO_NUMBER = _EMPTY | {"-", "--", ".", "?", "none", "n.a.", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#null!"}
    parse = staticmethod(_parse)

    def keys(self, as_typed: bool) -> list[str]:
        return list(map(key, self.texts, self.numbers.tolist()))


def key(text: str, number: float) -> str:
    if not math.isnan(number):
        return category(text, number)
    return "" if text.casefold() in _EMPTY else " ".join(text.casefold().split())


def class_key(name: str) -> str:
    return key(name, _parse(name.lower(), "."))


def has_no_label(column: Column, kind: str | None) -> np.ndarray:
    """By code."""
    if kind == "category":
        return np.array([not text for text in column.texts])
    if column.is_word.any():
        return np.array([not one for one in column.keys(False)])
    return np.isnan(column.numbers)

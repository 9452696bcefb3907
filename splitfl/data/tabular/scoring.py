"""Checks the rows that are to be scored against training. It goes by what a feature stores, so by its edges.

A column is refused if it is in another unit or another form. An unusual row, drift and a part of the population pass.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from splitfl.data.tabular import dates
from splitfl.data.tabular.columns import Column
from splitfl.data.tabular.preprocessing import BINS, Feature

# A number is far outside the range if it is this many times too large or too small. For few cells, the latter holds.
_FAR, _VERY_FAR, _FEW_CELLS = 3, 10, 10
_FAR_YEARS = 10
# Cents and per cents, thousands, and millions.
_UNITS = (100, 1 / 100, 1000, 1 / 1000, 1e6, 1e-6)
# It takes this many numbers to compare their distribution with training's.
_CELLS_FOR_SHAPE = 20
_NEARLY_ALL = 0.9
# What is less likely than this, among rows like the training rows, is no chance.
_CHANCE = 1e-4
# A spreadsheet's serial number of 1 January 1970.
_SERIAL_OF_1970 = 25_569


class Scored:
    """One file's cells of a feature."""

    def __init__(
        self, feature: Feature, column: Column, texts: Sequence[str], values: np.ndarray, codes: np.ndarray
    ) -> None:
        """`texts` and `values` are by code: a category's value is its index. `codes` are those of the file's rows."""
        self._feature, self._column, self._texts = feature, column, texts
        self._filled = codes[~column.is_blank[codes]]
        is_read = ~np.isnan(values[self._filled])
        self._read, self._unread = self._filled[is_read], self._filled[~is_read]
        self._values = values[self._read]

    def mismatch(self, began_earlier: bool) -> str | None:
        """What is wrong with the column, and the remedy."""
        if not len(self._filled):
            return None
        if not self._feature.is_number:
            return self._lost_zeros() or self._unknown_categories()
        if not len(self._read) or 2 * len(self._unread) > len(self._filled):
            return self._other_form()
        # The earlier releases did not store whether a number was a date, or a per cent.
        if self._feature.is_date or (began_earlier and self._are_written_as_dates()):
            return self._far_dates()
        if began_earlier and self._are_serial_numbers():
            return self._outside(dates.as_text, "holds serial numbers", "write its dates as dates")
        if not began_earlier and self._has_other_percents():
            return self._outside(self._feature.show, "has lost or gained a per cent sign", "write it as in training")
        if self._is_far() or self._is_in_another_unit():
            return self._outside(self._feature.show, "lies far from the training values", "give it in training's unit")
        return None

    def _other_form(self) -> str | None:
        """Even one serial number among dates is no unusual value, but another form."""
        feature = self._feature
        are_serials = feature.is_date and not np.isnan(self._column.numbers[self._unread]).any()
        if len(self._unread) < 3 and not are_serials:
            return None
        kind = "dates" if feature.is_date else "numbers"
        return f"holds values such as {self._example(self._unread)}, where training had {kind}; write them as {kind}"

    def _unknown_categories(self) -> str | None:
        feature, unknown = self._feature, len(self._unread)
        known_empty = feature.empty if "" in feature.categories else 0.0
        known = min(1.0, (feature.known - known_empty) / max(1 - feature.empty, 1e-9))
        if known < 0.5 or unknown < max(3, _NEARLY_ALL * len(self._filled)) or (1 - known) ** unknown > _CHANCE:
            return None
        trained = ", ".join(key for key in feature.categories[:6] if key)
        return (
            f"holds categories that training lacks, such as {self._example(self._unread)}, where it had"
            f" {trained:.120}; spell them as in training, or empty the column"
        )

    def _lost_zeros(self) -> str | None:
        if not (self._feature.as_typed and len(self._unread) > 1):
            return None
        texts = self._texts
        if any(texts[code].startswith("0") and len(texts[code]) > 1 for code in np.unique(self._filled)):
            return None
        padded = {key.lstrip("0"): key for key in self._feature.categories if key.startswith("0")}
        lost = self._unread[np.array([texts[code] in padded for code in self._unread.tolist()])]
        if len(lost) < 2:
            return None
        trained = padded[texts[lost[0]]]
        return f"has lost its leading zeros: {self._example(lost)} was {trained!r} in training; save it as text"

    def _are_written_as_dates(self) -> bool:
        text = self._texts[self._read[0]]
        return not text.isdecimal() and bool(dates.Dates([text]).are_dates[0])

    def _far_dates(self) -> str | None:
        low, high = self._range
        margin = max(high - low, dates.years(_FAR_YEARS))
        far = np.count_nonzero((self._values < low - margin) | (self._values > high + margin))
        if far < 2 or 2 * far <= len(self._values):
            return None
        return self._outside(dates.as_text, "lies far from the training dates", "check its years")

    def _are_serial_numbers(self) -> bool:
        low, high = self._range
        may_be_dates = dates.years(1) < high < _SERIAL_OF_1970
        if len(self._values) < 3 or not may_be_dates or np.mean(self._values > high) < _NEARLY_ALL:
            return False
        days = self._values - _SERIAL_OF_1970
        return bool(np.mean((low - dates.years(1) <= days) & (days <= high + dates.years(_FAR_YEARS))) >= _NEARLY_ALL)

    def _has_other_percents(self) -> bool:
        """62% and 0.62 are one number. 62 is another, in a file of any length."""
        has_signs = 2 * np.count_nonzero(self._column.is_percent[self._read]) > len(self._read)
        sizes, trained = _sizes(self._values), _sizes(np.array(self._feature.edges))
        if has_signs == self._feature.is_percent or not (len(sizes) and len(trained)):
            return False
        typical = np.median(sizes) / np.median(trained)
        if has_signs:
            return bool(typical < 1 / _VERY_FAR and trained[-1] > _FAR * sizes[-1])
        return bool(typical > _VERY_FAR and sizes[-1] > trained[-1])

    def _is_far(self) -> bool:
        """Most of its numbers lie outside the range. Zeros are the same in any unit."""
        low, high = self._range
        values = self._values[self._values != 0]
        factor = _FAR if len(values) >= _FEW_CELLS else _VERY_FAR
        is_far = np.abs(values) > factor * max(-low, high)
        if low > 0 or high < 0:
            is_far |= np.abs(values) < min(abs(low), abs(high)) / factor
        if low >= 0 or high <= 0:
            is_far |= (values * (low + high) < 0) & (np.abs(values) > np.median(np.abs(self._feature.edges)) / factor)
        far = np.count_nonzero(is_far)
        return bool(low < high and far > 1 and 2 * far > len(values))

    def _is_in_another_unit(self) -> bool:
        """Numbers in another unit may lie within a wide range. Unlike a part of the population, they keep its shape."""
        sizes, trained = _sizes(self._values), _sizes(np.array(self._feature.edges))
        if len(trained) < BINS / 2 or len(np.unique(sizes)) < 3:
            return False
        if len(sizes) >= _CELLS_FOR_SHAPE and _distance(sizes, trained) > 0.5:
            tolerance = 0.12 + 1 / math.sqrt(len(sizes))
            if any(_distance(sizes / unit, trained) < tolerance for unit in _UNITS):
                return True
        typical = np.median(sizes) / np.median(trained)
        if typical > _FAR * _VERY_FAR:
            return bool(np.mean(sizes > _FAR * trained[-2]) >= _NEARLY_ALL and sizes[-2] > trained[-1])
        if typical < 1 / (_FAR * _VERY_FAR) and len(sizes) >= 5:
            return bool(np.mean(sizes < trained[1] / _FAR) >= _NEARLY_ALL and len(sizes) < _CELLS_FOR_SHAPE)
        return False

    @property
    def _range(self) -> tuple[float, float]:
        return self._feature.edges[0], self._feature.edges[-1]

    def _outside(self, show: Callable[[float], str], fault: str, remedy: str) -> str:
        low, high = self._range
        middle = self._read[np.argsort(self._values)[len(self._read) // 2 :]]
        return f"{fault}: its median is {self._example(middle)}, and training had {show(low)} to {show(high)}; {remedy}"

    def _example(self, codes: np.ndarray) -> str:
        return f"{self._texts[codes[0]]!r:.60}"


def may_be_left_out(feature: Feature, rows: int) -> bool:
    """Whether so many JSON records can all lack the feature's key, because it is empty in each."""
    return rows < 3 or feature.empty**rows > _CHANCE


def _sizes(values: np.ndarray) -> np.ndarray:
    return np.sort(np.abs(values[values != 0]))


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest gap between two sorted samples' distribution functions, as in the test of Kolmogorov and Smirnov."""
    points = np.concatenate([ours, theirs])
    shares = [np.searchsorted(one, points, "right") / len(one) for one in (ours, theirs)]
    return float(np.abs(shares[0] - shares[1]).max())

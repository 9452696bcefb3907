"""One column of a table, in memory that follows the size of its text."""

import functools
import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from splitfl.data.tabular import codes, numbers, whole_codes
from splitfl.data.tabular.dates import Dates

# A column is one of numbers, or of dates, if at most this share of its filled cells hold anything else.
STRAY_SHARE = 0.1
_SAMPLED_TEXTS = 200


@dataclass(frozen=True)
class Column:
    """Each different value of a file is held once, as text and as a number or NaN. A code is such a value's index."""

    NO_NUMBER: ClassVar[frozenset[str]] = numbers.NO_NUMBER
    parse: ClassVar = staticmethod(numbers.parse)

    name: str
    length: int
    # For each file: its values in UTF-8, with a tab between them. The first is the empty one.
    packed: tuple[bytes, ...]
    numbers: np.ndarray
    # The rows that have a cell, unless all have one, and their codes.
    filled: np.ndarray | None
    filled_codes: np.ndarray
    # Its decimal mark, if its file showed one.
    decimal: str | None = None

    @classmethod
    def joined(cls, parts: Sequence[tuple[int, Self]], length: int) -> Self:
        """Each of `parts` is one file's column, after the number of its first row."""
        rows, found, offset = [], [], 0
        for start, part in parts:
            rows.append(start + (np.arange(part.length, dtype=np.int32) if part.filled is None else part.filled))
            found.append(part.filled_codes + offset)
            offset += len(part.numbers)
        is_whole = sum(part.length for _, part in parts if part.filled is None) == length
        return cls(
            parts[0][1].name,
            length,
            tuple(texts for _, part in parts for texts in part.packed),
            np.concatenate([part.numbers for _, part in parts]),
            None if is_whole else np.concatenate(rows),
            np.concatenate(found),
            next((part.decimal for _, part in parts if part.decimal), None),
        )

    @property
    def texts(self) -> list[str]:
        return b"\t".join(self.packed).decode().split("\t")

    @property
    def codes(self) -> np.ndarray:
        """Each row's."""
        if self.filled is None:
            return self.filled_codes
        found = np.zeros(self.length, np.int32)
        found[self.filled] = self.filled_codes
        return found

    @functools.cached_property
    def dates(self) -> Dates:
        return Dates(self.texts)

    @functools.cached_property
    def is_blank(self) -> np.ndarray:
        """By code: whether it stands for an empty cell, among numbers or dates."""
        found, texts = np.isnan(self.numbers), self.texts
        found[found] = [texts[code].casefold() in self.NO_NUMBER for code in np.flatnonzero(found).tolist()]
        return found

    @functools.cached_property
    def is_percent(self) -> np.ndarray:
        """By code."""
        if not any(b"%" in packed for packed in self.packed):
            return np.zeros(len(self.numbers), bool)
        return np.array(["%" in text for text in self.texts])

    @property
    def is_word(self) -> np.ndarray:
        """By code."""
        return np.isnan(self.numbers) & ~self.is_blank

    def keys(self, as_typed: bool) -> list[str]:
        """Each value as a category. The empty one is "". NA is a value only among words."""
        has_words = self.is_word.any()
        pairs = zip(self.texts, self.numbers.tolist(), strict=True)
        found = (category(text, math.nan if as_typed else number) for text, number in pairs)
        return [key if has_words or key != "na" else "" for key in found]

    def text(self, row: int) -> str:
        return self.texts[self.codes[row]]

    def first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """By code."""
        return np.bincount(self.codes[rows], minlength=len(self.numbers))

    def counts_by_key(self, rows: np.ndarray, as_typed: bool) -> Counter[str]:
        found = Counter[str]()
        for key, count in zip(self.keys(as_typed), self.counts(rows).tolist(), strict=True):
            found[key] += count
        return +found

    def holds_numbers(self, counts: np.ndarray) -> bool:
        return bool(counts[self.is_word].sum() <= STRAY_SHARE * counts[~self.is_blank].sum())

    def holds_dates(self, counts: np.ndarray) -> bool:
        filled = np.flatnonzero((counts > 0) & ~self.is_blank)
        texts, step = self.texts, math.ceil(len(filled) / _SAMPLED_TEXTS) or 1
        if not Dates([texts[code] for code in filled[::step]]).are_dates.any():
            return False
        return bool(counts[filled][~self.dates.are_dates[filled]].sum() <= STRAY_SHARE * counts[filled].sum())

    def holds_codes(self, counts: np.ndarray) -> bool:
        return codes.are_codes(self._occurring(counts), counts[~self.is_blank].sum())

    def holds_whole_codes(self, counts: np.ndarray) -> bool:
        occurs = (counts > 0) & np.isfinite(self.numbers)
        values, places = np.unique(self.numbers[occurs], return_inverse=True)
        return whole_codes.are_codes(self.name, values, np.bincount(places, counts[occurs]))

    def is_spelled_as_codes(self, counts: np.ndarray) -> bool:
        return any(map(codes.are_spelled_as_codes, self._occurring(counts)))

    def _occurring(self, counts: np.ndarray) -> list[list[str]]:
        """For each file: its texts that are counted, and are not blank."""
        occurs = iter(((counts > 0) & ~self.is_blank).tolist())
        return [[text for text in packed.decode().split("\t") if next(occurs)] for packed in self.packed]


def category(text: str, number: float) -> str:
    """1 and 1.0 are one category, and so are Yes, yes and "yes.". The empty one is ""."""
    if not math.isnan(number):
        return f"{number + 0.0:.15g}"
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if key.endswith(".") and key[-2:-1].isalpha():
        key = key[:-1]
    return "" if key in numbers.EMPTY else key

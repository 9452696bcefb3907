"""How an owner's columns become a network's inputs. That is fitted on the training rows.

A number is encoded by piecewise-linear bins (Gorishniy et al., arXiv 2203.05556), and a category as one-hot. Each input
is centred, so that 0 stands for "unknown": an empty number, or a category that is rare or was never seen.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Annotated

import numpy as np
import pydantic

from splitfl.core import seeds
from splitfl.data.labels import Fitted
from splitfl.data.tabular import dates, numbers
from splitfl.data.tabular.columns import Column, category
from splitfl.data.tabular.dates import Order

BINS, MAX_CATEGORIES = 16, 256
_ROWS_IN_CACHE = 256
# For a column of which nothing is known: two points to each doubling, and slots that its words are hashed into.
_MAGNITUDES = [factor * 2.0**power for power in range(-7, 27) for factor in (1, 1.5)]
_ANY_NUMBER = (*(-value for value in _MAGNITUDES[::-2]), 0.0, *_MAGNITUDES)
_WORD_SLOTS = 64
# Such a field is stored only where it is set, so what a run stored without it keeps its digest.
_IF_SET = pydantic.Field(exclude_if=lambda value: not value)


class Feature(Fitted, frozen=True):
    """A column with neither edges nor categories tells nothing, and is not used."""

    name: str
    is_number: bool
    edges: tuple[float, ...] = ()
    # The mark that its numbers had.
    decimal: str | None = None
    categories: tuple[str, ...] = ()
    # The share of the training rows in which it is empty.
    empty: float = 0.0
    # And that in which it has one of its categories.
    known: float = 0.0
    # Of each of its inputs.
    means: tuple[float, ...] = ()
    # Its categories are codes, so 007 is not 7.
    as_typed: Annotated[bool, _IF_SET] = False
    # Most of its numbers had a per cent sign.
    is_percent: Annotated[bool, _IF_SET] = False
    # Its amounts had DR after them and never CR, as on a bank's statement. Otherwise a credit is negative.
    negates_debits: Annotated[bool, _IF_SET] = False
    # Its numbers are days since 1970. A year of two digits is one of the hundred that begin with `first_year`.
    is_date: Annotated[bool, _IF_SET] = False
    date_order: Annotated[Order | None, _IF_SET] = None
    first_year: Annotated[int, _IF_SET] = 0
    # It was not fitted. A number lights the inputs of its two nearest edges, and any other cell one of these slots.
    word_slots: Annotated[int, _IF_SET] = 0

    @classmethod
    def for_any_value(cls, name: str, decimal: str | None) -> "Feature":
        means = (0.0,) * (len(_ANY_NUMBER) + _WORD_SLOTS)
        return cls(name=name, is_number=False, edges=_ANY_NUMBER, decimal=decimal, means=means, word_slots=_WORD_SLOTS)

    @classmethod
    def fit(cls, column: Column, rows: np.ndarray, kind: str, date_order: Order | None) -> "Feature":
        """`kind` is "number", "date" or "category"."""
        counts = column.counts(rows)
        if kind == "category":
            found = cls._of_categories(column, rows)
        else:
            found = cls._of_dates(column, date_order) if kind == "date" else cls._of_numbers(column, counts)
            values = found.values(column, date_order)
            is_known = ~np.isnan(values)
            edges = _edges(np.repeat(values[is_known], counts[is_known]))
            empty = float(counts[~is_known].sum() / len(rows))
            found = found.model_copy(update={"edges": tuple(edges.tolist()), "empty": empty})
        return found._with_means(found.places(column, date_order), counts)

    @classmethod
    def _of_categories(cls, column: Column, rows: np.ndarray) -> "Feature":
        occurring = column.counts(rows)
        as_typed = column.holds_codes(occurring) or column.is_spelled_as_codes(occurring)
        counts = column.counts_by_key(rows, as_typed)
        common = sorted((key for key in counts if counts[key] > 1), key=lambda key: (-counts[key], key))
        kept = sorted(common[:MAX_CATEGORIES]) if len(counts) > 1 else []
        return cls(
            name=column.name,
            is_number=False,
            as_typed=as_typed,
            categories=tuple(kept),
            empty=counts[""] / len(rows),
            known=sum(map(counts.__getitem__, kept)) / len(rows),
        )

    @classmethod
    def _of_dates(cls, column: Column, order: Order | None) -> "Feature":
        return cls(name=column.name, is_number=True, is_date=True, date_order=order, first_year=column.dates.first_year)

    @classmethod
    def _of_numbers(cls, column: Column, counts: np.ndarray) -> "Feature":
        is_number = ~np.isnan(column.numbers)
        sides = set(_sides(column)[is_number & (counts > 0)])
        return cls(
            name=column.name,
            is_number=True,
            decimal=column.decimal,
            is_percent=bool(2 * counts[is_number & column.is_percent].sum() > counts[is_number].sum()),
            negates_debits="dr" in sides and "cr" not in sides,
        )

    def _with_means(self, places: np.ndarray, counts: np.ndarray) -> "Feature":
        """Both are by code."""
        if not self.inputs:
            return self
        is_known = ~np.isnan(places)
        known, weights = places[is_known].astype(float), counts[is_known] / counts[is_known].sum()
        if self.is_number:
            means = [_input(known, step, True) @ weights for step in range(len(self.edges) - 1)]
            means += [self.empty] if self.empty else []
        else:
            means = np.bincount(known.astype(int), weights, len(self.categories)).tolist()
        return self.model_copy(update={"means": tuple(round(float(mean), 6) for mean in means)})

    @property
    def inputs(self) -> list[tuple[int, int, bool]]:
        """For each: whether it flags an unknown place, its bin or category, and whether it is a bin."""
        if self.word_slots:
            return [(0, step, False) for step in range(len(self.edges) + self.word_slots)]
        bins = [(0, step, True) for step in range(len(self.edges) - 1)]
        flag = [(1, 1, False)] if self.is_number and 0 < self.empty < 1 else []
        return bins + flag + [(0, step, False) for step in range(len(self.categories))]

    def values(self, column: Column, date_order: Order | None) -> np.ndarray:
        """By code: a number or a date's days, or NaN."""
        if self.is_date:
            return column.dates.days(date_order or "dmy", self.first_year)
        if self.negates_debits:
            return np.where(_sides(column) == "", column.numbers, -column.numbers)
        return column.numbers

    def places(self, column: Column, date_order: Order | None) -> np.ndarray:
        """By code: a number's place among the edges or a category's index, and NaN if that is unknown."""
        if self.edges:
            values = self.values(column, date_order)
            places = np.interp(values, self.edges, np.arange(len(self.edges)))
            places[np.isnan(values)] = self._slots(column, np.isnan(values)) if self.word_slots else np.nan
            return places.astype(np.float32)
        index = {key: float(number) for number, key in enumerate(self.categories)}
        if "" in index:  # Where training had no category NA, that is how R writes an empty cell.
            index.setdefault("na", index[""])
        return np.array([index.get(key, np.nan) for key in column.keys(self.as_typed)], np.float32)

    def _slots(self, column: Column, is_wanted: np.ndarray) -> list[int]:
        keys = (category(text, math.nan) for text in itertools.compress(column.texts, is_wanted))
        return [len(self.edges) + int.from_bytes(seeds.digest(key)[:8], "little") % self.word_slots for key in keys]

    def show(self, value: float) -> str:
        if self.is_date:
            return dates.as_text(value)
        return f"{value * 100:g}%" if self.is_percent else f"{value + 0.0:g}"

    def describe(self) -> str:
        if self.word_slots:
            return "any number or word; privacy.dp.ranges or privacy.dp.categories could say more"
        if not self.inputs:
            if self.as_typed:
                return "not used: it holds codes, and has one, or none occurs twice"
            if self.empty == 1:
                return "not used: it holds no value"
            reason = "it is the same in every row" if self.is_number else "it has one value, or none occurs twice"
            return f"not used: {reason}"
        empty = f", {self.empty:.1%} empty" if self.empty else ""
        if not self.is_number:
            return f"category, {len(self.categories)} {'codes' if self.as_typed else 'values'}{empty}"
        span = f"from {self.show(self.edges[0])} to {self.show(self.edges[-1])}"
        return f"{'date' if self.is_date else 'number'} {span}, {len(self.edges) - 1} bins{empty}"


class Preprocessing(Fitted, frozen=True):
    # By name in lower case, and in that order, so that the order of a file's columns makes no difference.
    features: dict[str, Feature]

    @functools.cached_property
    def used(self) -> dict[str, Feature]:
        return {name: feature for name, feature in self.features.items() if feature.inputs}

    @property
    def width(self) -> int:
        """An owner with no column to use gives one input, which is always 0."""
        return max(1, sum(len(feature.means) for feature in self.used.values()))

    def encode(self, places: np.ndarray) -> np.ndarray:
        if not self.used:
            return np.zeros((len(places), 1), np.float32)
        sources, steps, ramps, means = self._inputs
        everything, unknown = np.zeros((len(places), self.width), np.float32), np.isnan(places)
        inputs = everything[:, : len(sources)]
        self._light(places, everything[:, len(sources) :])
        known = np.concatenate([np.nan_to_num(places), unknown], axis=1)
        unknown = np.concatenate([unknown, np.zeros_like(unknown)], axis=1)
        for start in range(0, len(places), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            np.subtract(_input(known[rows].take(sources, axis=1), steps, ramps), means, out=inputs[rows])
            if unknown[rows].any():
                inputs[rows] *= ~unknown[rows].take(sources, axis=1)
        return everything

    def _light(self, places: np.ndarray, inputs: np.ndarray) -> None:
        """The features that were not fitted come last. Of their many inputs, a cell sets one or two."""
        start, rows = 0, np.arange(len(places))
        for at, feature in enumerate(self.used.values()):
            if feature.word_slots:
                lower, upper = np.floor(places[:, at]), np.ceil(places[:, at])
                inputs[rows, start + upper.astype(int)] = places[:, at] - lower
                inputs[rows, start + lower.astype(int)] = 1 - (places[:, at] - lower)
                start += len(feature.means)

    @functools.cached_property
    def _inputs(self) -> tuple[np.ndarray, ...]:
        found = [
            (at + flag * len(self.used), step, ramp, mean)
            for at, feature in enumerate(self.used.values())
            if not feature.word_slots
            for (flag, step, ramp), mean in zip(feature.inputs, feature.means, strict=True)
        ]
        types = (np.int64, np.float32, np.bool_, np.float32)
        return tuple(np.array([one[part] for one in found], kind) for part, kind in enumerate(types))


def kind_of(column: Column, rows: np.ndarray, stated: str | None) -> str:
    """One of "number", "date" and "category". Dates are numbers too, to a job that has `stated` that."""
    if stated in ("category", "date"):
        return stated
    counts = column.counts(rows)
    if column.holds_numbers(counts):
        return "category" if not stated and column.holds_codes(counts) else "number"
    return "date" if column.holds_dates(counts) else stated or "category"


def aligned(lines: Iterable[tuple[str, str]]) -> list[str]:
    """Each column's name, and what is said of it."""
    shown = [(f"{name:.40}", text) for name, text in lines]
    return [f"{name:{max(len(name) for name, _ in shown)}}  {text}" for name, text in shown]


def _edges(known: np.ndarray) -> np.ndarray:
    """Quantiles. A value that fills more than a bin, as 0 often does, gets one, and leaves the rest to the others."""
    values, counts = np.unique(known, return_counts=True)
    if len(values) <= BINS + 1:
        return values
    weights = counts
    while ((capped := np.minimum(counts, weights.sum() // BINS)) != weights).any():
        weights = capped
    places = np.searchsorted(np.cumsum(weights), np.arange(1, BINS) * weights.sum() // BINS, "right")
    return values[np.unique([0, *places, len(values) - 1])]


def _input(places: np.ndarray, steps: np.ndarray | int, ramps: np.ndarray | bool) -> np.ndarray:
    """A bin's input rises from 0 to 1 across it. A category's is 1 at its own index. NaN stays NaN."""
    past = places - steps
    if not np.all(ramps):
        past = np.where(ramps, past, 1 - np.abs(past))
    return past.clip(0, 1, out=past)


def _sides(column: Column) -> np.ndarray:
    """By code: "cr", "dr" or ""."""
    if not any(b"r" in packed.lower() for packed in column.packed):
        return np.full(len(column.numbers), "")
    return np.array([numbers.side(text.lower()) or "" for text in column.texts])

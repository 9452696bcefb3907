"""How an owner's columns become a network's inputs. That is fitted on the training rows.

A number is encoded by piecewise-linear bins (Gorishniy et al., arXiv 2203.05556), and a category as one-hot. Each input
is centred, so that 0 stands for "unknown": an empty number, or a category that is rare or was never seen. A column of
many categories is embedded instead. A scorecard takes each cell's bin as it is.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np
import pydantic

from splitfl.core import seeds
from splitfl.core.tensors import BLANK
from splitfl.data.labels import Fitted
from splitfl.data.tabular import date_parts, dates, numbers
from splitfl.data.tabular.columns import Column, category
from splitfl.data.tabular.dates import Order

BINS, MAX_ONE_HOT = 16, 32
_ROWS_IN_CACHE = 256
# For a column of which nothing is known: two points to each doubling, and slots that its words are hashed into.
_MAGNITUDES = [factor * 2.0**power for power in range(-7, 27) for factor in (1, 1.5)]
_ANY_NUMBER = (*(-value for value in _MAGNITUDES[::-2]), 0.0, *_MAGNITUDES)
_WORD_SLOTS = 64
# Such a field is stored only where it is set, so what a run stored without it keeps its digest.
_IF_SET = pydantic.Field(exclude_if=lambda value: not value)


class Resolution(NamedTuple):
    """How finely one owner's columns are encoded."""

    bins: int
    # A category that has fewer training rows is unknown.
    least_rows: int
    embeds: bool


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
    # It has no inputs, but a row of the embedding's table for each category, and one for the unknown.
    is_embedded: Annotated[bool, _IF_SET] = False
    # The categories that owners have not told each other are hashed into this many more.
    rare_slots: Annotated[int, _IF_SET] = 0
    # Its categories are this part of the dates in the column of its name.
    part: Annotated[date_parts.Part | None, _IF_SET] = None

    @classmethod
    def for_any_value(cls, name: str, decimal: str | None) -> "Feature":
        means = (0.0,) * (len(_ANY_NUMBER) + _WORD_SLOTS)
        return cls(name=name, is_number=False, edges=_ANY_NUMBER, decimal=decimal, means=means, word_slots=_WORD_SLOTS)

    @classmethod
    def unfitted(cls, column: Column, rows: np.ndarray, kind: str, date_order: Order | None) -> "Feature":
        """It says only how the column is written. `kind` is "number", "date" or "category"."""
        counts = column.counts(rows)
        if kind == "category":
            as_typed = column.holds_codes(counts) or column.is_spelled_as_codes(counts)
            return cls(name=column.name, is_number=False, as_typed=as_typed)
        return cls._of_dates(column, date_order) if kind == "date" else cls._of_numbers(column, counts)

    def fit(self, column: Column, rows: np.ndarray, resolution: Resolution) -> "Feature":
        if self.is_number:
            counts, values = column.counts(rows), self.values(column, self.date_order)
            is_known = ~np.isnan(values)
            edges = quantiles(values[is_known], counts[is_known], resolution.bins)
            return self.model_copy(update={"edges": edges, "empty": float(counts[~is_known].sum() / len(rows))})
        by_key = column.counts_by_key(rows, self.as_typed)
        kept = sorted(key for key, count in by_key.items() if count >= resolution.least_rows and len(by_key) > 1)
        found = {
            "categories": tuple(kept),
            "empty": by_key[""] / len(rows),
            "known": sum(by_key[key] for key in kept) / len(rows),
            "is_embedded": resolution.embeds and len(kept) > MAX_ONE_HOT,
        }
        return self.model_copy(update=found)

    def parts(self, has_times: bool) -> dict[str, "Feature"]:
        """Of a date, by what each is called after its column's name."""
        if not (self.is_date and self.edges[1:]):
            return {}
        written = self.model_dump(include={"name", "is_date", "date_order", "first_year"})
        return {
            part: Feature(**written, is_number=False, part=part, categories=date_parts.NAMES[part])
            for part in date_parts.worth_having(self.edges[-1] - self.edges[0], has_times)
        }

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

    def totals(self, column: Column, rows: np.ndarray) -> np.ndarray:
        """The sum of each bin's or category's input over the rows whose place is known, and last their number."""
        places, counts = self.places(column, self.date_order), column.counts(rows)
        is_known = ~np.isnan(places)
        known, counts = places[is_known].astype(float), counts[is_known]
        if self.is_number:
            sums = [_input(known, step, True) @ counts for step in range(len(self.edges) - 1)]
        else:
            sums = np.bincount(known.astype(int), counts, len(self.inputs)).tolist()[: len(self.inputs)]
        return np.array([*sums, counts.sum()], float)

    def centred(self, totals: np.ndarray) -> "Feature":
        means = (totals[:-1] / max(1.0, totals[-1])).tolist()
        if self._flags_empty:
            means.append(self.empty)
        return self.model_copy(update={"means": tuple(round(mean, 6) for mean in means)})

    @property
    def is_used(self) -> bool:
        return bool(self.is_embedded or self.inputs)

    @property
    def inputs(self) -> list[tuple[int, int, bool]]:
        """For each: whether it flags an unknown place, its bin or category, and whether it is a bin."""
        if self.is_embedded:
            return []
        if self.word_slots:
            return [(0, step, False) for step in range(len(self.edges) + self.word_slots)]
        bins = [(0, step, True) for step in range(len(self.edges) - 1)]
        flag = [(1, 1, False)] if self._flags_empty else []
        return bins + flag + [(0, step, False) for step in range(len(self.categories))]

    @property
    def _flags_empty(self) -> bool:
        return self.is_number and 0 < self.empty < 1

    @property
    def bin_count(self) -> int:
        """The last is for an unknown place. The largest number has a bin of its own only if each number has one."""
        if not self.is_number:
            return len(self.categories) + self.rare_slots + 1
        return min(len(self.edges), BINS) + 1

    def bin_names(self) -> list[str]:
        if not self.is_number:
            return [*(key or "(empty)" for key in self.categories), "(any other)"]
        cuts = [self.show(edge, digits=10) for edge in self.edges[1 : self.bin_count - 1]]
        if not cuts:
            return ["(any number)", "(empty)"]
        between = [f"{low} to under {high}" for low, high in itertools.pairwise(cuts)]
        return [f"under {cuts[0]}", *between, f"{cuts[-1]} or more", "(empty)"]

    def values(self, column: Column, date_order: Order | None) -> np.ndarray:
        """By code: a number or a date's days, or NaN."""
        if self.is_date:
            return column.dates.days(date_order or "dmy", self.first_year)
        if self.negates_debits:
            return np.where(_sides(column) == "", column.numbers, -column.numbers)
        return column.numbers

    def places(self, column: Column, date_order: Order | None) -> np.ndarray:
        """By code: a number's place among the edges or a category's index, and NaN if that is unknown."""
        if self.part:
            return date_parts.numbers(self.part, self.values(column, date_order))
        if self.edges:
            values = self.values(column, date_order)
            places = np.interp(values, self.edges, np.arange(len(self.edges)))
            places[np.isnan(values)] = self._slots(column, np.isnan(values)) if self.word_slots else np.nan
            return places.astype(np.float32)
        return np.array([self._place_of(key) for key in column.keys(self.as_typed)], np.float32)

    def _place_of(self, key: str) -> float:
        """Where training had no category NA, that is how R writes an empty cell."""
        index = self._index
        if key in index:
            return index[key]
        if key == "na" and "" in index:
            return index[""]
        return len(index) + _slot(key, self.rare_slots) if self.rare_slots else np.nan

    @functools.cached_property
    def _index(self) -> dict[str, int]:
        return {key: number for number, key in enumerate(self.categories)}

    def _slots(self, column: Column, is_wanted: np.ndarray) -> list[int]:
        keys = (category(text, math.nan) for text in itertools.compress(column.texts, is_wanted))
        return [len(self.edges) + _slot(key, self.word_slots) for key in keys]

    def show(self, value: float, digits: int = 6) -> str:
        if self.is_date:
            return dates.as_text(value)
        return f"{value * 100:.{digits}g}%" if self.is_percent else f"{value + 0.0:.{digits}g}"

    def describe(self) -> str:
        if self.word_slots:
            return "any number or word; privacy.dp.ranges or privacy.dp.categories could say more"
        if not self.is_used:
            if self.as_typed:
                return "not used: it holds codes, and has one, or none occurs twice"
            if self.empty == 1:
                return "not used: it holds no value"
            reason = "it is the same in every row" if self.is_number else "it has one value, or none occurs twice"
            return f"not used: {reason}"
        empty = f", {self.empty:.1%} empty" if self.empty else ""
        if not self.is_number:
            kind = f"category, {len(self.categories):,} {'codes' if self.as_typed else 'values'}{empty}"
            return f"{kind}, embedded" if self.is_embedded else kind
        span = f"from {self.show(self.edges[0])} to {self.show(self.edges[-1])}"
        return f"{'date' if self.is_date else 'number'} {span}, {len(self.edges) - 1} bins{empty}"


class Preprocessing(Fitted, frozen=True):
    # By name in lower case, and in that order, so that the order of a file's columns makes no difference.
    features: dict[str, Feature]
    # By their columns' names, and then by part.
    date_parts: Annotated[dict[str, dict[str, Feature]], _IF_SET] = {}  # noqa: RUF012

    @functools.cached_property
    def used(self) -> dict[str, Feature]:
        return {name: feature for name, feature in self.features.items() if feature.is_used}

    @functools.cached_property
    def encoded(self) -> list[tuple[str, Feature]]:
        """What each of a row's places is of, with its column's name."""
        parts = [(name, part) for name, own in self.date_parts.items() for part in own.values()]
        return [*self.used.items(), *parts]

    @property
    def width(self) -> int:
        """An owner with no such input gives one, which is always 0."""
        return max(1, sum(len(feature.means) for _, feature in self.encoded))

    @functools.cached_property
    def embedded(self) -> list[int]:
        """Among `encoded`."""
        return [at for at, (_, feature) in enumerate(self.encoded) if feature.is_embedded]

    @functools.cached_property
    def bin_counts(self) -> np.ndarray:
        return np.array([feature.bin_count for _, feature in self.encoded], np.int32)

    def describe(self, name: str, is_agreed: bool) -> str:
        if is_agreed and not self.features[name].is_used:
            return "not used: too few rows differ for the owners to agree on its values"
        parts = self.date_parts.get(name)
        return self.features[name].describe() + (f", and its {', '.join(parts)}" if parts else "")

    def bins(self, places: np.ndarray, is_blank: np.ndarray) -> np.ndarray:
        """Each column's are numbered from 0."""
        unknown = self.bin_counts - 1
        found = np.where(np.isnan(places), unknown, np.minimum(np.floor(places), unknown - 1))
        return np.where(is_blank, BLANK, found).astype(np.int32)

    def table_rows(self, places: np.ndarray, is_blank: np.ndarray) -> np.ndarray:
        """Of the embedded features, whose rows follow one another in one table. A blank counts as unknown."""
        counts, own = self.bin_counts[self.embedded], places[:, self.embedded]
        found = np.where(np.isnan(own) | is_blank[:, self.embedded], counts - 1, own)
        return (found + np.cumsum(counts) - counts).astype(np.int32)

    def encode(self, places: np.ndarray, is_blank: np.ndarray) -> np.ndarray:
        """The inputs of a blank cell are their means."""
        if not any(feature.means for _, feature in self.encoded):
            return np.zeros((len(places), 1), np.float32)
        sources, steps, ramps, means = self._inputs
        everything, unknown = np.zeros((len(places), self.width), np.float32), np.isnan(places)
        inputs = everything[:, : len(sources)]
        self._light(places, is_blank, everything[:, len(sources) :])
        known = np.concatenate([np.nan_to_num(places), unknown], axis=1)
        unknown = np.concatenate([unknown | is_blank, is_blank], axis=1)
        for start in range(0, len(places), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            np.subtract(_input(known[rows].take(sources, axis=1), steps, ramps), means, out=inputs[rows])
            if unknown[rows].any():
                inputs[rows] *= ~unknown[rows].take(sources, axis=1)
        return everything

    def _light(self, places: np.ndarray, is_blank: np.ndarray, inputs: np.ndarray) -> None:
        """The features that were not fitted come last. Of their many inputs, a cell sets one or two."""
        start, rows = 0, np.arange(len(places))
        for at, (_, feature) in enumerate(self.encoded):
            if feature.word_slots:
                lower, upper = np.floor(places[:, at]), np.ceil(places[:, at])
                inputs[rows, start + upper.astype(int)] = places[:, at] - lower
                inputs[rows, start + lower.astype(int)] = 1 - (places[:, at] - lower)
                inputs[is_blank[:, at], start : start + len(feature.means)] = 0
                start += len(feature.means)

    @functools.cached_property
    def _inputs(self) -> tuple[np.ndarray, ...]:
        found = [
            (at + flag * len(self.encoded), step, ramp, mean)
            for at, (_, feature) in enumerate(self.encoded)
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
        are_codes = not stated and (column.holds_codes(counts) or column.holds_whole_codes(counts))
        return "category" if are_codes else "number"
    return "date" if column.holds_dates(counts) else stated or "category"


def aligned(lines: Iterable[tuple[str, str]]) -> list[str]:
    """Each column's name, and what is said of it."""
    shown = [(f"{name:.40}", text) for name, text in lines]
    return [f"{name:{max(len(name) for name, _ in shown)}}  {text}" for name, text in shown]


def quantiles(values: np.ndarray, counts: np.ndarray, bins: int) -> tuple[float, ...]:
    """The bins' edges. A value that fills more than a bin, as 0 often does, gets one, and leaves the rest to others."""
    values, places = np.unique(values[counts > 0], return_inverse=True)
    if len(values) <= bins + 1:
        return tuple(values.tolist())
    weights = counts = np.bincount(places, counts[counts > 0]).astype(np.int64)
    while ((capped := np.minimum(counts, weights.sum() // bins)) != weights).any():
        weights = capped
    places = np.searchsorted(np.cumsum(weights), np.arange(1, bins) * weights.sum() // bins, "right")
    return tuple(values[np.unique([0, *places, len(values) - 1])].tolist())


def _slot(key: str, slots: int) -> int:
    return int.from_bytes(seeds.digest(key)[:8], "little") % slots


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

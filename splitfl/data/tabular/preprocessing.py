"""How an owner's columns become a network's inputs, and its labels the targets. Both are fitted on training rows.

A number is encoded by piecewise-linear bins (Gorishniy et al., arXiv 2203.05556), and a category as one-hot. Each input
is centred, so that 0 stands for "unknown": an empty number, or a category that is rare or was never seen.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.labels import Fitted, Labels
from splitfl.data.tabular import numbers
from splitfl.data.tabular.columns import Column, category

BINS, MAX_CATEGORIES, MAX_CLASSES = 16, 256, 1000
# A column is one of numbers if at most this share of its filled cells hold words.
_STRAY_WORDS = 0.1
# Labels that are whole numbers are classes, if there are no more of them than this.
_MAX_NUMBERED_CLASSES = 20
_ROWS_IN_CACHE = 256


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

    @classmethod
    def fit(cls, column: Column, rows: np.ndarray, kind: str | None) -> "Feature":
        if kind == "number" or (kind is None and _holds_numbers(column, rows)):
            values = column.numbers[column.codes[rows]]
            edges, empty = tuple(_edges(values[~np.isnan(values)])), float(np.isnan(values).mean())
            found = cls(name=column.name, is_number=True, edges=edges, decimal=column.decimal, empty=empty)
        else:
            counts = _count(column, rows)
            common = sorted((key for key in counts if counts[key] > 1), key=lambda key: (-counts[key], key))
            kept = sorted(common[:MAX_CATEGORIES]) if len(counts) > 1 else []
            found = cls(
                name=column.name,
                is_number=False,
                categories=tuple(kept),
                empty=counts[""] / len(rows),
                known=sum(map(counts.__getitem__, kept)) / len(rows),
            )
        places = found.places(column, rows)
        means = [np.nanmean(_input(places[:, at], step, ramp), dtype=float) for at, step, ramp in found.inputs]
        return found.model_copy(update={"means": tuple(round(float(mean), 6) for mean in means)})

    @property
    def inputs(self) -> list[tuple[int, int, bool]]:
        """For each: the column of `places` that it reads, its bin or category, and whether it is a bin."""
        bins = [(0, step, True) for step in range(len(self.edges) - 1)]
        flag = [(1, 1, False)] if self.is_number and 0 < self.empty < 1 else []
        return bins + flag + [(0, step, False) for step in range(len(self.categories))]

    def places(self, column: Column, rows: np.ndarray) -> np.ndarray:
        """(rows, 2): a number's place among the edges or a category's index, NaN if unknown; and whether it is so."""
        if self.edges:
            values = np.interp(column.numbers, self.edges, np.arange(len(self.edges)))
            values[np.isnan(column.numbers)] = np.nan
        else:
            index = {key: float(number) for number, key in enumerate(self.categories)}
            values = np.array([index.get(key, np.nan) for key in column.keys]) if index else column.numbers * np.nan
        values = values.astype(np.float32)[column.codes[rows]]
        return np.stack([values, np.isnan(values)], axis=1)

    def describe(self) -> str:
        if not self.inputs:
            return "not used: " + (
                "it is the same in every row" if self.is_number else "it has one value, or none occurs twice"
            )
        empty = f", {self.empty:.1%} empty" if self.empty else ""
        if self.is_number:
            return f"number from {self.edges[0]:g} to {self.edges[-1]:g}, {len(self.edges) - 1} bins{empty}"
        return f"category, {len(self.categories)} values{empty}"


class Preprocessing(Fitted, frozen=True):
    # By name in lower case.
    features: dict[str, Feature]

    @classmethod
    def fit(cls, columns: Mapping[str, Column], rows: np.ndarray, types: Mapping[str, str]) -> "Preprocessing":
        """In the order of the columns' names, so that their order in a file makes no difference."""
        return cls(features={name: Feature.fit(columns[name], rows, types.get(name)) for name in sorted(columns)})

    @functools.cached_property
    def used(self) -> dict[str, Feature]:
        return {name: feature for name, feature in self.features.items() if feature.inputs}

    @property
    def width(self) -> int:
        """An owner with no column to use gives one input, which is always 0."""
        return max(1, len(self._inputs[0]))

    def places(self, columns: Mapping[str, Column], rows: np.ndarray) -> np.ndarray:
        """What `encode` takes. It is as small as the table, where the inputs are many times that."""
        found = np.empty((len(rows), len(self.used)), np.float32)
        for at, (name, feature) in enumerate(self.used.items()):
            found[:, at] = feature.places(columns[name], rows)[:, 0]
        return found

    def encode(self, places: np.ndarray) -> np.ndarray:
        if not self.used:
            return np.zeros((len(places), 1), np.float32)
        sources, steps, ramps, means = self._inputs
        inputs, unknown = np.empty((len(places), self.width), np.float32), np.isnan(places)
        known = np.concatenate([np.nan_to_num(places), unknown], axis=1)
        unknown = np.concatenate([unknown, np.zeros_like(unknown)], axis=1)
        for start in range(0, len(places), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            np.subtract(_input(known[rows].take(sources, axis=1), steps, ramps), means, out=inputs[rows])
            if unknown[rows].any():
                inputs[rows] *= ~unknown[rows].take(sources, axis=1)
        return inputs

    @functools.cached_property
    def _inputs(self) -> tuple[np.ndarray, ...]:
        found = [
            (at + flag * len(self.used), step, ramp, mean)
            for at, feature in enumerate(self.used.values())
            for (flag, step, ramp), mean in zip(feature.inputs, feature.means, strict=True)
        ]
        types = (np.int64, np.float32, np.bool_, np.float32)
        return tuple(np.array([one[part] for one in found], kind) for part, kind in enumerate(types))


def fit_labels(column: Column, rows: np.ndarray, kind: str | None, key: str) -> Labels:
    values = column.numbers[column.codes[rows]]
    known = values[~np.isnan(values)]
    is_measured = len(np.unique(known)) > (_MAX_NUMBERED_CLASSES if (known == np.rint(known)).all() else 2)
    if kind == "number" or (kind is None and is_measured and _holds_numbers(column, rows)):
        mean, deviation = (float(f"{figure:.9g}") for figure in ((known.mean(), known.std()) if len(known) else (0, 0)))
        return Labels(is_regression=True, mean=mean, deviation=deviation or 1.0, layout={"labels": ("float32", ())})
    counts = np.bincount(column.codes[rows], minlength=len(column.texts))
    # A class is spelled as most of its rows spell it.
    codes = {column.keys[code]: code for code in np.argsort(counts, kind="stable") if counts[code]}
    if not 2 <= len(codes) <= MAX_CLASSES:
        raise InputError(
            f"the labels in {column.name:.80} have {len(codes):,} different values in the training rows, where"
            f" classes need from 2 to {MAX_CLASSES:,}; check {key}"
        )
    order = sorted(codes, key=str if np.isnan(values).any() else float)
    spelled = ((key, column.texts[codes[key]].decode()) for key in order)
    return Labels(classes=tuple(key if re.search("[.,]", text) and _is_number(key) else text for key, text in spelled))


def targets(labels: Labels, column: Column, rows: np.ndarray) -> np.ndarray:
    """Standardised numbers, or the classes' indices. What cannot be scored is NaN or -1."""
    if labels.is_regression:
        return ((column.numbers[column.codes[rows]] - labels.mean) / labels.deviation).astype(np.float32)
    index = {category(name, numbers.parse(name.lower(), ".")): at for at, name in enumerate(labels.classes)}
    return np.array([index.get(key, -1) for key in column.keys], np.int64)[column.codes[rows]]


def describe_labels(labels: Labels) -> str:
    if labels.is_regression:
        return f"the label: a number, with mean {labels.mean:.4g} and standard deviation {labels.deviation:.4g}"
    return f"the label: {len(labels.classes)} classes ({', '.join(labels.classes):.200})"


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


def _holds_numbers(column: Column, rows: np.ndarray) -> bool:
    count, words = (~np.isnan(column.numbers))[column.codes[rows]].sum(), len(column.rows_with_words(rows))
    return words <= _STRAY_WORDS * (count + words)


def _count(column: Column, rows: np.ndarray) -> Counter[str]:
    counts = Counter[str]()
    for key, count in zip(column.keys, np.bincount(column.codes[rows]).tolist(), strict=False):
        counts[key] += count
    return +counts


def _is_number(key: str) -> bool:
    return not np.isnan(numbers.parse(key, "."))

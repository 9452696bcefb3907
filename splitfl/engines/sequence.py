"""What every engine derives from the places of tokens in their documents."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splitfl.core.tensors import BRANCH
from splitfl.engines.picking import Pick
from splitfl.models import rope
from splitfl.models.spec import Architecture

# From this length on, attention's scores outweigh all else that a layer keeps, and are not kept.
LONG_ROW = 512


def positions(starts: np.ndarray) -> np.ndarray:
    """Each token's distance from the start of its document, without the branches that it does not follow."""
    columns, is_branch = np.arange(starts.shape[1], dtype=np.int32), starts == BRANCH

    def latest(marks: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(np.where(marks, columns, 0), axis=1)

    start, document = latest(starts), latest((starts != 0) & ~is_branch)
    first_branch = latest(is_branch & (np.roll(start, 1, axis=1) == document))
    return columns - start + np.where(start > document, first_branch - document, 0)


def has_branches(places: np.ndarray) -> bool:
    return bool(((np.diff(places) != 1) & (places[:, 1:] != 0)).any())


def visible(places: np.ndarray, window: int = 0) -> np.ndarray:
    """(rows, 1, query, key): whether the key is the query or comes before it in its text, within the window."""
    columns = np.arange(places.shape[1], dtype=np.int32)
    distances = columns[:, None] - columns
    if not has_branches(places):
        reach = np.minimum(places, window - 1) if window else places
        return ((distances >= 0) & (distances <= reach[:, :, None]))[:, None]
    # A key is seen until a later token takes its place, or an earlier one.
    depths = places[:, :, None] - places[:, None, :]
    is_replaced = np.logical_or.accumulate((distances > 0) & (depths <= 0), axis=1)
    return ((distances >= 0) & ~is_replaced & (depths < (window or np.inf)))[:, None]


class Run(NamedTuple):
    """`count` more tokens of a text, after its first `past`. What was kept of that text beyond those is dropped."""

    text: int
    past: int
    count: int  # type: ignore[assignment]
    # The head is to give the logits after each of these tokens. No other party is told.
    scores_all: bool = False
    # Unless it is 0: the text whose first `past` tokens become this one's.
    prefix: int = 0
    # At the head, if it needs no logits: how to pick a token after each of those that are `scored`.
    picks: Sequence[Pick] = ()

    @property
    def scored(self) -> int:
        """After how many of its last tokens the head gives logits."""
        return self.count if self.scores_all else min(self.count, 1)


def picks_of(runs: Sequence[Run]) -> list[Pick | None]:
    """For each token that is scored."""
    return [run.picks[place] if run.picks else None for run in runs for place in range(run.scored)]


class CacheIndex:
    """Whose keys and values a stage's KV cache holds. All texts share one row, and a mask keeps them apart."""

    def __init__(self) -> None:
        # By text: the entries of its tokens. Texts with a common prefix have the same first ones.
        self._entries: dict[int, np.ndarray] = {}
        self._runs: Sequence[Run] = ()
        # Each entry's place in its text.
        self.places = np.empty(0, np.int32)

    def advance(self, runs: Sequence[Run], fresh: bool) -> np.ndarray | None:
        """Returns the entries that stay, unless all do. The runs' tokens come after them."""
        before, none = {} if fresh else self._entries, np.empty(0, np.int64)
        entries = before | {run.text: before.get(run.prefix or run.text, none)[: run.past] for run in runs}
        stay = np.zeros(len(self.places), bool)
        stay[np.concatenate([none, *entries.values()])] = True
        moved, start = np.cumsum(stay) - 1, int(stay.sum())
        entries = {text: moved[own] for text, own in entries.items()}
        for run in runs:
            entries[run.text] = np.concatenate([entries[run.text], np.arange(start, start + run.count)])
            start += run.count
        self._entries, self._runs = {text: own for text, own in entries.items() if len(own)}, runs
        places = [np.arange(run.past, run.past + run.count, dtype=np.int32) for run in runs]
        self.places = np.concatenate([self.places[stay], *places])
        # The places, among the new tokens, of those whose logits the head gives.
        stops = zip(runs, itertools.accumulate(run.count for run in runs), strict=True)
        self.ends = np.array([place for run, stop in stops for place in range(stop - run.scored, stop)], np.int64)
        return None if stay.all() else np.flatnonzero(stay)

    @property
    def positions(self) -> np.ndarray:
        return self.places[None, -sum(run.count for run in self._runs) :]

    def visible(self, window: int = 0) -> np.ndarray:
        runs = [run for run in self._runs if run.count]
        is_own = np.zeros((len(runs), len(self.places)), bool)
        for row, run in zip(is_own, runs, strict=True):
            row[self._entries[run.text]] = True
        distances, is_own = self.positions.T - self.places, is_own.repeat([run.count for run in runs], 0)
        return (is_own & (distances >= 0) & (distances < (window or np.inf)))[None, None]


def common_length(first: list[int], second: list[int]) -> int:
    """Of the tokens that two texts start with."""
    return bisect.bisect(range(min(len(first), len(second))), False, key=lambda n: first[: n + 1] != second[: n + 1])


def rotation(places: np.ndarray, model: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines of rotary positions, as (rows, length, head size)."""
    speeds = (model.rope_theta ** -(np.arange(0, model.head_size, 2) / model.head_size)).astype(np.float32)
    if scaling := model.rope_scaling:
        speeds = (speeds * rope.factors(speeds, scaling)).astype(np.float32)
    angles = np.arange(places.max() + 1, dtype=np.float32)[:, None] * np.tile(speeds, 2)
    return np.cos(angles)[places], np.sin(angles)[places]

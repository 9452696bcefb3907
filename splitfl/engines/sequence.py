"""What every engine derives from the places of tokens in their documents."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splitfl.core.tensors import BRANCH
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
    """`count` more tokens of a text, after its first `past`. With no past, what was kept of that text is dropped."""

    text: int
    past: int
    count: int  # type: ignore[assignment]
    # The head is to give the logits after each of these tokens. No other party is told.
    scores_all: bool = False
    # Unless it is 0: the text whose tokens are this one's first. Only splitfl's own kernels take it.
    prefix: int = 0

    @property
    def scored(self) -> int:
        """After how many of its last tokens the head gives logits."""
        return self.count if self.scores_all else min(self.count, 1)


class CacheIndex:
    """Whose keys and values a stage's KV cache holds. All texts share one row, and a mask keeps them apart."""

    def __init__(self) -> None:
        self._texts, self._new = np.empty(0, np.uint64), 0
        # Each entry's place in its text.
        self.places = np.empty(0, np.int32)

    def advance(self, runs: Sequence[Run], fresh: bool) -> np.ndarray | None:
        """Returns the entries that stay, unless all do. The runs' tokens come after them."""
        stay = ~np.isin(self._texts, np.array([run.text for run in runs if not run.past], np.uint64)) & (not fresh)
        texts = [np.full(run.count, run.text, np.uint64) for run in runs]
        places = [np.arange(run.past, run.past + run.count, dtype=np.int32) for run in runs]
        self._texts = np.concatenate([self._texts[stay], *texts])
        self.places = np.concatenate([self.places[stay], *places])
        self._new = sum(run.count for run in runs)
        prefixes = np.array([run.prefix or run.text for run in runs], np.uint64)
        self._prefixes = prefixes.repeat([run.count for run in runs])
        # The places, among the new tokens, of those whose logits the head gives.
        stops = zip(runs, itertools.accumulate(run.count for run in runs), strict=True)
        self.ends = np.array([place for run, stop in stops for place in range(stop - run.scored, stop)], np.int64)
        return None if stay.all() else np.flatnonzero(stay)

    @property
    def positions(self) -> np.ndarray:
        return self.places[None, -self._new :]

    def visible(self, window: int = 0) -> np.ndarray:
        distances = self.positions.T - self.places
        same = (self._texts[-self._new :, None] == self._texts) | (self._prefixes[:, None] == self._texts)
        return (same & (distances >= 0) & (distances < (window or np.inf)))[None, None]


def rotation(places: np.ndarray, model: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines of rotary positions, as (rows, length, head size)."""
    speeds = (model.rope_theta ** -(np.arange(0, model.head_size, 2) / model.head_size)).astype(np.float32)
    if scaling := model.rope_scaling:
        speeds = (speeds * rope.factors(speeds, scaling)).astype(np.float32)
    angles = np.arange(places.max() + 1, dtype=np.float32)[:, None] * np.tile(speeds, 2)
    return np.cos(angles)[places], np.sin(angles)[places]

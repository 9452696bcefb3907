"""A partner's rehearsal: it plays both sides on its own rows, with made-up labels, and attacks what it would send."""

import itertools
from collections.abc import Sequence

import numpy as np

from splitfl.core import seeds
from splitfl.engines.scorecard import Layout, additive
from splitfl.engines.scorecard.additive import NOISE, Design, Outcomes, Rounds, Smoother
from splitfl.job.schema import SCORECARD_ROUNDS
from splitfl.privacy import columns

_TRIALS = 3
# The made-up log-odds have a standard deviation of 1, and this mean.
_MEAN_LOG_ODDS = -1.0


def rebuilt_shares(layout: Layout, bins: np.ndarray, are_hidden: Sequence[bool]) -> list[float]:
    """After each round, of the hidden columns. The effects of the others can be taken off, so those are left out."""
    if not any(are_hidden):
        return [0.0] * SCORECARD_ROUNDS
    counts, are_ordered = (
        itertools.compress(layout.counts, are_hidden),
        itertools.compress(layout.are_ordered, are_hidden),
    )
    layout, bins = Layout(tuple(counts), tuple(are_ordered)), bins[:, list(are_hidden)]
    trials = rehearsals(layout, bins)
    return [
        max(float(columns.from_known_rows(one[:, :rounds], bins, layout.are_ordered).mean()) for one in trials)
        for rounds in range(1, SCORECARD_ROUNDS + 1)
    ]


def rehearsals(layout: Layout, bins: np.ndarray) -> list[np.ndarray]:
    """For each of a few made-up labels: the (rows, rounds) numbers that the labels' owner would get."""
    smoother, nothing, found = Smoother(Design(layout, bins)), Design(Layout(), bins[:, :0]), []
    for trial in range(_TRIALS):
        draws = seeds.generator("rehearsal", trial)
        labels = draws.logistic(size=len(bins)) < _log_odds(layout, bins, draws)
        outcomes = Outcomes(labels.astype(np.int64), np.ones(len(bins)))
        rounds = Rounds.none(len(bins))
        for _ in range(SCORECARD_ROUNDS):
            fitted = additive.fit(nothing, outcomes, [rounds])
            part = fitted.amounts[0] @ rounds.numbers
            targets = outcomes.targets(fitted.intercept + part, part)
            rounds = rounds.with_another(targets, smoother.smoothed(targets) + draws.uniform(-NOISE, NOISE, len(bins)))
        found.append(rounds.numbers.T)
    return found


def _log_odds(layout: Layout, bins: np.ndarray, draws: np.random.Generator) -> np.ndarray:
    """Each number has a random slope, and each category a random effect."""
    total = np.zeros(len(bins))
    for column, count, is_ordered in zip(bins.T, *layout, strict=True):
        effects = column if is_ordered else draws.normal(size=count)[column]
        total += draws.normal() * (effects - effects.mean()) / (effects.std() or 1.0)
    return total / (total.std() or 1.0) + _MEAN_LOG_ODDS

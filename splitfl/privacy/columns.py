"""How much of a partner's columns the labels' owner can rebuild, from the numbers that it is sent for each row.

A column is given as its rows' bins. A figure is the share of its variance that is rebuilt, from 0 to 1. That of a
category is the variance of its one-hot code.
"""

from collections.abc import Sequence

import numpy as np

# A scorecard's partner sends no more rounds than keep the mean over its columns within this.
MAX_REBUILT = 0.4
MAX_ROWS, _LEAST_ROWS = 12_000, 8
_NEIGHBOURS = (1, 4, 16, 64)
_MAX_COMPONENTS, _ICA_STEPS = 16, 100


def from_known_rows(numbers: np.ndarray, bins: np.ndarray, are_ordered: Sequence[bool]) -> np.ndarray:
    """By column. The attacker knows three rows in four, and gives any other the values of its nearest neighbours."""
    from scipy.spatial import KDTree

    numbers, bins = sampled(numbers), sampled(bins)
    found, is_attacked = np.zeros(bins.shape[1]), np.arange(len(bins)) % 4 == 0
    if len(bins) < _LEAST_ROWS:
        return found + 1
    count = min(_NEIGHBOURS[-1], int((~is_attacked).sum()))
    for space in (numbers, _whitened(numbers)):
        neighbours = KDTree(space[~is_attacked]).query(space[is_attacked], range(1, count + 1))[1]
        for at, (column, is_ordered) in enumerate(zip(bins.T, are_ordered, strict=True)):
            votes, truth = column[~is_attacked][neighbours], column[is_attacked]
            found[at] = max(found[at], *(_explained(votes[:, :size], truth, is_ordered) for size in _NEIGHBOURS))
    return found


def without_known_rows(numbers: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """By column. The attacker takes the numbers apart into principal and independent components.

    It is taken to know which of them is which column, and how that column is distributed.
    """
    numbers, bins = sampled(numbers), sampled(bins)
    if len(bins) < _LEAST_ROWS:
        return np.ones(bins.shape[1])
    principal = _whitened(numbers)
    components = np.column_stack([numbers[:, :_MAX_COMPONENTS], principal, _independent(principal)])
    ranks = np.argsort(np.argsort(components, 0, kind="stable"), 0)
    found = np.zeros(bins.shape[1])
    for at, column in enumerate(bins.T):
        guesses = np.sort(column)[np.column_stack([ranks, len(ranks) - 1 - ranks])]
        errors = np.square(guesses - column[:, None]).mean(0)
        found[at] = max(0.0, 1 - errors.min() / column.var()) if column.var() else 0.0
    return found


def sampled(array: np.ndarray) -> np.ndarray:
    """The same rows of any array of its length, in a random order."""
    return array[np.random.default_rng(0).permutation(len(array))[:MAX_ROWS]]


def _explained(votes: np.ndarray, truth: np.ndarray, is_ordered: bool) -> float:
    if is_ordered:
        spread, error = truth.var(), np.square(votes.mean(1) - truth).mean()
    else:
        _, counts = np.unique(truth, return_counts=True)
        _, repeats = np.unique(votes + np.arange(len(votes))[:, None] * (votes.max() + 1), return_counts=True)
        spread = 1 - np.square(counts / len(truth)).sum()
        error = 1 - 2 * (votes == truth[:, None]).mean() + np.square(repeats / votes.shape[1]).sum() / len(truth)
    return float(1 - error / spread) if spread else 0.0


def _whitened(numbers: np.ndarray) -> np.ndarray:
    """The first principal components, each with a variance of 1."""
    components, sizes, _ = np.linalg.svd(numbers - numbers.mean(0), full_matrices=False)
    count = max(1, min(_MAX_COMPONENTS, int((sizes > 1e-4 * sizes[0]).sum())))
    return components[:, :count] * np.sqrt(len(numbers))


def _independent(white: np.ndarray) -> np.ndarray:
    """By FastICA (Hyvärinen, 1999), for each of a few numbers of components."""
    found = []
    for size in sorted({min(size, white.shape[1]) for size in (2, 4, 8, _MAX_COMPONENTS)}):
        own, rotation = white[:, :size], np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
        for _ in range(_ICA_STEPS):
            bent = np.tanh(own @ rotation)
            left, _, right = np.linalg.svd(own.T @ bent / len(own) - rotation * (1 - bent**2).mean(0))
            rotation = left @ right
        found.append(own @ rotation)
    return np.column_stack(found)

"""The attack on a secret table: equal tokens give like vectors, so the text is a substitution cipher."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from splitfl.engines import sequence
from splitfl.privacy.audit.evidence import Knowledge, Seen
from splitfl.privacy.audit.scoring import flat, means_by_place, unit

_MAX_GROUPS, _SYMBOLS, _ROUNDS = 1000, 200, 30
_LIKENESS = 0.7


def match_frequencies(seen: Seen, known: Knowledge) -> np.ndarray:
    """Groups are first matched to public tokens by rank, and then so that their pairs are as common as can be."""
    groups = _ranked(_group(seen))[1].reshape(seen.starts.shape)
    tokens, public = _ranked(known.text.inputs.reshape(-1))
    size = min(_SYMBOLS, len(tokens))
    ours, theirs = _pairs(groups, size), _pairs(public.reshape(known.text.inputs.shape), size) + 0.1
    logs = np.log(theirs / theirs.sum())
    mapping, best = np.arange(size), (-np.inf, np.arange(size))
    for _ in range(_ROUNDS):
        best = max(best, ((ours * logs[np.ix_(mapping, mapping)]).sum(), mapping), key=lambda found: found[0])
        mapping = linear_sum_assignment(ours @ logs[:, mapping].T + ours.T @ logs[mapping], maximize=True)[1]
    mapping = _swap_while_better(ours, logs, best[1].copy())
    guesses = np.where(groups < size, mapping[np.minimum(groups, size - 1)], 0)
    return tokens[guesses[seen.attacked]].reshape(-1)


def _group(seen: Seen) -> np.ndarray:
    vectors, places = flat(seen.activations), sequence.positions(seen.starts).reshape(-1)
    vectors = unit(vectors - means_by_place(vectors, places, shrinkage=0)[places])
    groups, free = np.zeros(len(vectors), int), np.arange(len(vectors))
    for number in range(1, _MAX_GROUPS):
        if not len(free):
            break
        near = vectors[free] @ vectors[free[0]] > _LIKENESS
        near[0] = True
        groups[free[near]], free = number, free[~near]
    groups[free] = _MAX_GROUPS + np.arange(len(free))
    return groups


def _ranked(symbols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct symbols from the commonest down, and the rank of each of `symbols`."""
    distinct, inverse, counts = np.unique(symbols, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return distinct[order], np.argsort(order)[inverse]


def _pairs(ranks: np.ndarray, size: int) -> np.ndarray:
    first, second = ranks[:, :-1].reshape(-1), ranks[:, 1:].reshape(-1)
    inside = (first < size) & (second < size)
    return np.bincount(first[inside] * size + second[inside], minlength=size * size).reshape(size, size).astype(float)


def _swap_while_better(pairs: np.ndarray, logs: np.ndarray, mapping: np.ndarray) -> np.ndarray:
    for _ in range(10 * len(mapping)):
        mapped = logs[np.ix_(mapping, mapping)]
        # Each swap's gain: that of its two rows and two columns, put right for the four cells where they cross.
        gains = _contrast(pairs) * _contrast(mapped) - _contrast(pairs @ mapped.T + pairs.T @ mapped)
        first, second = np.unravel_index(gains.argmax(), gains.shape)
        if gains[first, second] < 1e-6:
            break
        mapping[[first, second]] = mapping[[second, first]]
    return mapping


def _contrast(matrix: np.ndarray) -> np.ndarray:
    return matrix.diagonal()[:, None] + matrix.diagonal() - matrix - matrix.T

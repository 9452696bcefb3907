"""What the attacks share: a score for each token of the vocabulary, at each place of the text."""

from collections.abc import Callable, Sequence

import numpy as np

# From a run of places, to (places, vocabulary). Where it can be, it is a log-likelihood.
Scores = Callable[[slice], np.ndarray]
_AT_ONCE = 256


def runs(count: int) -> list[slice]:
    return [slice(start, min(count, start + _AT_ONCE)) for start in range(0, count, _AT_ONCE)]


def best(scores: Scores, count: int) -> np.ndarray:
    return np.concatenate([scores(run).argmax(1) for run in runs(count)])


def best_of_sums(common: Scores, others: Sequence[Scores], count: int) -> np.ndarray:
    """The best tokens by `common` alone, which is computed once, and then by its sum with each of the `others`."""
    found = []
    for run in runs(count):
        shared = common(run)
        found.append([shared.argmax(1), *((shared + one(run)).argmax(1) for one in others)])
    return np.concatenate(found, 1)


def nearest(vectors: np.ndarray, table: np.ndarray) -> np.ndarray:
    """For each vector, the row that points most nearly its way."""
    rows = unit(table)
    return best(lambda run: vectors[run] @ rows.T, len(vectors))


def means_by_place(vectors: np.ndarray, places: np.ndarray, shrinkage: int, length: int = 0) -> np.ndarray:
    """For at least `length` places. Each is taken as if it had `shrinkage` more vectors, which are the mean of all."""
    counts, common = np.bincount(places, minlength=length)[:, None], vectors.mean(0)
    sums = np.zeros((len(counts), vectors.shape[1]), np.float32)
    np.add.at(sums, places, vectors - common)
    return (common + sums / (counts + shrinkage)).astype(np.float32)


def flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-30))


def whitening(residuals: np.ndarray) -> np.ndarray:
    """The matrix that gives the residuals a variance of 1 in every direction, with some caution against few samples."""
    covariance = residuals.T.astype(np.float64) @ residuals / len(residuals)
    variances, directions = np.linalg.eigh(covariance)
    floor = 0.1 * max(np.median(variances), 0) + 1e-4 * variances.mean() + 1e-12
    return (directions / np.sqrt(np.maximum(variances, 0) + floor)).astype(np.float32)


def log_frequencies(ids: np.ndarray, vocabulary: int) -> np.ndarray:
    counts = np.bincount(ids.reshape(-1), minlength=vocabulary) + 0.1
    return np.log(counts / counts.sum()).astype(np.float32)

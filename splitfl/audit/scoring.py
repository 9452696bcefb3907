"""What the attacks share: a score for each token of the vocabulary, at each place of the text."""

from collections.abc import Callable

import numpy as np

# From a run of places, to (places, vocabulary). Where it can be, it is a log-likelihood.
Scores = Callable[[slice], np.ndarray]
_AT_ONCE = 256


def runs(count: int) -> list[slice]:
    return [slice(start, min(count, start + _AT_ONCE)) for start in range(0, count, _AT_ONCE)]


def best(scores: Scores, count: int) -> np.ndarray:
    return np.concatenate([scores(run).argmax(1) for run in runs(count)])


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

"""What the attacks share: a score for each token of the vocabulary, at each place of the text."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from splitfl.core.errors import InputError

# From a run of places, to (places, vocabulary). Where it can be, it is a log-likelihood.
Scores = Callable[[slice], np.ndarray]
_AT_ONCE = 256
_SHOWN_TEXTS, _SHOWN_TOKENS = 3, 40

log = logging.getLogger(__name__)


def runs(count: int) -> list[slice]:
    return [slice(start, min(count, start + _AT_ONCE)) for start in range(0, count, _AT_ONCE)]


def best(scores: Scores, count: int) -> np.ndarray:
    return np.concatenate([scores(run).argmax(1) for run in runs(count)])


def best_of_sums(common: Scores, others: Sequence[Scores], count: int) -> np.ndarray:
    """For each of the `others`, the best tokens by its sum with `common`, which is computed once."""
    found = [[(shared + one(run)).argmax(1) for one in others] for run in runs(count) for shared in [common(run)]]
    return np.concatenate(found, 1)


def marked(
    attacks: Iterable[tuple[str, np.ndarray]], truth: np.ndarray, real: np.ndarray
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The findings, and all guesses with the best first. An attack that comes several times counts by its best.

    A guess may go on past `truth`, into the canaries.
    """
    if not real.any():
        raise InputError("the sample of the text holds no token to attack; raise --tokens")
    shares, guesses = dict[str, float](), []
    for name, guess in attacks:
        if name not in shares:
            log.info("Tried: %s", name)
        guesses.append((float((guess[: len(truth)] == truth)[real].mean()), guess))
        shares[name] = max(shares.get(name, 0.0), guesses[-1][0])
    strongest = max(shares, key=shares.__getitem__)
    found = {"unit": "tokens", "tokens": int(real.sum()), "strongest": strongest, "attacks": shares}
    found |= dict.fromkeys(("recovered", "tokens_recovered"), shares[strongest])
    blind = float(np.bincount(truth[real]).max() / real.sum())
    return found | {"blind_guess": blind}, [guess for _, guess in sorted(guesses, key=lambda pair: -pair[0])]


def samples(
    truth: np.ndarray, guess: np.ndarray, real: np.ndarray, places: np.ndarray, decode: Callable[[list[int]], str]
) -> list[dict[str, str]]:
    """The starts of the first few texts."""
    texts = [at[real[at]][:_SHOWN_TOKENS] for at in np.split(np.arange(len(truth)), np.flatnonzero(places == 0))]
    shown = [at for at in texts if len(at)][:_SHOWN_TEXTS]
    return [{"original": decode(truth[at].tolist()), "recovered": decode(guess[at].tolist())} for at in shown]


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

"""The attacker who knows the defence, sends text of its own through it, and trains an inverter on what comes out."""

from typing import NamedTuple

import numpy as np

from splitfl.privacy.audit import scoring
from splitfl.privacy.audit.decoder import Decoder
from splitfl.privacy.audit.marking import Attacks
from splitfl.privacy.audit.scoring import Scores, unit

# The tokens that it learns from.
TOKENS = 32_768
_NEIGHBOUR_WIDTH, _TRIAL_TOKENS, _SHARPNESSES = 128, 256, (0, 10, 30, 60, 100, 200, 400, 1000, 10_000)
_COMMON_PAIRS, _NEAREST, _TEMPERATURES = 2048, 32, (0.003, 0.02, 0.1, 0.5)


class Tokens(NamedTuple):
    """One text after another."""

    ids: np.ndarray
    # Each one's distance from the start of its text.
    places: np.ndarray
    # What was sent: a vector for each token, or one for each text.
    vectors: np.ndarray


class TrainedInverter:
    """From a token's vector and those on either side of it, to that token's row of the embedding table."""

    def __init__(self, own: Tokens, table: np.ndarray) -> None:
        centred = table - table.mean(0)
        self._table = unit(centred @ scoring.whitening(centred))
        prior = scoring.log_frequencies(own.ids, len(table))
        self._offsets = scoring.means_by_place(own.vectors, own.places, shrinkage=4)
        plain = own.vectors - self._offsets[own.places]
        self._axes = np.linalg.eigh(plain.T @ plain)[1][:, -_NEIGHBOUR_WIDTH:]
        features = self._features(own.vectors, own.places)
        self._decoder = Decoder(features, self._table[own.ids])
        trial, truth = (array[self._decoder.held_out][:_TRIAL_TOKENS] for array in (features, own.ids))
        fits = self._decoder(trial) @ self._table.T
        self._sharpness = max(_SHARPNESSES, key=lambda one: ((one * fits + prior).argmax(1) == truth).sum())

    def likelihood(self, vectors: np.ndarray, places: np.ndarray) -> Scores:
        decoded = self._decoder(self._features(vectors, places)) * self._sharpness
        return lambda run: decoded[run] @ self._table.T

    def _features(self, vectors: np.ndarray, places: np.ndarray) -> np.ndarray:
        plain = vectors - self._offsets[np.minimum(places, len(self._offsets) - 1)]
        short, follows = plain @ self._axes, (places > 0)[:, None]
        return np.concatenate([plain, np.roll(short, 1, 0) * follows, np.roll(short * follows, -1, 0)], 1)


def from_codes(own: Tokens, counts: np.ndarray, codes: np.ndarray, places: np.ndarray, classes: int) -> Attacks:
    """Guesses of the tokens at `places`, from one vector for each text. `counts` marks the words of `own`.

    A vector's last `classes` numbers say which class its text is in.
    """
    texts, own_texts = np.cumsum(places == 0) - 1, np.cumsum(own.places == 0) - 1
    size = own.ids.max() + 1
    pairs, which, uses = np.unique((own.places * size + own.ids)[counts], return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-uses, kind="stable"))
    kept = np.argsort(ranks)[:_COMMON_PAIRS]
    # By text: whether it has each of the commonest pairs of a place and a token.
    has, is_common = np.zeros((len(own.vectors), len(kept)), np.float32), ranks[which] < len(kept)
    has[own_texts[counts][is_common], ranks[which][is_common]] = 1

    def guess(chances: np.ndarray) -> np.ndarray:
        found = np.zeros(len(places), int)
        for place in np.unique(pairs[kept] // size):
            columns, at = np.flatnonzero(pairs[kept] // size == place), places == place
            found[at] = pairs[kept][columns[chances[texts[at]][:, columns].argmax(1)]] % size
        return found

    yield "the class alone", guess(codes[:, -classes:] @ (own.vectors[:, -classes:].T @ has))
    yield "trained inverter", guess(Decoder(own.vectors, has)(codes))
    likeness = unit(codes) @ unit(own.vectors).T
    nearest = np.argsort(-likeness, 1)[:, :_NEAREST]
    gaps = np.take_along_axis(likeness, nearest, 1) - likeness.max(1, keepdims=True)
    for temperature in _TEMPERATURES:
        votes = np.stack([np.exp(gap / temperature) @ has[rows] for gap, rows in zip(gaps, nearest, strict=True)])
        yield "a vote of the nearest known texts", guess(votes + np.float32(1e-6) * has.mean(0))

"""Picks each token among its likeliest candidates so that neighbours fit together, as they do in public text."""

from collections.abc import Iterator

import numpy as np

from splitfl.privacy.audit import scoring
from splitfl.privacy.audit.scoring import Scores

_CANDIDATES = 8
# A token's own frequency counts as this many sightings after any other.
_SMOOTHING = 20.0


class Context:
    def __init__(self, public: np.ndarray, vocabulary: int, places: np.ndarray) -> None:
        """`places` are those of the tokens to guess, in their documents."""
        self._size, self._places, public = vocabulary, places, public.reshape(-1).astype(np.int64)
        self._pairs, self._counts = np.unique(public[:-1] * vocabulary + public[1:], return_counts=True)
        self._singles = np.bincount(public, minlength=vocabulary)
        self._prior = scoring.log_frequencies(public, vocabulary)

    def guesses(self, likelihood: Scores) -> Iterator[np.ndarray]:
        """The likeliest token at each place, and then the likeliest sequence, by Viterbi's algorithm."""
        tops, values, count = [], [], min(_CANDIDATES, self._size)
        for run in scoring.runs(len(self._places)):
            found = likelihood(run) + self._prior
            tops.append(np.argpartition(found, -count, 1)[:, -count:].copy())
            values.append(np.take_along_axis(found, tops[-1], 1))
        ids, own = np.concatenate(tops), np.concatenate(values).astype(np.float64)
        everywhere = np.arange(len(self._places))
        yield ids[everywhere, own.argmax(1)]
        steps = self._lifts(ids[:-1, :, None], ids[1:, None, :])
        steps[self._places[1:] == 0] = 0
        totals, back = own[0], []
        for place in everywhere[1:]:
            ways = totals[:, None] + steps[place - 1]
            back.append(ways.argmax(0))
            totals = ways.max(0) + own[place]
        path = [totals.argmax()]
        for choices in reversed(back):
            path.append(choices[path[-1]])
        yield ids[everywhere, path[::-1]]

    def _lifts(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The log of how much likelier `second` is after `first` than anywhere."""
        wanted = first * self._size + second
        at = np.minimum(np.searchsorted(self._pairs, wanted), len(self._pairs) - 1)
        seen = self._counts[at] * (self._pairs[at] == wanted)
        return np.log((seen / np.exp(self._prior[second]) + _SMOOTHING) / (self._singles[first] + _SMOOTHING))

"""Attacks on the activations that reach the backbone. They are given no token of the owner's."""

from collections.abc import Iterator

import numpy as np

from splitfl.engines import sequence
from splitfl.privacy.audit import scoring
from splitfl.privacy.audit.evidence import Knowledge, Seen
from splitfl.privacy.audit.scoring import Scores, flat, unit

# Rounds in which the inverter takes out what its own guess of the context explains.
_ROUNDS = 2
_CALIBRATION_TOKENS = 8192


def nearest_neighbour(seen: Seen, known: Knowledge) -> np.ndarray:
    """The row of the public table that is nearest to each vector, less its position's."""
    model, vectors = known.model, seen.activations[: len(seen.outputs)]
    if model.places is not None:
        vectors = vectors - model.places[sequence.positions(seen.starts[: len(vectors)])]
    vectors, table = flat(vectors), unit(model.words)
    return scoring.best(lambda run: vectors[run] @ table.T, len(vectors))


class Inverter:
    """Sends the whole vocabulary through the public layers and the defence, for a template of each token.

    Public text then shows how context, noise and codec scatter a token around its template. That gives a likelihood.
    """

    def __init__(self, seen: Seen, known: Knowledge) -> None:
        self._known, self._starts = known, seen.starts[: len(seen.outputs)]
        self._vectors = flat(seen.activations[: len(seen.outputs)])
        self._templates = self._make_templates(seen.starts.shape[1])
        self.prior = scoring.log_frequencies(known.text.inputs, len(self._templates))
        rows = max(1, _CALIBRATION_TOKENS // seen.starts.shape[1])
        ids, starts = known.text.inputs[:rows], known.text.starts[:rows]
        sent = flat(known.channel.forward(known.channel.edges[0], known.model.embed(ids, starts)))
        residuals = sent - self._templates[ids.reshape(-1)]
        # Each position's mean, shrunk towards the mean of all where noise alone could explain it.
        places, common = sequence.positions(starts).reshape(-1), residuals.mean(0)
        counts = np.bincount(places, minlength=starts.shape[1])[:, None]
        sums = np.zeros((len(counts), sent.shape[1]), np.float32)
        np.add.at(sums, places, residuals - common)
        self._offsets = (common + sums / (counts + 1)).astype(np.float32)
        self._whiten = scoring.whitening((residuals - self._offsets[places])[places > 0] if places.any() else residuals)
        self._white = self._templates @ self._whiten
        self._halves = np.square(self._white).sum(1) / 2

    def likelihoods(self) -> Iterator[Scores]:
        """One for each round."""
        context = self._offsets[sequence.positions(self._starts).reshape(-1)]
        for round_ in range(_ROUNDS + 1):
            yield (scores := self._scores(context))
            if round_ < _ROUNDS:
                guess = self.guess(scores)
                explained = flat(self._expected(guess.reshape(self._starts.shape), self._starts))
                context = explained - self._templates[guess]

    def guess(self, scores: Scores) -> np.ndarray:
        return scoring.best(lambda run: scores(run) + self.prior, len(self._vectors))

    def _scores(self, context: np.ndarray) -> Scores:
        white = (self._vectors - context) @ self._whiten
        return lambda run: white[run] @ self._white.T - self._halves

    def _expected(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self._known.channel.defences.expected(self._known.model.embed(ids, starts))

    def _make_templates(self, length: int) -> np.ndarray:
        """A row's first places are left to public text: a transformer treats them unlike all others."""
        count, text, lead = len(self._known.model.words), self._known.text.inputs, min(4, length - 1)
        order = np.resize(np.random.default_rng(0).permutation(count), (-(-count // (length - lead)), length - lead))
        ids = np.concatenate([np.resize(text[:, :lead], (len(order), lead)), order], 1)
        vectors = self._expected(ids, np.zeros(ids.shape, np.uint8))[:, lead:]
        if len(order) > 30:  # Enough rows to tell a position's part from its tokens'.
            vectors = vectors - (vectors.mean(0) - vectors.mean((0, 1)))
        elif (places := self._known.model.places) is not None and not self._known.model.first.part.blocks:
            vectors = self._known.channel.defences.expected(self._known.model.words[order] + places[:length].mean(0))
        templates = np.empty((count, vectors.shape[-1]), np.float32)
        templates[order.reshape(-1)] = flat(vectors)
        return templates

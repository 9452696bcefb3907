"""Attacks on the activations that reach the backbone. They are given no token of the owner's."""

import numpy as np

from splitfl.engines import sequence
from splitfl.privacy.audit import scoring
from splitfl.privacy.audit.evidence import Knowledge, Seen
from splitfl.privacy.audit.scoring import Scores, flat

# Rounds in which the inverter takes out what its own guess of the context explains.
_ROUNDS = 2
_CALIBRATION_TOKENS = 8192
# More rows than this are enough to tell a position's part from its tokens'.
_FEW_ROWS = 30


def nearest_neighbour(seen: Seen, known: Knowledge) -> np.ndarray:
    """The row of the public table that is nearest to each hidden state, less its position's."""
    table, positions = known.model.input_table, known.model.position_table
    width = min(table.shape[1], seen.activations.shape[2])
    vectors = seen.activations[seen.attacked, :, :width]
    if positions is not None:
        vectors = vectors - positions[sequence.positions(seen.starts[seen.attacked]), :width]
    return scoring.nearest(flat(vectors), table[:, :width])


class Inverter:
    """Sends the whole vocabulary through the public layers and the defence, for a template of each token.

    Public text then shows how context, noise and codec scatter a token around its template. That gives a likelihood.
    """

    def __init__(self, seen: Seen, known: Knowledge) -> None:
        self._known, self._starts = known, seen.starts[seen.attacked]
        self._vectors = flat(seen.activations[seen.attacked])
        self._templates = _templates(known)
        self.prior = scoring.log_frequencies(known.text.inputs, len(self._templates))
        ids, starts, sent = known.sent(_CALIBRATION_TOKENS)
        residuals, places = flat(sent - self._templates[ids]), sequence.positions(starts).ravel()
        self._offsets = scoring.means_by_place(residuals, places, shrinkage=1, length=starts.shape[1])
        self._whiten = scoring.whitening((residuals - self._offsets[places])[places > 0] if places.any() else residuals)
        self._white = self._templates @ self._whiten
        self._halves = np.square(self._white).sum(1) / 2

    def likelihoods(self) -> tuple[Scores, Scores]:
        """Before and after the rounds."""
        first = refined = self._scores(self._offsets[sequence.positions(self._starts).ravel()])
        for _ in range(_ROUNDS):
            guess = self._guess(refined).reshape(self._starts.shape)
            refined = self._scores(flat(self._known.expected(guess, self._starts) - self._templates[guess]))
        return first, refined

    def _guess(self, scores: Scores) -> np.ndarray:
        return scoring.best(lambda run: scores(run) + self.prior, len(self._vectors))

    def _scores(self, context: np.ndarray) -> Scores:
        white = (self._vectors - context) @ self._whiten
        return lambda run: white[run] @ self._white.T - self._halves


def _templates(known: Knowledge) -> np.ndarray:
    """A row's first places are left to public text: a transformer treats them unlike all others."""
    model, text = known.model, known.text.inputs
    count, length = len(model.input_table), text.shape[1]
    lead = min(4, length - 1)
    rows = -(-count // (length - lead))
    order = np.resize(np.random.default_rng(0).permutation(count), (rows, length - lead))
    ids = np.concatenate([np.resize(text[:, :lead], (rows, lead)), order], 1)
    shift: np.ndarray | float = 0.0
    if rows <= _FEW_ROWS and model.position_table is not None and not model.embedding_blocks:
        shift = model.position_table[:length].mean(0) - model.position_table[:length]
    vectors = known.expected(ids, np.zeros(ids.shape, np.uint8), shift)[:, lead:]
    if rows > _FEW_ROWS:
        vectors = vectors - (vectors.mean(0) - vectors.mean((0, 1)))
    templates = np.empty((count, vectors.shape[-1]), np.float32)
    templates[order.ravel()] = flat(vectors)
    return templates

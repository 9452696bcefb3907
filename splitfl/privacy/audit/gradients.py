"""Attacks at the head's cut. A label is the next token, so labels are the text."""

import numpy as np

from splitfl.privacy.audit import scoring
from splitfl.privacy.audit.evidence import Knowledge, Seen
from splitfl.privacy.audit.scoring import flat, unit

# How many gradients the provider makes for itself, at least, for each dimension of one.
_SAMPLES_A_DIMENSION = 6
_SHARPNESSES = (0, 10, 30, 100, 300, 1000, 10_000)


class PublicHead:
    """What the public head predicts from the backbone's own output. A model that predicts well gives the text away."""

    def __init__(self, seen: Seen, known: Knowledge) -> None:
        self._table = known.model.scoring
        self._final = flat(known.model.head.output(seen.outputs, seen.starts[: len(seen.outputs)]))
        self.count = len(self._final)

    def scores(self, run: slice) -> np.ndarray:
        logits = self._final[run] @ self._table.T
        return logits - logits.max(1, keepdims=True)


class LabelReader:
    """A token's gradient is a linear image of its label's row of the table, less the row that the head expected.

    The provider makes gradients of its own, from labels that it draws, through the defence and the codec. From them it
    learns the way back, and how far to trust that against the head's prediction.
    """

    def __init__(self, seen: Seen, known: Knowledge, head: PublicHead) -> None:
        assert seen.gradients is not None
        self._head, table, rng = head, known.model.scoring, np.random.default_rng(0)
        self._table = (table - table.mean(0)) @ scoring.whitening(table - table.mean(0))
        self._squares = np.square(self._table).sum(1)
        rounds = -(-_SAMPLES_A_DIMENSION * table.shape[1] // head.count)
        expected, drawn = [], []
        for run in scoring.runs(head.count):
            chances = np.exp(head.scores(run))
            chances /= chances.sum(1, keepdims=True)
            expected.append(chances @ self._table)
            masses = chances.cumsum(1)
            drawn += [np.searchsorted(row, rng.random(rounds + 1) * row[-1] * 0.999999) for row in masses]
        self._expected, (trial, *lessons) = np.concatenate(expected), np.array(drawn).T

        def simulated(labels: np.ndarray) -> np.ndarray:
            shape, starts = seen.outputs.shape[:2], seen.starts[: len(seen.outputs)]
            clean = known.model.head.gradient(seen.outputs, starts, labels.reshape(shape), np.ones(shape))
            return unit(flat(known.channel.backward(known.channel.edges[-1], clean)))

        inputs = np.concatenate([simulated(labels) for labels in lessons]).astype(np.float64)
        targets = np.concatenate([unit(self._expected - self._table[labels]) for labels in lessons])
        gram = inputs.T @ inputs
        ridge = 1e-4 * np.trace(gram) / len(gram) + 1e-12
        way_back = np.linalg.solve(gram + ridge * np.eye(len(gram)), inputs.T @ targets).astype(np.float32)
        run = scoring.runs(head.count)[0]
        cosines, prior = self._cosines(unit(simulated(trial) @ way_back), run), head.scores(run)
        self._sharpness = max(_SHARPNESSES, key=lambda one: ((one * cosines + prior).argmax(1) == trial[run]).sum())
        self._directions = unit(unit(flat(seen.gradients)) @ way_back)

    def scores(self, run: slice) -> np.ndarray:
        return self._sharpness * self._cosines(self._directions, run) + self._head.scores(run)

    def _cosines(self, directions: np.ndarray, run: slice) -> np.ndarray:
        expected, directions = self._expected[run], directions[run]
        distances = np.square(expected).sum(1, keepdims=True) - 2 * expected @ self._table.T + self._squares
        along = (directions * expected).sum(1, keepdims=True) - directions @ self._table.T
        return along / np.sqrt(np.maximum(distances, 1e-6 * self._squares.mean()))

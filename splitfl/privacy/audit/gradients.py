"""Attacks at the head's cut. A label is the next token, so labels are the text."""

import numpy as np

from splitfl.core.tensors import STARTS
from splitfl.privacy.audit import scoring
from splitfl.privacy.audit.evidence import Knowledge, Seen, sent_back
from splitfl.privacy.audit.scoring import unit

# How many gradients the provider makes for itself, at least, for each dimension of one.
_SAMPLES_A_DIMENSION = 6
_SHARPNESSES = (0, 10, 30, 100, 300, 1000, 10_000)


class PublicHead:
    """What the public head predicts from the backbone's own output. A model that predicts well gives the text away."""

    def __init__(self, seen: Seen, known: Knowledge) -> None:
        self._logits = [known.model.logits(output) for output in seen.outputs]
        self._size = seen.outputs[0][STARTS].size
        self.count = seen.starts[seen.attacked].size

    def scores(self, run: slice) -> np.ndarray:
        parts = []
        for index in range(run.start // self._size, max(0, run.stop - 1) // self._size + 1):
            first = index * self._size
            parts.append(self._logits[index](slice(max(0, run.start - first), run.stop - first)))
        logits = np.concatenate(parts)
        return logits - logits.max(1, keepdims=True)


class LabelReader:
    """A token's gradient is a linear image of its label's row of the table, less the row that the head expected.

    The provider makes gradients of its own, from labels that it draws, through the defence and the codec. From them it
    learns the way back, and how far to trust that against the head's prediction.
    """

    def __init__(self, seen: Seen, known: Knowledge, head: PublicHead) -> None:
        self._head, gradients = head, np.concatenate(seen.gradients)
        centred = known.model.output_table - known.model.output_table.mean(0)
        self._table = centred @ scoring.whitening(centred)
        del centred  # It is as large as the table.
        self._squares = np.square(self._table).sum(1)
        rounds = -(-_SAMPLES_A_DIMENSION * gradients.shape[1] // head.count)
        self._expected, (trial, *lessons) = self._draw_labels(rounds + 1)

        inputs = np.concatenate([_simulated(seen, known, labels) for labels in lessons]).astype(np.float64)
        targets = np.concatenate([unit(self._expected - self._table[labels]) for labels in lessons])
        gram = inputs.T @ inputs
        ridge = 1e-4 * np.trace(gram) / len(gram) + 1e-12
        way_back = np.linalg.solve(gram + ridge * np.eye(len(gram)), inputs.T @ targets).astype(np.float32)

        run = scoring.runs(head.count)[0]
        cosines, prior = self._cosines(unit(_simulated(seen, known, trial) @ way_back), run), head.scores(run)
        self._sharpness = max(_SHARPNESSES, key=lambda one: ((one * cosines + prior).argmax(1) == trial[run]).sum())
        self._directions = unit(unit(gradients) @ way_back)

    def scores(self, run: slice) -> np.ndarray:
        return self._sharpness * self._cosines(self._directions, run) + self._head.scores(run)

    def _draw_labels(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The row that the head expects at each place, and (count, places) labels from its predictions."""
        expected, drawn, draws = [], [], np.random.default_rng(0)
        for run in scoring.runs(self._head.count):
            chances = np.exp(self._head.scores(run))
            chances /= chances.sum(1, keepdims=True)
            expected.append(chances @ self._table)
            drawn += [np.searchsorted(row, draws.random(count) * row[-1] * 0.999999) for row in chances.cumsum(1)]
        return np.concatenate(expected), np.array(drawn).T

    def _cosines(self, directions: np.ndarray, run: slice) -> np.ndarray:
        expected, directions = self._expected[run], directions[run]
        distances = np.square(expected).sum(1, keepdims=True) - 2 * expected @ self._table.T + self._squares
        along = (directions * expected).sum(1, keepdims=True) - directions @ self._table.T
        return along / np.sqrt(np.maximum(distances, 1e-6 * self._squares.mean()))


def _simulated(seen: Seen, known: Knowledge, labels: np.ndarray) -> np.ndarray:
    """The direction of each token's gradient, had those been the labels."""
    labels, found = labels.reshape(-1, seen.starts.shape[1]), []
    for rows, output in zip(known.channel.batches(0, len(labels)), seen.outputs, strict=True):
        found.append(sent_back(known.model, output, labels[rows], np.ones_like(labels[rows]), known.channel))
    return unit(np.concatenate(found))

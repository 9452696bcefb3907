"""From a model's scores on rows that it was not trained on: what makes them probabilities, and where to cut them.

Both are fitted from sums, so owners with one model come to one result.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from splitfl.data.labels import Fitted
from splitfl.tasks.metrics import log_probabilities

# The sum of all owners' numbers.
Total = Callable[[np.ndarray], np.ndarray]

# The precision of the belief that the scores need no change, for the scale and the shift. It decides for few rows.
_PRIOR = np.array([10.0, 1.0])
_MAX_STEPS, _SMALL_STEP = 20, 1e-3
# A class with a smaller share of the rows is hardly ever likelier than not.
_RARE_SHARE = 0.1
_LOG_ODDS = np.linspace(-10, 0, 401)


class Scored(NamedTuple):
    # (rows, classes) of logits, or (rows, 1) of a regression's.
    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def losses(self) -> np.ndarray:
        """Each row's, times its weight. A class that training lacks has none."""
        if self.labels.dtype.kind == "f":
            return self.weights * np.square(self.scores[:, 0] - self.labels, dtype=np.float64)
        own = log_probabilities(self.scores)[np.arange(len(self.labels)), self.labels]
        return -self.weights * own * (self.labels >= 0)


class Calibration(NamedTuple):
    """Platt's scaling for two classes, and a temperature for more."""

    scale: float = 1.0
    # Of the last of two classes.
    shift: float = 0.0

    @classmethod
    def fit(cls, rows: Scored, total: Total) -> "Calibration":
        """By Newton's method, in steps that keep the scale positive."""
        found, scores = np.array([1.0, 0.0]), rows.scores.astype(np.float64)
        directions = np.stack([scores, np.broadcast_to(_shifted(scores.shape[1]), scores.shape)])
        chosen = directions[:, np.arange(len(scores)), rows.labels]
        for _ in range(_MAX_STEPS):
            logits = np.tensordot(found, directions, 1)
            probabilities = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
            means = (directions * probabilities).sum(2)
            centred = directions - means[:, :, None]
            curvature = np.einsum("arc,brc,rc->ab", centred, centred, probabilities * rows.weights[:, None])
            sums = total(np.append((means - chosen) @ rows.weights, curvature))
            step = np.linalg.solve(sums[2:].reshape(2, 2) + np.diag(_PRIOR), sums[:2] + _PRIOR * (found - [1, 0]))
            found -= step / max(1.0, 2 * abs(step[0]) / found[0], abs(step[1]) / 2)
            if np.abs(step).max() < _SMALL_STEP:
                break
        return cls(*found.tolist())

    def applied(self, scores: np.ndarray) -> np.ndarray:
        """To logits, or to the biases that they are made with."""
        return (self.scale * scores + self.shift * _shifted(scores.shape[-1])).astype(np.float32)


class Threshold(Fitted, frozen=True):
    """The last of two classes is predicted where its probability is higher."""

    probability: float = 0.5

    @classmethod
    def fit(cls, rows: Scored, total: Total) -> "Threshold":
        """If one class is rare, it is predicted for about as many rows as have it."""
        counts = total(np.bincount(rows.labels, rows.weights, 2))
        rare = int(counts.argmin())
        if not 0 < counts[rare] < _RARE_SHARE * counts.sum():
            return cls()
        log_odds = rows.scores[:, rare] - rows.scores[:, 1 - rare]
        levels = np.bincount(np.searchsorted(_LOG_ODDS, log_odds), rows.weights, len(_LOG_ODDS) + 1)
        above = np.cumsum(total(levels)[::-1])[::-1][1:]
        probability = 1 / (1 + np.exp(-_LOG_ODDS[::-1][np.abs(above - counts[rare])[::-1].argmin()]))
        return cls(probability=round(float(probability if rare else 1 - probability), 6))


def alone(numbers: np.ndarray) -> np.ndarray:
    """The `Total` of one owner."""
    return numbers


def _shifted(classes: int) -> np.ndarray:
    return np.array([0.0, 1.0]) if classes == 2 else np.zeros(classes)

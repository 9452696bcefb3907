"""What an attacker trains: a map from what was sent back to what it was made from."""

import numpy as np

# The most numbers in a row that it is fitted to.
MAX_WIDTH = 4096
_HIDDEN_UNITS, _RIDGES, _HELD_OUT_SHARE = 1024, (1e-5, 1e-3, 1e-2, 1e-1, 1.0, 10.0), 1 / 6


class Decoder:
    """Ridge regression on the features, and on a random layer of ReLUs over them. The last rows choose the ridge."""

    def __init__(self, features: np.ndarray, targets: np.ndarray) -> None:
        split = len(features) - max(1, int(len(features) * _HELD_OUT_SHARE))
        self._mean, deviations = features.mean(0), features.std(0)
        self._scale = 1 / (deviations + 0.01 * deviations.mean() + np.float32(1e-20))
        units, draws = min(_HIDDEN_UNITS, split // 4), np.random.default_rng(0)
        self._layer = draws.standard_normal((features.shape[1], units), np.float32) / features.shape[1] ** 0.5
        self._bias = draws.standard_normal(units, np.float32) / 2
        expanded = self._expanded(features)
        self._centre, self._offset = expanded[:split].mean(0), targets[:split].mean(0)
        expanded -= self._centre
        learnt = expanded[:split]
        gram, moments = (learnt.T @ learnt).astype(np.float64), learnt.T @ (targets[:split] - self._offset)
        candidates = (
            np.linalg.solve(gram + ridge * split * np.eye(len(gram)), moments).astype(np.float32) for ridge in _RIDGES
        )
        self._weights = min(
            candidates, key=lambda w: np.square(expanded[split:] @ w + self._offset - targets[split:]).sum()
        )
        # The rows that it has not learnt from.
        self.held_out = slice(split, None)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (self._expanded(features) - self._centre) @ self._weights + self._offset

    def _expanded(self, features: np.ndarray) -> np.ndarray:
        scaled = ((features - self._mean) * self._scale).astype(np.float32)
        return np.concatenate([scaled, np.maximum(scaled @ self._layer + self._bias, 0)], 1)


def explained(guess: np.ndarray, truth: np.ndarray) -> float:
    """The share of the variance of `truth` that `guess` has right, from 0 to 1."""
    spread = float(np.square(truth - truth.mean(0), dtype=np.float64).sum())
    return max(0.0, 1 - float(np.square(guess - truth, dtype=np.float64).sum()) / spread) if spread else 0.0

"""How well scores put the positive rows before the others. Each row counts by its weight."""

import numpy as np

_ROC_POINTS = 101


class Ranking:
    def __init__(self, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> None:
        """Rows with one score are passed together, from the highest score down."""
        _, self._levels = np.unique(-scores, return_inverse=True)
        self._is_positive, self._weights = is_positive, weights
        self._positives = np.bincount(self._levels, weights * is_positive)
        self._negatives = np.bincount(self._levels, weights * ~is_positive)

    @property
    def has_both_classes(self) -> bool:
        return bool(self._positives.any() and self._negatives.any())

    def _rates(self) -> tuple[np.ndarray, np.ndarray]:
        """The false and the true positive rates, from 0 to 1."""
        false, true = (np.append(0, np.cumsum(side) / side.sum()) for side in (self._negatives, self._positives))
        return false, true

    def auc(self) -> float:
        false, true = self._rates()
        return float(np.diff(false) @ (true[1:] + true[:-1]) / 2)

    def ks(self) -> float:
        false, true = self._rates()
        return float(np.abs(true - false).max())

    def average_precision(self) -> float:
        flagged = np.maximum(np.cumsum(self._positives + self._negatives), 1e-300)
        return float((np.cumsum(self._positives) / flagged) @ self._positives / self._positives.sum())

    def roc(self) -> list[float]:
        """The true positive rate, at false positive rates in even steps from 0 to 1."""
        return np.interp(np.linspace(0, 1, _ROC_POINTS), *self._rates()).round(5).tolist()

    def influences(self) -> np.ndarray:
        """What each row adds to the error of the AUC, as in DeLong's test. Their squares add up to its variance."""
        false, true = self._rates()
        beaten = 1 - (false[1:] + false[:-1])[self._levels] / 2
        beating = (true[1:] + true[:-1])[self._levels] / 2
        auc, positives, negatives = self.auc(), self._positives.sum(), self._negatives.sum()
        return self._weights * np.where(self._is_positive, (beaten - auc) / positives, (beating - auc) / negatives)

"""What the head of a table's model works out: the figures of a model review, predictions, and their reasons."""

from collections.abc import Callable, Mapping

import numpy as np

from splitfl.core.tensors import LABEL_PREFIX, LABELS, ROW_WEIGHTS, SCORES, Tensors
from splitfl.data.tabular.dataset import Tabular
from splitfl.tasks.calibration import Scored, Threshold
from splitfl.tasks.metrics import MAX_AUC_CLASSES, Column, Metrics, log_probabilities
from splitfl.tasks.ranking import Ranking

_CALIBRATION_GROUPS, _ROWS_A_GROUP = 10, 20


class TableMetrics(Metrics):
    def __init__(self, dataset: Tabular, learnt: Callable[[], Threshold]) -> None:
        """`learnt` gives the threshold that the model has now."""
        self._dataset, self._learnt = dataset, learnt
        # How many reasons a prediction has, if its row comes with its variants.
        self.reasons = 0
        # By block: the mean size of its effect, in the last evaluation that had variants.
        self.importance: dict[str, float] = {}
        super().__init__(LABEL_PREFIX + LABELS, dataset.labels)

    def clear(self) -> None:
        self._batches: list[Scored] = []
        self.loss_sum, self.count, self._weight, self._right_weight = 0.0, 0, 0.0, 0.0
        self._unfinished = np.empty((0, self._dataset.width), np.float32)
        self._effects, self._explained = np.zeros(self._dataset.variants.copies), 0

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        if self._dataset.variants.copies:
            self._explain(outputs[SCORES])
            return
        labels = targets[self.key]
        rows = Scored(outputs[SCORES], labels, targets.get(LABEL_PREFIX + ROW_WEIGHTS, np.ones(len(labels))))
        self.loss_sum, self.count = self.loss_sum + float(rows.losses().sum()), self.count + len(labels)
        self._weight += float(rows.weights.sum(dtype=np.float64))
        self._right_weight += float(rows.weights[self._predicted(rows.scores) == labels].sum(dtype=np.float64))
        if self.keeps_rows:
            self._batches.append(rows)

    @property
    def keeps_rows(self) -> bool:
        return self._dataset.width <= MAX_AUC_CLASSES

    @property
    def has_two_classes(self) -> bool:
        return len(self.labels.classes) == 2

    def rows(self) -> Scored:
        """All that were observed, if it `keeps_rows`."""
        kind = np.float32 if self.labels.is_regression else np.int64
        none = Scored(np.empty((0, self._dataset.width), np.float32), np.empty(0, kind), np.empty(0))
        return Scored(*map(np.concatenate, zip(none, *self._batches, strict=True)))

    def figures(self) -> dict[str, float]:
        if not self._weight:
            return {}
        if self.labels.is_regression:
            return {"rmse": self.labels.deviation * (self.loss_sum / self._weight) ** 0.5}
        found, rankings = {"accuracy": self._right_weight / self._weight}, self._rankings()
        if rankings:
            found["auc"] = float(np.mean([ranking.auc() for ranking in rankings]))
        if self.has_two_classes:
            probabilities, is_positive, weights = self._outcomes()
            is_flagged = self._predicted(self.rows().scores) == self._positive
            hits = weights[is_flagged & is_positive].sum()
            found["brier"] = float(np.average(np.square(probabilities - is_positive), weights=weights))
            for name, among in ("precision", weights[is_flagged].sum()), ("recall", weights[is_positive].sum()):
                found[name] = float(hits / among) if among else 0.0
        if self.has_two_classes and rankings:
            found |= {"ks": rankings[0].ks(), "pr_auc": rankings[0].average_precision()}
        return found

    def roc(self) -> list[float]:
        rankings = self._rankings()
        return rankings[0].roc() if self.has_two_classes and rankings else []

    def calibration(self) -> list[tuple[float, float]]:
        """For each group of rows, in the order of their scores: its mean probability, and its share of positives."""
        if not self.has_two_classes:
            return []
        probabilities, is_positive, weights = self._outcomes()
        order = np.argsort(probabilities, kind="stable")
        order = order[weights[order] > 0]
        count = min(_CALIBRATION_GROUPS, len(order) // _ROWS_A_GROUP)
        means = [
            np.average([probabilities[group], is_positive[group]], 1, weights[group]).round(5)
            for group in (np.array_split(order, count) if count else ())
        ]
        return [(predicted, observed) for predicted, observed in np.array(means).tolist()]

    def influences(self) -> np.ndarray | None:
        """What each row adds to the error of the main figure, which is the RMSE or the AUC."""
        if not self.labels.is_regression:
            rankings = self._rankings()
            return np.mean([ranking.influences() for ranking in rankings], 0) if rankings else None
        rows, mean = self.rows(), self.loss_sum / self._weight
        return self.labels.deviation * (rows.losses() - mean * rows.weights) / (2 * self._weight * (mean**0.5 or 1))

    def predictions(self, outputs: Tensors, targets: Tensors) -> Mapping[str, Column]:
        scores, effects = outputs[SCORES], None
        if self._dataset.variants.copies:
            scores, effects = self._explain(scores)
        if not len(scores):
            return {}
        found = dict(super().predictions({SCORES: scores}, targets))
        if self.has_two_classes:
            found["prediction"] = [self.labels.classes[number] for number in self._predicted(scores)]
        return found if effects is None else found | self._reasons(effects)

    @property
    def threshold(self) -> float:
        """With two classes: the `score` above which the positive one is predicted."""
        learnt = self._learnt().probability
        return self._dataset.job.data.threshold or (learnt if self._positive else 1 - learnt)

    def _predicted(self, scores: np.ndarray) -> np.ndarray:
        if not self.has_two_classes:
            return scores.argmax(1)
        is_positive = np.exp(log_probabilities(scores)[:, self._positive]) > self.threshold
        return np.where(is_positive, self._positive, 1 - self._positive)

    def _outcomes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's probability of the positive class, whether it has that class, and its weight."""
        scores, labels, weights = self.rows()
        return np.exp(log_probabilities(scores)[:, self._positive]), labels == self._positive, weights

    def _rankings(self) -> list[Ranking]:
        """Of the positive class or, if there are more than two, of each against the rest."""
        scores, labels, weights = self.rows()
        if self.labels.is_regression or not len(scores):
            return []
        likelihoods = log_probabilities(scores)
        classes = [self._positive] if self.has_two_classes else range(scores.shape[1])
        found = [Ranking(likelihoods[:, number], labels == number, weights) for number in classes]
        return [ranking for ranking in found if ranking.has_both_classes]

    def _explain(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the rows whose variants have now all come: their scores, and each block's effect.

        An effect is what the block adds to the log-odds of the positive or the predicted class, or to the number.
        """
        variants, waiting = self._dataset.variants, np.concatenate([self._unfinished, scores])
        whole = len(waiting) - len(waiting) % (1 + variants.copies)
        groups = waiting[:whole].reshape(-1, 1 + variants.copies, waiting.shape[1]).astype(np.float64)
        self._unfinished = waiting[whole:]
        if self.labels.is_regression:
            outcomes = groups[:, :, 0] * self.labels.deviation
        else:
            classes = np.full(len(groups), self._positive) if self.has_two_classes else groups[:, 0].argmax(1)
            is_own = (np.arange(groups.shape[2]) == classes[:, None])[:, None, :]
            outcomes = (groups * is_own).sum(2) - np.logaddexp.reduce(np.where(is_own, -np.inf, groups), 2)
        effects = outcomes[:, :1] - outcomes[:, 1:]
        self._effects, self._explained = self._effects + np.abs(effects).sum(0), self._explained + len(effects)
        means = (self._effects / max(1, self._explained)).round(6).tolist()
        self.importance = dict(sorted(zip(variants.names, means, strict=True), key=lambda pair: -pair[1]))
        return groups[:, 0], effects

    def _reasons(self, effects: np.ndarray) -> dict[str, Column]:
        """First come the blocks that push a row furthest the way that all of them together push it."""
        names, found = self._dataset.variants.names, dict[str, Column]()
        order = np.argsort(np.where(effects.sum(1, keepdims=True) < 0, effects, -effects), 1, kind="stable")
        for rank, blocks in enumerate(order.T[: self.reasons], 1):
            found[f"reason_{rank}"] = [names[block] for block in blocks]
            found[f"effect_{rank}"] = effects[np.arange(len(effects)), blocks].round(4) + 0.0
        return found

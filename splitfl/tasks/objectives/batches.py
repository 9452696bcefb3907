"""An objective's batches, as the flow takes them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from splitfl.data.text.sequences import Example, Examples, RowLimits, sequences_of
from splitfl.engines.stage import AnswerLoss
from splitfl.job.names import OWN_FIGURE
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.objectives.objective import Batch, Objective

# The reference model's log-probabilities, for each of an example's sequences.
Reference = Sequence[np.ndarray]


class Means(Metrics):
    """Of an objective's figures, over a step or an evaluation."""

    def __init__(self, hides_own: bool) -> None:
        """The names of the user's own figures are not for another site's scheduler."""
        super().__init__()
        self._hides_own = hides_own

    def clear(self) -> None:
        self._totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._examples = 0

    def include(self, figures: Mapping[str, np.ndarray], examples: int) -> None:
        self._examples += examples
        for name, values in figures.items():
            if not (self._hides_own and name.startswith(OWN_FIGURE)):
                self._totals[name] += values.sum(dtype=np.float64), values.size

    def figures(self) -> dict[str, float]:
        means = {name: float(total / count) for name, (total, count) in self._totals.items() if count}
        return means | {"rows": self._examples} if self._examples else means


class Scored(Examples):
    """One micro-batch, of which the head keeps the log-probabilities."""

    def __init__(self, examples: Sequence[Example], limits: RowLimits, size: int) -> None:
        super().__init__(examples, limits)
        self.counted = np.zeros(size, bool)
        self.log_probabilities = [np.zeros(len(one.answer), np.float32) for one in sequences_of(examples)]

    def loss(self, rows: range, share: float) -> AnswerLoss:
        packed = self.packed(rows)

        def keep(logprobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if len(logprobs):  # After an overflow, no token has a weight.
                pairs = zip(packed.by_sequence(logprobs), packed.mask, strict=True)
                self.log_probabilities = [row[mask] for row, mask in pairs]
            # No loss counts, but an overflow shows in them.
            return np.full(len(rows), logprobs.sum()), np.zeros_like(logprobs)

        return AnswerLoss(keep)


class Judged(Examples):
    """Examples that are ready for the objective's loss, which adds its figures to `means`."""

    def __init__(
        self,
        objective: Objective,
        examples: Sequence[Example],
        references: Sequence[Reference],
        limits: RowLimits,
        size: int,
        means: Means,
        training: bool,
    ) -> None:
        """A short batch has fewer examples than its `size`. Without a reference model there are no `references`."""
        super().__init__(examples, limits)
        self._objective, self._references, self._means, self._training = objective, references, means, training
        counts = np.zeros((size, 1), int)
        counts[: len(examples), 0] = [objective.count(example, training) for example in examples]
        most = objective.sequences * objective.new_tokens if objective.unit == "tokens" else 1
        # An example's whole loss is the first of its row.
        self.counted = np.arange(most) < counts

    def loss(self, rows: range, share: float) -> AnswerLoss:
        packed, examples = self.packed(rows), self.examples[rows.start : rows.stop]
        reference = np.zeros(packed.mask.shape, np.float32)
        if known := [one for own in self._references[rows.start : rows.stop] for one in own]:
            reference[packed.mask] = np.concatenate(known)

        def judge(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            losses = np.zeros((len(rows), self.counted.shape[1]), np.float32)
            if not len(values):  # There is no example, or an overflow has come.
                return losses, np.zeros_like(values)
            with np.errstate(all="ignore"):  # An overflow skips the step.
                batch = Batch(examples, packed.mask, reference, self._training)
                result = self._objective.loss(batch, packed.by_sequence(values))
                self._means.include(result.figures, len(examples))
                losses[: len(examples), 0] = result.losses
                return losses, packed.by_token(result.gradient * share)

        return AnswerLoss(judge, self._objective.takes_logits)

"""The labels' owner's part of a scorecard: its embedding gives bins, its backbone points, and its head the loss."""

import functools
from collections.abc import Sequence

import numpy as np

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import BINS, HIDDEN, LABEL_PREFIX, LABELS, LOSSES, ROW_WEIGHTS, SCORES, Tensors
from splitfl.engines.scorecard import INTERCEPT, POINTS, additive, unit_name
from splitfl.engines.scorecard.additive import AMOUNT_UNIT, MATRIX_UNIT, TARGET_UNIT, Design, Outcomes, Rounds
from splitfl.engines.scorecard.encrypted import KeyHolder, signed
from splitfl.engines.scorecard.stage import ScorecardStage, ciphertexts_in, cut_name
from splitfl.engines.stage import MicroBatch

# Three such amounts times the masked points still fit in 63 bits.
_MAX_AMOUNT = 4


class PointsStage(ScorecardStage):
    @functools.cached_property
    def keys(self) -> KeyHolder:
        return KeyHolder()

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        """Without any owner's bins or numbers, it gives one score, which is every row's."""
        scores = self.values[INTERCEPT]
        if BINS in inputs:
            scores = scores + additive.one_hot(self.spec.layout, inputs[BINS]) @ self.values[POINTS]
        for partner in self.spec.partners:
            if self.values[unit_name(partner)][0]:
                scores = scores + self._partners_part(partner, inputs)
        return {HIDDEN: scores.astype(np.float32)}

    def rounds_with(self, partner: str, rows: int) -> Rounds:
        if f"targets.{partner}" not in self.history:
            return Rounds.none(rows)
        return Rounds(self.history[f"targets.{partner}"], self.history[f"numbers.{partner}"])

    def add_round(self, partner: str, targets: np.ndarray, masked_points: np.ndarray, numbers: np.ndarray) -> None:
        """`numbers` are as they were decrypted."""
        scores = signed(numbers) * TARGET_UNIT * MATRIX_UNIT
        for kind, row in ("targets", targets), ("points", masked_points), ("numbers", scores):
            name = f"{kind}.{partner}"
            self.history[name] = np.vstack([*self.history.get(name, ()), row])

    def refit(self, design: Design, outcomes: Outcomes, freedoms: Sequence[float] = ()) -> None:
        """`freedoms` are the partners' degrees of freedom.

        A partner's amounts are scaled so that its score, and so its noise, is that of a single round's targets.
        """
        rounds = {partner: self.rounds_with(partner, len(outcomes.labels)) for partner in self.spec.partners}
        partners = list(rounds.values())
        found = additive.shrunk(additive.fit(design, outcomes, partners), design, outcomes, partners, freedoms)
        self.values |= {POINTS: found.points, INTERCEPT: np.array([found.intercept])}
        for partner, amounts in zip(rounds, found.amounts, strict=True):
            if len(amounts):
                size = (amounts @ rounds[partner].targets).std()
                step = max(size, np.abs(amounts).max() / _MAX_AMOUNT, 1e-12) * AMOUNT_UNIT
                self.history[f"amounts.{partner}"] = np.rint(amounts / step).astype(np.int64)
                self.values[unit_name(partner)] = np.array([step * TARGET_UNIT * MATRIX_UNIT])

    def training_parts(self, design: Design) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The training rows' scores, and by partner its part in them."""
        rows, parts = design.matrix.shape[0], {}
        for partner in self.spec.partners:
            step = self.values[unit_name(partner)][0] / (TARGET_UNIT * MATRIX_UNIT)
            amounts = self.history.get(f"amounts.{partner}", np.empty(0))
            parts[partner] = step * amounts @ self.rounds_with(partner, rows).numbers[: len(amounts)]
        return self.values[INTERCEPT] + design.matrix @ self.values[POINTS] + sum(parts.values()), parts

    def _partners_part(self, partner: str, inputs: Tensors) -> np.ndarray:
        name = cut_name(partner)
        product, places = ciphertexts_in(inputs, name, partner), inputs.get(f"{name}_places", np.empty(0))
        is_sound = places.ndim == 1 and places.dtype == np.int32 and 0 < product.length <= len(places)
        if not (is_sound and 0 <= places.min() <= places.max() < product.length):
            raise ProtocolError(partner, "scores that belong to no row")
        return (signed(self.keys.decrypt(product, product.length, partner)) * self.values[unit_name(partner)])[places]


class LossStage(ScorecardStage):
    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        labels = inputs[LABEL_PREFIX + LABELS]
        scores = np.broadcast_to(inputs[HIDDEN], labels.shape)
        if labels.dtype.kind == "f":
            losses = np.square(scores - labels)
        else:
            losses = (np.logaddexp(0, scores) - labels * scores) * (labels >= 0)
        return {SCORES: logits(scores, labels), LOSSES: losses * inputs.get(LABEL_PREFIX + ROW_WEIGHTS, 1)}


class WholeStage(PointsStage, LossStage):
    """For an owner without partners."""

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        return LossStage.forward(self, micro, inputs | PointsStage.forward(self, micro, inputs))


def logits(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """As a head gives them: one for a regression, and else one for each class."""
    return scores[:, None] if labels.dtype.kind == "f" else np.column_stack([np.zeros_like(scores), scores])


def outcomes_in(arrays: Tensors) -> Outcomes:
    """`arrays` are what the head takes of the training rows."""
    return Outcomes(arrays[LABELS], arrays.get(ROW_WEIGHTS, np.ones(len(arrays[LABELS]))).astype(np.float64))


STAGES = {"bins": ScorecardStage, "points": PointsStage, "loss": LossStage, "whole": WholeStage}

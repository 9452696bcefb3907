"""A partner's part of a scorecard. It multiplies ciphertexts by its own bins, and decrypts nothing.

Its points are never in the clear at either site. The labels' owner has them plus a random mask, and it has the mask.
"""

import numpy as np

from splitfl.core.tensors import BINS, BLANK, ROW_KEYS, Tensors
from splitfl.engines.scorecard import ScorecardStageSpec, mask_name, rounds_name
from splitfl.engines.scorecard.additive import AMOUNT_UNIT, MATRIX_UNIT, NOISE, TARGET_UNIT, Smoother, one_hot
from splitfl.engines.scorecard.encrypted import MODULUS, EncryptedVector
from splitfl.engines.scorecard.stage import ScorecardStage, as_tensor, cut_name
from splitfl.engines.stage import MicroBatch
from splitfl.privacy.secret import Secret
from splitfl.transport.wire import splitfl_pb2 as pb


class PartnerStage(ScorecardStage):
    # Both are given to it in each quorum: its own secret, and the masked points under the labels' owner's key.
    secret: Secret
    points: EncryptedVector

    def __init__(self, spec: ScorecardStageSpec) -> None:
        super().__init__(spec)
        self._mask, self._rounds = mask_name(spec.party.module), rounds_name(spec.party.module)

    @property
    def rounds(self) -> int:
        return int(self.values[self._rounds][0])

    @property
    def mask(self) -> np.ndarray:
        return self.values[self._mask]

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        """A row that is repeated, as it is among its variants, is multiplied once."""
        if not self.rounds:
            return {}
        rows = np.column_stack([inputs[ROW_KEYS], inputs[BINS]])
        numbers: dict[bytes, int] = {}
        places = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows], np.int32)
        distinct = rows[np.unique(places, return_index=True)[1]]
        unit = TARGET_UNIT * MATRIX_UNIT * AMOUNT_UNIT
        product = self._scores(self.points, self.mask, distinct[:, 1:], self._noise(distinct, "score") / unit)
        name = cut_name(str(self.spec.party.owner))
        return {name: as_tensor(product.SerializeToString()), f"{name}_places": places}

    def smooth(self, targets: EncryptedVector, smoother: Smoother) -> pb.Ciphertexts:
        """Begins a round. Gives the round's points, masked."""
        self.values[self._rounds] = self.values[self._rounds] + 1

        def matrix(bins: slice) -> np.ndarray:
            return np.rint(smoother.rows(bins) / MATRIX_UNIT).astype(np.int64)

        return targets.multiplied(matrix, self._round_mask(self.rounds))

    def numbers(self, masked_points: EncryptedVector, training: Tensors) -> pb.Ciphertexts:
        """Ends a round. Gives each training row's sum of the round's points."""
        noise = self._noise(np.column_stack([training[ROW_KEYS], training[BINS]]), "round")
        mask = self._round_mask(self.rounds)
        return self._scores(masked_points, mask, training[BINS], noise / (TARGET_UNIT * MATRIX_UNIT))

    def combine(self, amounts: EncryptedVector, step: int) -> pb.Ciphertexts:
        """Gives what turns those amounts of the rounds' masked points into the model's points under one new mask."""
        masks = np.column_stack([self._round_mask(number) for number in range(1, self.rounds + 1)])
        self.values[self._mask] = self.secret.integers((self.spec.layout.size,), MODULUS, "mask", step)
        return amounts.multiplied(lambda bins: -masks[bins], self.mask)

    def _round_mask(self, number: int) -> np.ndarray:
        return self.secret.integers((self.spec.layout.size,), MODULUS, "round's mask", number)

    def _scores(self, points: EncryptedVector, mask: np.ndarray, bins: np.ndarray, noise: np.ndarray) -> pb.Ciphertexts:
        matrix = one_hot(self.spec.layout, bins)
        offsets = np.rint(noise).astype(np.int64) - matrix @ mask
        return points.multiplied(lambda rows: matrix[rows].toarray(), offsets)

    def _noise(self, rows: np.ndarray, purpose: str) -> np.ndarray:
        """Exact sums would show which rows have the same bins. `rows` have their key first, and then their bins.

        It follows from a row's id and hidden bins, so asking again gives the same number, and nothing to average.
        """
        hidden = rows[:, [True, *self.spec.hidden]]
        draws = self.secret.uniform_by_row(hidden, "noise", purpose, self.rounds)
        return NOISE * (2 * draws - 1) * (hidden[:, 1:] != BLANK).any(1)

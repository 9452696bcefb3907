"""A scorecard's statistics, in the clear: a penalised additive model, and a partner's share in fitting it.

In a round, the labels' owner has targets for the rows, and a partner smooths them over its bins by ridge regression.
The owner then refits its own points together with an amount of each round's numbers.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse, special

from splitfl.core.tensors import BLANK
from splitfl.engines.scorecard import Layout

# The penalties, in rows' worth: on a category's points, on the step between two ranges, and on a range's points.
_ON_CATEGORIES, _ON_STEPS, _ON_RANGES = 20.0, 200.0, 1.0
# A partner adds even noise of up to this size to each number. The targets have a standard deviation of 1.
NOISE = 0.025
MAX_TARGET = 32.0
# Fixed-point numbers have these units. Their product leaves room for a score of 128.
TARGET_UNIT, MATRIX_UNIT, AMOUNT_UNIT = 2.0**-10, 2.0**-23, 2.0**-9
# A part that the penalty has held back too much, as it does on few rows, is scaled up by at most this.
_MAX_FACTOR = 2
_OPTIONS = {"maxiter": 1000, "ftol": 1e-11, "gtol": 1e-4}


def one_hot(layout: Layout, bins: np.ndarray) -> sparse.csr_array:
    """(rows, all bins). A blank cell has none."""
    is_filled = bins != BLANK
    starts = np.append(0, np.cumsum(is_filled.sum(1)))
    numbers = (bins + layout.firsts)[is_filled]
    return sparse.csr_array((np.ones(len(numbers), np.int64), numbers, starts), (len(bins), layout.size))


class Design:
    """One owner's training rows."""

    def __init__(self, layout: Layout, bins: np.ndarray) -> None:
        self.layout, self.matrix = layout, one_hot(layout, bins).astype(np.float64)
        self.shares = self.matrix.sum(0) / len(bins)

    @functools.cached_property
    def penalty(self) -> sparse.csr_array:
        own, steps = [np.empty(0)], [np.empty(0)]
        for count, is_ordered in zip(*self.layout, strict=True):
            own.append(np.append(np.full(count - 1, _ON_RANGES if is_ordered else _ON_CATEGORIES), _ON_CATEGORIES))
            steps.append(np.where(np.arange(count) < count - 2, _ON_STEPS * is_ordered, 0.0))
        size = self.layout.size
        if not size:
            return sparse.csr_array((0, 0))
        differences = sparse.eye_array(size) - sparse.eye_array(size, k=1)
        on_steps = differences.T @ sparse.diags_array(np.concatenate(steps)) @ differences
        return (sparse.diags_array(np.concatenate(own)) + on_steps).tocsr()

    def freedoms(self) -> np.ndarray:
        """For each column by itself: the degrees of freedom that its penalty leaves it."""
        counts, found = self.shares * self.matrix.shape[0], []
        for first, size, is_ordered in zip(self.layout.firsts, *self.layout, strict=True):
            own = slice(first, first + size)
            if is_ordered:
                inverse = np.linalg.inv(np.diag(counts[own]) + self.penalty[own, own].toarray()).diagonal()
            else:
                inverse = 1 / (counts[own] + _ON_CATEGORIES)
            found.append(max(0.0, inverse @ counts[own] - 1))
        return np.array(found)

    def parts(self, points: np.ndarray) -> np.ndarray:
        """(rows, columns): what each column adds. No training row has a blank."""
        return points[self.matrix.indices].reshape(self.matrix.shape[0], -1)

    def centred(self, points: np.ndarray) -> np.ndarray:
        """So that each column adds 0 to the average row. A bin without training rows adds 0 too."""
        if not len(points):
            return points
        shares = self.shares.reshape(-1, *[1] * (points.ndim - 1))
        means = np.add.reduceat(shares * points, self.layout.firsts)
        return (points - np.repeat(means, self.layout.counts, 0)) * (shares > 0)


class Smoother:
    """A partner's ridge regression, from the rows' targets to its bins' points."""

    def __init__(self, design: Design) -> None:
        matrix, shares = design.matrix, design.shares
        gram = (matrix.T @ matrix + design.penalty).toarray() - matrix.shape[0] * np.outer(shares, shares)
        inverse = linalg.cho_solve(linalg.cho_factor(gram), np.eye(len(gram)))
        self._design, self._inverse = design, design.centred(inverse)
        # The trace of its hat matrix.
        self.freedom = max(0.0, len(gram) - float(design.penalty.multiply(inverse).sum()))

    def rows(self, bins: slice) -> np.ndarray:
        """Those rows of the matrix that turns the targets into the points."""
        own = self._inverse[bins]
        return (self._design.matrix @ own.T - own @ self._design.shares).T

    def smoothed(self, targets: np.ndarray) -> np.ndarray:
        return self._design.matrix @ (self._inverse @ (self._design.matrix.T @ (targets - targets.mean())))


class Outcomes(NamedTuple):
    # Whole numbers are the classes 0 and 1, and others a regression's.
    labels: np.ndarray
    weights: np.ndarray

    @property
    def are_classes(self) -> bool:
        return self.labels.dtype.kind != "f"

    @property
    def curvature(self) -> float:
        """Of a row's loss, where nothing is known of the row."""
        share = np.average(self.labels, weights=self.weights)
        return max(float(share * (1 - share)), 1e-6) if self.are_classes else 1.0

    def loss(self, scores: np.ndarray) -> float:
        if self.are_classes:
            return float(self.weights @ (np.logaddexp(0, scores) - self.labels * scores))
        return float(self.weights @ np.square(scores - self.labels) / 2)

    def residuals(self, scores: np.ndarray) -> np.ndarray:
        return self.weights * (self.labels - (special.expit(scores) if self.are_classes else scores))

    def targets(self, scores: np.ndarray, partners_part: np.ndarray) -> np.ndarray:
        """For a partner's next round. They are standardised, and whole multiples of their unit."""
        found = self.residuals(scores) + self.curvature * partners_part
        found = (found - found.mean()) / (found.std() or 1.0)
        return np.rint(found.clip(-MAX_TARGET, MAX_TARGET) / TARGET_UNIT) * TARGET_UNIT


class Rounds(NamedTuple):
    """With one partner. Both are (rounds, rows)."""

    targets: np.ndarray
    numbers: np.ndarray

    @classmethod
    def none(cls, rows: int) -> "Rounds":
        return cls(np.empty((0, rows)), np.empty((0, rows)))

    def with_another(self, targets: np.ndarray, numbers: np.ndarray) -> "Rounds":
        return Rounds(np.vstack([self.targets, targets]), np.vstack([self.numbers, numbers]))

    def penalty(self) -> np.ndarray:
        """That on the partner's points, as a form in the rounds' amounts. It follows from the ridge's own equations."""
        noise = self.numbers.shape[1] * NOISE**2 / 3
        form = self.numbers @ (self.targets - self.numbers).T + noise * np.eye(len(self.numbers))
        values, vectors = np.linalg.eigh((form + form.T) / 2)
        return (vectors * np.maximum(values, 1e-3)) @ vectors.T


class Fit(NamedTuple):
    intercept: float
    points: np.ndarray
    # By partner, and then by round.
    amounts: list[np.ndarray]


def fit(design: Design, outcomes: Outcomes, partners: Sequence[Rounds]) -> Fit:
    """Minimises the penalised loss by L-BFGS. The points are centred."""
    rows, size, curvature = design.matrix.shape[0], design.layout.size, outcomes.curvature
    numbers = np.vstack([np.ones((1, rows)), *(one.numbers for one in partners)])
    penalty = linalg.block_diag([[1e-6]], *(one.penalty() for one in partners if len(one.numbers)))
    # The rounds' numbers are nearly alike, so they are optimised in a basis in which they are not.
    basis = np.linalg.inv(np.linalg.cholesky(curvature * (numbers @ numbers.T + penalty))).T
    scales = 1 / np.sqrt(curvature * (rows * design.shares + design.penalty.diagonal()))

    def unpacked(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[:size] * scales, basis @ values[size:]

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        points, amounts = unpacked(values)
        scores = design.matrix @ points + amounts @ numbers
        residuals = outcomes.residuals(scores)
        on_points, on_amounts = curvature * (design.penalty @ points), curvature * (penalty @ amounts)
        loss = outcomes.loss(scores) + (points @ on_points + amounts @ on_amounts) / 2
        slopes = (on_points - design.matrix.T @ residuals) * scales, (on_amounts - numbers @ residuals) @ basis
        return loss, np.concatenate(slopes)

    start = np.zeros(size + len(numbers))
    points, amounts = unpacked(optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=_OPTIONS).x)
    by_partner = np.split(amounts, np.cumsum([1, *(len(one.numbers) for one in partners)]))[1:-1]
    return Fit(float(amounts[0] + design.shares @ points), design.centred(points), by_partner)


def shrunk(
    found: Fit, design: Design, outcomes: Outcomes, partners: Sequence[Rounds], freedoms: Sequence[float]
) -> Fit:
    """Scales each own column, and each partner, to what it would be worth on new rows.

    On its training rows, a part's loss looks better by its degrees of freedom. Charging those back is Breiman's
    non-negative garrote under Mallows' Cp. It gives no points to a column that has only fitted noise.
    """
    theirs = [amounts @ rounds.numbers for amounts, rounds in zip(found.amounts, partners, strict=True)]
    parts = np.column_stack([np.ones(len(outcomes.labels)), design.parts(found.points), *theirs])
    start = np.array([found.intercept, *np.ones(parts.shape[1] - 1)])
    dispersion = np.square(outcomes.residuals(parts @ start)).mean() / outcomes.curvature
    charges = dispersion * np.concatenate([[0], design.freedoms(), freedoms])

    def objective(factors: np.ndarray) -> tuple[float, np.ndarray]:
        scores = parts @ factors
        return outcomes.loss(scores) + charges @ factors, charges - outcomes.residuals(scores) @ parts

    bounds = [(None, None), *[(0, _MAX_FACTOR)] * (len(start) - 1)]
    factors = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=_OPTIONS).x
    own, by_partner = np.split(factors[1:], [len(design.layout.counts)])
    amounts = [one * factor for one, factor in zip(found.amounts, by_partner, strict=True)]
    return Fit(float(factors[0]), found.points * np.repeat(own, design.layout.counts), amounts)

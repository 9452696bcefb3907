"""What a scorecard's parties keep with their checkpoints, beside their weights."""

from splitfl.data.labels import Fitted
from splitfl.privacy.columns import MAX_REBUILT


class Leakage(Fitted, frozen=True):
    """What a scorecard's partner has measured of its own rows."""

    # The share that can be rebuilt, after each round, of the features that are `hidden`.
    shares: tuple[float, ...]
    hidden: tuple[bool, ...]
    # How many it answers.
    rounds: int = 0

    @property
    def share(self) -> float:
        return self.shares[max(1, self.rounds) - 1]

    @property
    def safe_rounds(self) -> int:
        return next((rounds for rounds, share in enumerate(self.shares) if share > MAX_REBUILT), len(self.shares))


class ColumnPoints(Fitted, frozen=True):
    name: str
    # What each bin is called, and what it adds to the last class's log-odds, or to the standardised label.
    bins: tuple[str, ...]
    points: tuple[float, ...] = ()


class Points(Fitted, frozen=True):
    """The scorecard, as far as the labels' owner knows it."""

    # The score of the average row.
    intercept: float
    columns: tuple[ColumnPoints, ...]
    # The partners that have further columns.
    hidden: tuple[str, ...]

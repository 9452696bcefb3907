"""`model.family: scorecard`, on NumPy, SciPy and Microsoft SEAL. docs/scorecard.md has the protocol."""

import importlib.util
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.engines.stage import Stage, StageSpec

POINTS, INTERCEPT = "scorecard.points", "scorecard.intercept"


def share_name(partner: str) -> str:
    """A partner's points plus its mask, as whole numbers."""
    return f"scorecard.{partner}.share"


def unit_name(partner: str) -> str:
    """The score that 1 of those is worth."""
    return f"scorecard.{partner}.unit"


def mask_name(module: str) -> str:
    """At a partner: what it takes off its share, to leave its points."""
    return f"{module}.mask"


def rounds_name(module: str) -> str:
    """At a partner: how many rounds it has answered."""
    return f"{module}.rounds"


class Layout(NamedTuple):
    """One owner's bins. They are numbered through all its columns, and each column's last is for the unknown."""

    counts: tuple[int, ...] = ()
    # Whether a column's other bins are ranges of a number.
    are_ordered: tuple[bool, ...] = ()

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def firsts(self) -> np.ndarray:
        return np.cumsum((0, *self.counts))[:-1]


@dataclass(frozen=True, kw_only=True)
class ScorecardStageSpec(StageSpec):
    # The labels' owner has its "bins", "points" and "loss", or as one stage the "whole".
    part: Literal["partner", "bins", "points", "loss", "whole"]
    # A partner's, or else that of the labels' owner.
    layout: Layout = field(default_factory=Layout)
    # At a partner: the columns that it does not show.
    hidden: tuple[bool, ...] = ()
    # At the points: how many bins each partner has.
    partners: dict[str, int] = field(default_factory=dict)

    @property
    def engine(self) -> str:
        return "scorecard"


def require() -> None:
    if not all(map(importlib.util.find_spec, ("tenseal", "scipy"))):
        raise InputError("model.family: scorecard needs more libraries; run: pip install 'splitfl[scorecard]'")


def build(spec: ScorecardStageSpec) -> Stage:
    from splitfl.engines.scorecard import owner, partner

    return partner.PartnerStage(spec) if spec.part == "partner" else owner.STAGES[spec.part](spec)

"""Keeps the held-out examples out of training. Rows whose identities are equal are one example."""

from collections.abc import Hashable, Sequence

import numpy as np

from splitfl.data import sampler


def share_of(identities: Sequence[Hashable], fraction: float) -> np.ndarray:
    """Which rows are held out: that share of the distinct examples, each with all of its copies."""
    numbers: dict[Hashable, int] = {}
    examples = [numbers.setdefault(identity, len(numbers)) for identity in identities]
    is_held_out = np.array([sampler.is_held_out(number, fraction) for number in range(len(numbers))], bool)
    return is_held_out[examples]


def share_by_content(identities: Sequence[Hashable], fraction: float) -> np.ndarray:
    """About that share. The first example is always in it, and no other depends on the rest."""
    return np.array([one == identities[0] or sampler.is_held_out_by_content(one, fraction) for one in identities], bool)


def are_among(identities: Sequence[Hashable], others: Sequence[Hashable]) -> np.ndarray:
    known = set(others)
    return np.array([identity in known for identity in identities], bool)

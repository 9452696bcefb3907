"""Picks a text's next token from its logits. `torch/picking.py` does the same on a device, for many texts at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# In place of a token, where the logits were not finite.
NO_TOKEN = -1

# What a head gives for one place in a text: the logits, or the token that it has picked from them.
Choice = np.ndarray | int


class Pick(NamedTuple):
    # At 0, the likeliest token.
    temperature: float = 0.0
    # A random number from 0 to 1.
    draw: float = 0.0
    # At 0, all tokens.
    top_k: int = 0
    top_p: float = 1.0


def choices(picks: Sequence[Pick | None], logits: np.ndarray, tokens: np.ndarray | None) -> list[Choice]:
    """One for each place. If there are `tokens`, they are those of the `picks`, and the logits are the others'."""
    if tokens is None:
        return list(logits)
    picked, unpicked = iter(tokens.tolist()), iter(logits)
    return [next(unpicked if how is None else picked) for how in picks]


def is_finite(choice: Choice) -> bool:
    return choice != NO_TOKEN if isinstance(choice, int) else bool(np.isfinite(choice).all())


def pick(choice: Choice, how: Pick) -> int:
    if isinstance(choice, int):
        return choice
    logits = choice
    if not how.temperature:
        return int(logits.argmax())
    ids = np.arange(len(logits))
    if 0 < how.top_k < len(logits):
        # Sorted, since the order in which they are found changes with the rounding of any logit.
        ids = np.sort(np.argpartition(logits, -how.top_k)[-how.top_k :])
        logits = logits[ids]
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / how.temperature)
    if how.top_p < 1:
        kept = _nucleus(weights, how.top_p)
        ids, weights = ids[kept], weights[kept]
    masses = np.cumsum(weights)
    return int(ids[np.searchsorted(masses, how.draw * masses[-1], "right")])


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The fewest tokens that have that share of the weight. The light ones cannot be among them, and are not sorted."""
    total = weights.sum()
    heavy = np.flatnonzero(weights >= (1 - share) * total / len(weights))
    order = heavy[np.argsort(-weights[heavy], kind="stable")]
    return order[: np.searchsorted(np.cumsum(weights[order]), share * total) + 1]

"""How good a ranking of tokens or classes is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# An attacker is taken to go down its ranking for as long as this share of what it has named is right.
SURE = 0.9
# Among about so many first places of a ranking, the order says little.
_EVEN_RANKS = 30


class Guess(NamedTuple):
    """Of one sum."""

    # From the likeliest on.
    ranking: np.ndarray
    # What the sum really holds, each once.
    truth: np.ndarray

    @property
    def named(self) -> np.ndarray:
        """The attacker is told how many there are."""
        return self.ranking[: len(self.truth)]

    @property
    def surely_found(self) -> int:
        hits = np.cumsum(np.isin(self.ranking, self.truth))
        return int(hits[hits >= SURE * np.arange(1, len(hits) + 1)].max(initial=0))


def mark(guesses: Sequence[Guess]) -> dict[str, float]:
    """`precision` is that of what is named, and `recall` what is found while the precision is at least `SURE`."""
    named, right = sum(len(one.named) for one in guesses), sum(np.isin(one.named, one.truth).sum() for one in guesses)
    total = sum(len(one.truth) for one in guesses)
    return {
        "precision": float(right / max(1, named)),
        "recall": sum(one.surely_found for one in guesses) / max(1, total),
    }


def fused(ranking: np.ndarray, blind: np.ndarray) -> np.ndarray:
    """An attack's ranking, helped by what is common: the tokens by the product of their two ranks."""
    ranks = np.full(len(blind), float(len(blind)))
    ranks[ranking] = np.arange(len(ranking))
    return np.argsort((ranks + _EVEN_RANKS) * (np.argsort(blind) + _EVEN_RANKS), kind="stable")


def by_frequency(seen: np.ndarray, size: int) -> np.ndarray:
    """The blind guess. Among tokens that were never seen, a tokenizer's earlier ids are the commoner."""
    return np.argsort(-np.bincount(seen, minlength=size), kind="stable")

"""Compares the attacks' guesses with the owner's text."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.errors import InputError

# An attack's name, and its guess of each token. A guess may go on past the owner's text, into the canaries.
Attacks = Iterable[tuple[str, np.ndarray]]
_SHOWN_TEXTS, _SHOWN_TOKENS = 3, 40

log = logging.getLogger(__name__)


class Truth(NamedTuple):
    ids: np.ndarray
    # Not padding, nor a mark that the tokenizer adds.
    is_text: np.ndarray
    # 0 where a row or a text starts.
    places: np.ndarray

    def share(self, guess: np.ndarray) -> float:
        return float((guess[: len(self.ids)] == self.ids)[self.is_text].mean())


def mark(attacks: Attacks, truth: Truth) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The findings, and all guesses with the best first. An attack that comes several times counts by its best."""
    text = truth.ids[truth.is_text]
    if not len(text):
        raise InputError("the sample of the text holds no token to attack; raise --tokens")
    shares, guesses = dict[str, float](), []
    for name, guess in attacks:
        if name not in shares:
            log.info("Tried: %s", name)
        guesses.append(guess)
        shares[name] = max(shares.get(name, 0.0), truth.share(guess))
    found = {
        "unit": "tokens",
        "tokens": len(text),
        "strongest": max(shares, key=shares.__getitem__),
        "attacks": shares,
        "recovered": max(shares.values()),
        "tokens_recovered": max(shares.values()),
        "blind_guess": float(np.bincount(text).max() / len(text)),
        "samples": [],
    }
    return found, sorted(guesses, key=truth.share, reverse=True)


def samples(truth: Truth, guess: np.ndarray, decode: Callable[[list[int]], str]) -> list[dict[str, str]]:
    """The starts of the first few texts."""
    texts = np.split(np.arange(len(truth.ids)), np.flatnonzero(truth.places == 0))
    shown = [at[truth.is_text[at]][:_SHOWN_TOKENS] for at in texts if truth.is_text[at].any()][:_SHOWN_TEXTS]
    return [{"original": decode(truth.ids[at].tolist()), "recovered": decode(guess[at].tolist())} for at in shown]

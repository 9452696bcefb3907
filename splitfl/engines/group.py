"""The processes that a framework's launcher has started for one party, and that framework's collectives."""

import importlib
import os
from typing import Protocol

import numpy as np

from splitfl.job.schema import PartyConfig

LAUNCHERS = {"torch": "torchrun", "mindspore": "msrun"}


class Group(Protocol):
    """Every rank makes the same calls in the same order, with int32 vectors of the same length."""

    rank: int
    size: int

    def broadcast(self, words: np.ndarray) -> np.ndarray:
        """Rank 0's."""

    def scatter(self, words: np.ndarray | None, length: int) -> np.ndarray:
        """This rank's row of rank 0's (ranks, length)."""

    def all_gather(self, words: np.ndarray) -> np.ndarray:
        """As (ranks, words)."""

    def leave(self) -> None: ...


def launching_engine() -> str | None:
    """The engine whose launcher has started this process."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torch"
    return "mindspore" if "MS_ROLE" in os.environ else None


def join_group(name: str, local: PartyConfig, patience: float) -> Group:
    """A collective fails once it has waited `patience` seconds."""
    return importlib.import_module(f"splitfl.engines.{local.engine}").join_group(name, local, patience)

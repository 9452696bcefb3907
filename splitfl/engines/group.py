"""The processes that a framework's launcher has started for one party, and that framework's collectives."""

import importlib
import os
import sys
from typing import Protocol

import numpy as np

from splitfl.core.errors import InputError
from splitfl.job.schema import PartyConfig

LAUNCHERS = {"torch": "torchrun", "mindspore": "msrun"}
_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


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

    def gather(self, words: np.ndarray) -> np.ndarray:
        """As (ranks, words) at rank 0, and with no rows at the others."""

    def leave(self) -> None: ...


def launching_engine() -> str | None:
    """The engine whose launcher has started this process."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torch"
    return "mindspore" if "MS_ROLE" in os.environ else None


def join_group(name: str, local: PartyConfig, patience: float) -> Group:
    """A collective fails once it has waited `patience` seconds."""
    if _is_on_one_node():
        _keep_to_loopback()
    else:
        require_open_network(name, local)
    return importlib.import_module(f"splitfl.engines.{local.engine}").join_group(name, local, patience)


def require_open_network(name: str, local: PartyConfig) -> None:
    if not local.allow_plaintext:
        raise InputError(
            f"the {name}'s ranks are set up for several nodes, between which traffic is neither authenticated nor"
            f" encrypted; set parties.{name}.allow_plaintext=true on a network that you trust"
        )


def _is_on_one_node() -> bool:
    """msrun does not tell a rank how many nodes there are. Its scheduler listens at the address that it is given."""
    if launching_engine() == "torch":
        return os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]
    return os.environ.get("MS_SCHED_HOST", "127.0.0.1").startswith(("127.", "::1"))


def _keep_to_loopback() -> None:
    """Whatever a cluster's image has set for jobs on several nodes."""
    os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK_INTERFACE
    os.environ["NCCL_SOCKET_IFNAME"] = f"={_LOOPBACK_INTERFACE}"
    os.environ["MS_WORKER_IP"] = os.environ.get("MS_SCHED_HOST", "127.0.0.1")
    for address in ("NCCL_COMM_ID", "NCCL_RAS_ADDR"):
        os.environ.pop(address, None)

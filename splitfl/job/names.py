"""The names that a job's processes can have. `splitfl.job.topology` says which of them a given job has."""

import functools
import re
import zlib
from typing import Final, Literal

Role = Literal["embedding", "backbone", "head", "scheduler"]

EMBEDDING: Final = "embedding"
BACKBONE: Final = "backbone"
HEAD: Final = "head"
SCHEDULER: Final = "scheduler"

OWNER, PROVIDER, COORDINATOR = "owner", "provider", "coordinator"

PARTY_ROLES: tuple[Role, ...] = (EMBEDDING, BACKBONE, HEAD)

# An owner's name is also that of its site, and begins those of its parties, their folders and their certificates.
OWNER_NAME = r"[a-z0-9][a-z0-9_-]{0,39}"

_NAMES: dict[Role, str] = {
    EMBEDDING: rf"({OWNER_NAME}-)?{EMBEDDING}",
    BACKBONE: rf"{BACKBONE}(-[1-9]\d?)?",
    HEAD: rf"({OWNER_NAME}-)?{HEAD}",
    SCHEDULER: SCHEDULER,
}
_PORTS = {SCHEDULER: 7400, BACKBONE: 7401, EMBEDDING: 7402}
_CHAIN_PORTS, _OWNER_PORTS = 7420, range(7500, 8000)


@functools.lru_cache(maxsize=4096)
def role_of(name: str) -> Role | None:
    """None if no job has a process of that name."""
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(pattern, name, re.ASCII)), None)


# Before the name of a figure that a function of the user's has chosen.
OWN_FIGURE = "own."


def owner_of(name: str) -> str | None:
    """The owner that a process is named after, if any."""
    return (name.rpartition("-")[0] or None) if role_of(name) in (EMBEDDING, HEAD) else None


def default_port(name: str) -> int:
    """The first backbone of a chain has a single backbone's port, so that an owner with another job is told so."""
    if owner := owner_of(name):  # So that several owners' embeddings can listen on one machine.
        return _OWNER_PORTS[zlib.crc32(owner.encode()) % len(_OWNER_PORTS)]
    role, number = str(role_of(name)), name.partition("-")[2]
    return _CHAIN_PORTS + int(number) if role == BACKBONE and number not in ("", "1") else _PORTS[role]

"""The protocol's one version. Processes of different versions refuse each other."""

from collections.abc import Iterable
from typing import Any

PROTOCOL = 2
_KEY = "splitfl-protocol"
# It goes with each request to the provider's service, with each of its answers, and with each refusal of a link.
METADATA = ((_KEY, str(PROTOCOL)),)


def stated_in(metadata: Iterable[Any] | None) -> str:
    """Version 1 states none."""
    return str(dict(metadata or ()).get(_KEY, 1))


def mismatch(us: str, them: str, theirs: int | str) -> str | None:
    if str(theirs) == str(PROTOCOL):
        return None
    return (
        f"{them} speaks protocol version {theirs!s:.20}, and {us} version {PROTOCOL};"
        " install the same release of splitfl at every site"
    )

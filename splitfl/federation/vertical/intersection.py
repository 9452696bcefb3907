"""Private set intersection by ECDH, between a leader and each of its partners. It is safe among those who follow it.

In each round, both sides send some of their ids under their own secret. The partner returns the leader's under both
secrets, and the leader puts the partner's under both. It compares the two, and tells each partner which of that
partner's ids all owners have.
"""

import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from splitfl.core.errors import ProtocolError
from splitfl.federation.vertical.blinding import POINT_BYTES, TAG_BYTES, Blinder
from splitfl.privacy.secret import Secret

IDS_A_ROUND = 8192
_FLAGS_A_MESSAGE = 1 << 22
_LINE_SECONDS = 10.0

log = logging.getLogger(__name__)


class Channel(Protocol):
    def send(self, peer: str, data: bytes) -> None: ...

    def receive(self, peer: str) -> bytes: ...


def lead(channel: Channel, ids: Sequence[str], counts: Mapping[str, int]) -> np.ndarray:
    """Which of `ids` every partner has. `counts` says how many ids each has."""
    longest = max([len(ids), *counts.values()])
    blinder, longest, shown_at = Blinder(), max([len(ids), *counts.values()]), time.monotonic()
    ours, theirs = ({peer: bytearray() for peer in counts} for _ in range(2))
    for start in range(0, longest if counts else 0, IDS_A_ROUND):
        peers = [peer for peer, count in counts.items() if start < max(count, len(ids))]
        blinded = blinder.blind(ids[start : start + IDS_A_ROUND])
        for peer in peers:
            channel.send(peer, blinded)
        for peer in peers:
            theirs[peer] += _tags(channel, peer, blinder, _in_round(counts[peer], start))
        for peer in peers:
            ours[peer] += _receive(channel, peer, _in_round(len(ids), start) * TAG_BYTES)
        if time.monotonic() - shown_at > _LINE_SECONDS and start + IDS_A_ROUND < longest:
            shown_at = time.monotonic()
            log.info("Intersecting the ids: %d%% of %s", 100 * (start + IDS_A_ROUND) // longest, f"{longest:,}")
    shared = np.ones(len(ids), bool)
    for peer in counts:
        shared &= np.isin(_as_tags(ours[peer]), _as_tags(theirs[peer]))
    for peer in counts:
        send_flags(channel, peer, np.isin(_as_tags(theirs[peer]), _as_tags(ours[peer])[shared]))
    return shared


def follow(channel: Channel, ids: Sequence[str], leader: str, count: int) -> np.ndarray:
    """Which of `ids` every owner has. The leader has `count`."""
    # In a secret order, or the places of the shared ids would tell the leader where the others lie.
    blinder, order = Blinder(), np.argsort(Secret().uniform((len(ids),)))
    for start in range(0, max(count, len(ids)), IDS_A_ROUND):
        channel.send(leader, blinder.blind([ids[row] for row in order[start : start + IDS_A_ROUND]]))
        channel.send(leader, _tags(channel, leader, blinder, _in_round(count, start)))
    shared = np.empty(len(ids), bool)
    shared[order] = receive_flags(channel, leader, len(ids))
    return shared


def send_flags(channel: Channel, peer: str, flags: np.ndarray) -> None:
    for start in range(0, len(flags), _FLAGS_A_MESSAGE):
        channel.send(peer, np.packbits(flags[start : start + _FLAGS_A_MESSAGE]).tobytes())


def receive_flags(channel: Channel, peer: str, count: int) -> np.ndarray:
    edges = itertools.pairwise([*range(0, count, _FLAGS_A_MESSAGE), count])
    data = b"".join(_receive(channel, peer, -((start - stop) // 8)) for start, stop in edges)
    return np.unpackbits(np.frombuffer(data, np.uint8), count=count).astype(bool)


def _in_round(count: int, start: int) -> int:
    return min(IDS_A_ROUND, max(0, count - start))


def _tags(channel: Channel, peer: str, blinder: Blinder, count: int) -> bytes:
    try:
        return blinder.tags(_receive(channel, peer, count * POINT_BYTES))
    except ValueError:
        raise ProtocolError(peer, "a blinded id that is no point of the group") from None


def _receive(channel: Channel, peer: str, size: int) -> bytes:
    data = channel.receive(peer)
    if len(data) != size:
        raise ProtocolError(peer, f"{len(data):,} bytes of an intersection, in place of {size:,}")
    return data


def _as_tags(data: bytearray) -> np.ndarray:
    return np.frombuffer(data, f"S{TAG_BYTES}")

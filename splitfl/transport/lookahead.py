"""Decodes a peer's next message on another thread, while the party computes with the one before."""

import itertools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from splitfl.core.errors import ProtocolError
from splitfl.core.stopwatch import Stopwatch
from splitfl.core.tensors import Layout, Tensors
from splitfl.transport.wire import chunks, frames
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.chunks import Coding
from splitfl.transport.wire.frames import Chunk

# A message may be this many times as large as the last one that was accepted, as a batch of longer rows is.
_GROWTH = 2


class _Started(NamedTuple):
    header: pb.Frame
    coding: Coding
    tensors: Future[Tensors | None]


class Lookahead:
    """It accepts nothing. A message is checked as ever once it is taken, and is decoded then if this has not."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch, self._thread = stopwatch, ThreadPoolExecutor(1, "decoder")
        # By peer and body.
        self._expected: dict[tuple[str, str], tuple[int, Coding]] = {}
        self._started: dict[str, _Started] = {}

    def expect_more(self, peer: str, body: str, layout: Layout, coding: Coding) -> None:
        self._expected[peer, body] = _GROWTH * sum(kind.size for kind in layout.values()), coding

    def start(self, peer: str, unread: Iterable[tuple[pb.Frame, Chunk]]) -> None:
        header, _ = next(unread := iter(unread), (None, None))
        if header is None or peer in self._started or (peer, frames.kind(header)) not in self._expected:
            return
        limit, coding = self._expected[peer, frames.kind(header)]
        rest = [chunk for _, chunk in itertools.takewhile(lambda one: frames.kind(one[0]) == "chunk", unread)]
        if rest:
            decoding = self._thread.submit(self._decode, peer, header, rest, limit, coding)
            self._started[peer] = _Started(header, coding, decoding)

    def take(self, peer: str, header: pb.Frame, coding: Coding) -> Tensors | None:
        started = self._started.pop(peer, None)
        return started.tensors.result() if started and started.header is header and started.coding == coding else None

    def _decode(self, peer: str, header: pb.Frame, rest: list[Chunk], limit: int, coding: Coding) -> Tensors | None:
        """None if the message is not whole yet, or is faulty."""
        body, data = frames.kind(header), iter(rest)
        head = getattr(header, body)
        try:
            with self._stopwatch.span("codec", f"decode {body} {header.micro_batch}", "decoding"):
                packed = chunks.assemble(head, chunks.within(head, limit, peer), coding, lambda: next(data, b""), peer)
                return chunks.unpack(packed, coding, peer)
        except ProtocolError:
            return None

"""What the two transports share: a link to one peer, and the endpoint at which a process's links meet."""

import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

from splitfl.core import prometheus
from splitfl.job.topology import Topology
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.frames import PING, PONG

# What a peer can make a process hold unread. Past it, the link stops reading and flow control holds the peer back.
MAX_UNREAD_BYTES = 64 << 20
# Past this many messages more than the micro-batches in flight, the peer is not reading what it asks for.
MAX_BACKLOG = 256
_FRAME_OVERHEAD = 1024


class Link:
    """One connection. Sending never blocks: the protocol bounds what is in flight."""

    def __init__(self, peer: str, instance: int = 0) -> None:
        self.peer = peer
        self.instance = instance
        self.closed = False
        self.gone = threading.Event()
        self.answered = threading.Event()
        # The shortest that a ping has taken.
        self.round_trip: float | None = None
        self._pinged = 0.0
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._unread = 0
        self._room = threading.Condition()

    def send(self, frames: Iterable[bytes]) -> None:
        """`frames` is consumed on the transport's thread, so a generator's encoding overlaps compute."""
        self._outbox.put(frames)

    def ping(self) -> None:
        self.answered.clear()
        self._pinged = time.monotonic()
        self.send([PING])

    def note_answer(self) -> None:
        self.round_trip = min(time.monotonic() - self._pinged, self.round_trip or math.inf)
        self.answered.set()

    @property
    def backlog(self) -> int:
        """Messages that the transport has not yet taken."""
        return self._outbox.qsize()

    def outgoing(self) -> Iterator[bytes]:
        while (frames := self._outbox.get()) is not None:
            yield from frames

    def close(self) -> None:
        """Ends the stream after what has been sent so far."""
        self._outbox.put(None)
        with self._room:
            self.closed = True
            self._room.notify_all()

    def reserve(self, size: int) -> bool:
        """Waits for room for an incoming frame. False once the link is closed."""
        with self._room:
            self._room.wait_for(lambda: self._unread < MAX_UNREAD_BYTES or self.closed)
            self._unread += size + _FRAME_OVERHEAD
            return not self.closed

    def release(self, size: int) -> None:
        with self._room:
            self._unread -= size + _FRAME_OVERHEAD
            self._room.notify_all()


class Event(NamedTuple):
    kind: Literal["up", "frame", "down"]
    link: Link
    data: bytes = b""
    arrived: float = 0.0


class Trouble(NamedTuple):
    reason: str
    # The peer is there, and trying again will not help until one side is changed.
    refusal: bool
    # The two have different jobs, so waiting for other peers is no use either.
    fatal: bool = False


class Endpoint:
    """A transport's threads report here, and the process's own thread reads `events`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.links: dict[str, Link] = {}
        # Why the last attempt to reach a peer failed.
        self.trouble: dict[str, Trouble] = {}
        self.ever_linked = False
        # Kept up to date by the process's own thread, for whoever asks.
        self.status = pb.Status(role=name, activity="starting")
        self._lock = threading.RLock()

    def publish(self, peers: Iterable[str]) -> None:
        """Has Prometheus read the status and the links."""
        status, links = self.status, self.links
        prometheus.STEP.labels(self.name).set_function(lambda: status.step)
        prometheus.PLANNED_STEPS.labels(self.name).set_function(lambda: status.total_steps)
        prometheus.CHECKPOINT_STEP.labels(self.name).set_function(lambda: status.checkpoint)
        for peer in peers:
            prometheus.LINK_UP.labels(self.name, peer).set_function(functools.partial(links.__contains__, peer))

    def admit(self, link: Link, patience: float) -> bool:
        """Attaches a caller's link, unless another process holds its name and is alive.

        A holder that has died unnoticed loses its link within `patience` seconds.
        """
        holder = self.links.get(link.peer)
        if holder and holder.instance != link.instance:
            holder.ping()
            deadline = time.monotonic() + patience
            while not (holder.gone.wait(0.05) or holder.answered.is_set() or time.monotonic() > deadline):
                pass
        with self._lock:
            holder = self.links.get(link.peer)
            if holder and holder.instance != link.instance:
                return False
            self.attach(link)
            return True

    def attach(self, link: Link) -> None:
        with self._lock:
            if old := self.links.get(link.peer):
                self.detach(old)
            self.links[link.peer] = link
            self.ever_linked = True
            self.trouble.pop(link.peer, None)
            self.events.put(Event("up", link))

    def carry(self, link: Link, incoming: Iterable[bytes]) -> None:
        """Delivers a link's frames until it ends."""
        try:
            for data in incoming:
                if data == PONG:
                    link.note_answer()
                elif data == PING:
                    if link.backlog < MAX_BACKLOG:
                        link.send([PONG])
                elif link.reserve(len(data)):
                    self.events.put(Event("frame", link, data, time.time()))
        finally:
            self.detach(link)

    def detach(self, link: Link) -> None:
        with self._lock:
            if self.links.get(link.peer) is link:
                del self.links[link.peer]
                self.events.put(Event("down", link))
        link.close()
        link.gone.set()

    def hang_up(self, patience: float = 3.0) -> None:
        """Closes every link, and gives what was sent on it time to arrive."""
        with self._lock:
            links = list(self.links.values())
        for link in links:
            link.close()
        for link in links:
            link.gone.wait(patience)


# Opens a process's endpoint, and keeps its links up until the context ends.
Network = Callable[[str, Topology], AbstractContextManager[Endpoint]]

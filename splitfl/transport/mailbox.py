"""A process's blocking view of its links: send, receive, and an exception when the quorum is over."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from splitfl.core.control import SITE_LOGGER
from splitfl.core.errors import InputError, PeerError, ProtocolError, RunError
from splitfl.core.stopwatch import Stopwatch
from splitfl.core.tensors import Layout, Tensors
from splitfl.job.names import SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology
from splitfl.transport.deadlock import DeadlockDetector
from splitfl.transport.link import MAX_BACKLOG, Endpoint, Link
from splitfl.transport.lookahead import Lookahead
from splitfl.transport.wire import chunks, frames
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.chunks import Coding

_POLL_SECONDS = 0.1
_MAX_REASON = 1000
_RAW = Coding()
# After this long, a process says whom it waits for.
_NOTICE_SECONDS = 5.0

log = logging.getLogger(__name__)
site_log = logging.getLogger(SITE_LOGGER)


class Interrupted(Exception):
    """The quorum is over. All must join a new one."""


class Finished(Exception):
    """The scheduler has ended the run."""

    def __init__(self, step: int, early: bool) -> None:
        self.step = step
        self.early = early


class Abandoned(BaseException):
    """Whoever started this thread has given it up. It must end without another word or write."""


class Delivery(NamedTuple):
    tensors: Tensors
    scale: float
    wants_gradients: bool


class _Received(NamedTuple):
    frame: pb.Frame
    chunk: frames.Chunk
    link: Link
    size: int
    arrived: float


class Mailbox:
    def __init__(
        self, endpoint: Endpoint, config: Config, topology: Topology, abandoned: threading.Event | None = None
    ) -> None:
        self.name, self.topology = endpoint.name, topology
        self.peers = topology.peers(self.name)
        # Zero between quorums.
        self.quorum_id = 0
        self.invitation = 0
        # What the last invitation said of the job's shape.
        self.invited_shape: dict[str, str] = {}
        # Peers whose absence is no news.
        self.expected_absent: set[str] = set()
        self.idle_activity = "waiting for its peers"
        self.received_bytes: dict[str, int] = {}
        self.stopwatch = Stopwatch()
        self._endpoint, self._lookahead = endpoint, Lookahead(self.stopwatch)
        # When the frame that was last taken had arrived.
        self._arrived = 0.0
        self.status = endpoint.status
        self.status.expected[:] = [name for name in topology.nodes if name == self.name or name in self.peers]
        endpoint.publish(self.peers)
        # When the process last looked at its links. None while it is starting.
        self.attended: float | None = None
        # The CPU time that waiting has taken.
        self.polling_seconds = 0.0
        self._abandoned = abandoned or threading.Event()
        self._deadlock = DeadlockDetector(config.timeouts.hang)
        self._wait = config.timeouts.wait
        self._max_backlog = MAX_BACKLOG + config.wire.max_in_flight
        self._notice = ""
        self._links: dict[str, Link] = {}
        self._missing_since = dict.fromkeys(self.peers, time.monotonic())
        self._unread: dict[str, deque[_Received]] = {peer: deque() for peer in self.peers}
        self._departed: set[str] = set()
        # The peers that the run can go on without, and those of them that it does.
        own_site = topology.site_of(self.name)
        self._optional = {
            peer for peer in self.peers if topology.is_optional(peer) and topology.site_of(peer) != own_site
        }
        self._absent, self._needed_since = self._optional, 0.0
        # At the scheduler: what each optional party has last said of its links. And at such a party, what it has said.
        self.presence: dict[str, bool] = {}
        self._stated_presence: tuple[Link, bool] | None = None

    def await_links(self, invited: bool = False) -> None:
        """Leaves the quorum, and waits for a link to every peer that it needs and, if `invited`, for an invitation."""
        self.leave()
        self.status.activity = self.idle_activity
        if not self.invitation:
            self._absent = self._optional
        if self._missing():
            site_log.info("%s: ready, and waiting for: %s", self.name, ", ".join(self._missing()))
        self._deadlock.reset()
        while True:
            self.drain()
            self._state_presence()
            if self._missing():
                self._check_patience()
            elif invited and not self.invitation:
                self._check_deadlock((SCHEDULER,))
            else:
                break
            self.poll()
        self._notice = ""

    def go_without(self, sites: Iterable[str]) -> None:
        """In the quorum that opens next."""
        self.topology = self.topology.without(sites)
        self._absent = self._optional - self.topology.present.keys()
        self._needed_since = time.monotonic() if self._optional else 0.0

    def drain(self) -> None:
        """Handles all the news that there is."""
        while not self._endpoint.events.empty():
            self.poll()

    def is_linked(self, peer: str) -> bool:
        return peer in self._links

    def leave(self) -> None:
        self.quorum_id = 0
        for peer, unread in self._unread.items():
            while unread:
                self._take(peer)

    def send(self, peer: str, **fields: Any) -> None:
        """A frame for a peer that is away is dropped: its absence ends the quorum in any case."""
        if link := self._links.get(peer):
            link.send([frames.encode(quorum_id=self.quorum_id, **fields)])
            self._check_backlog(link)

    def send_tensors(
        self,
        peer: str,
        body: str,
        step: int,
        micro_batch: int,
        tensors: Tensors,
        scale: float = 1.0,
        coding: Coding = _RAW,
        wants_gradients: bool = False,
    ) -> None:
        stamp = {"quorum_id": self.quorum_id, "step": step, "micro_batch": micro_batch}

        def encoded() -> Iterator[bytes]:
            chunks.wait_for(tensors)
            with self.stopwatch.span("codec", f"encode {body} {micro_batch}", f"to the {peer}"):
                packed = chunks.pack(tensors, scale, coding)
            packed.header.wants_gradients = wants_gradients
            yield frames.encode(**stamp, **{body: packed.header})
            for chunk in packed.chunks():
                yield frames.encode_chunk(chunk, **stamp)

        if link := self._links.get(peer):
            link.send(encoded())
            self._check_backlog(link)

    def round_trip(self, peer: str) -> float:
        """The shortest that has been measured, or 0. Each call starts another measurement."""
        link = self._links.get(peer)
        if link:
            link.ping()
        return (link and link.round_trip) or 0.0

    def has_frame(self, peer: str) -> bool:
        self.drain()
        return bool(self._unread[peer])

    def next_body(self, peer: str) -> str:
        """Of a frame that has come, without taking it."""
        return frames.kind(self._unread[peer][0].frame)

    def first_ready(self, *choices: tuple[str, ...]) -> int:
        """The index of the first choice whose peers all have a frame to read."""
        self._attend()
        self._deadlock.reset()
        began = time.time()
        while True:
            ready = next((i for i, peers in enumerate(choices) if all(self._unread[peer] for peer in peers)), None)
            if ready is not None and (ready == 0 or self._endpoint.events.empty()):
                late = [peer for peer in choices[ready] if self._unread[peer][0].arrived > began]
                if late and self.name != SCHEDULER:
                    self.stopwatch.add("waiting", f"wait for the {late[-1]}", "work", began, time.time())
                return ready
            self.poll()
            self._check_deadlock(sum(choices, ()))

    def next_frame(self, peer: str) -> pb.Frame:
        self.first_ready((peer,))
        return self._take(peer)

    def receive(self, peer: str, body: str, step: int, micro_batch: int = 0) -> Any:
        """The body of the peer's next frame, which must be the one named."""
        return getattr(frames.expect(self.next_frame(peer), peer, body, step, micro_batch), body)

    def receive_tensors(
        self, peer: str, body: str, step: int, micro_batch: int, expected: Layout | int, coding: Coding = _RAW
    ) -> Delivery:
        """`expected` is the tensors, or if they cannot be known, the most bytes that they may take."""

        def next_chunk() -> frames.Chunk:
            self.first_ready((peer,))
            chunk = self._unread[peer][0].chunk
            frames.expect(self._take(peer), peer, "chunk", step, micro_batch)
            self.received_bytes[peer] = self.received_bytes.get(peer, 0) + len(chunk)
            return chunk

        header = frames.expect(self.next_frame(peer), peer, body, step, micro_batch)
        head = getattr(header, body)
        layout = chunks.within(head, expected, peer) if isinstance(expected, int) else expected
        began, packed = self._arrived, chunks.assemble(head, layout, coding, next_chunk, peer)
        self.stopwatch.add("transfer", f"{body} {micro_batch}", f"from the {peer}", began, self._arrived)
        with self.stopwatch.span("codec", f"decode {body} {micro_batch}"):
            tensors = self._lookahead.take(peer, header, coding) or chunks.unpack(packed, coding, peer)
        if coding.name != _RAW.name:
            self._lookahead.expect_more(peer, body, layout, coding)
            self.drain()
            for other, unread in self._unread.items():
                self._lookahead.start(other, ((received.frame, received.chunk) for received in unread))
        return Delivery(tensors, head.scale, head.wants_gradients)

    def announce_end(self, patience: float, until_answered: bool, only: Collection[str] = (), **fields: Any) -> None:
        """Sends a last frame to each peer, or `only` to some, and waits up to `patience` seconds for absent ones."""
        self.leave()
        peers = set(only or self.peers)
        deadline = time.monotonic() + patience
        told: dict[str, Link] = {}
        while True:
            for peer, link in self._links.items():
                if peer in peers and told.get(peer) is not link:
                    told[peer] = link
                    self.send(peer, **fields)
            done = self._departed | (set() if until_answered else set(told))
            done |= self._absent - self._links.keys()
            if done >= peers or (time.monotonic() >= deadline and self._endpoint.events.empty()):
                return
            try:
                self.poll()
            except (PeerError, RunError, Finished):
                continue

    def _take(self, peer: str) -> pb.Frame:
        frame, _, link, size, self._arrived = self._unread[peer].popleft()
        link.release(size)
        return frame

    def _attend(self) -> None:
        if self._abandoned.is_set():
            raise Abandoned
        self.attended = time.monotonic()

    def _check_deadlock(self, awaited: tuple[str, ...]) -> None:
        if self.name == SCHEDULER:
            if verdict := self._deadlock.verdict(tuple(peer for peer in self.peers if peer not in self._absent)):
                raise RunError(verdict, public=True)
        elif report := self._deadlock.report(awaited):
            self.send(SCHEDULER, waiting=report)

    def poll(self) -> None:
        """Handles one event from the transport, if one comes soon."""
        self._attend()
        began = time.thread_time()
        try:
            kind, link, data, arrived = self._endpoint.events.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            self.polling_seconds += time.thread_time() - began
            return
        if kind == "up":
            site_log.info("%s: the %s has joined.", self.name, link.peer)
            self._links[link.peer] = link
            self._missing_since.pop(link.peer, None)
            self._departed.discard(link.peer)
        elif kind == "down":
            del self._links[link.peer]
            self._missing_since[link.peer] = time.monotonic()
            self.presence.pop(link.peer, None)
            if link.peer == SCHEDULER:
                self.invitation = 0
            # A party that said goodbye has only heard of the end first.
            expected = link.peer in self._departed and SCHEDULER not in (self.name, link.peer)
            if self.quorum_id and not expected and link.peer not in self._absent:
                raise Interrupted(f"the {self.name} lost its link to the {link.peer}")
        elif self._links.get(link.peer) is link:
            self._sort(_Received(*frames.decode_with_chunk(data, link.peer), link, len(data), arrived))

    def _check_backlog(self, link: Link) -> None:
        if link.backlog > self._max_backlog and self.quorum_id:
            raise RunError(f"the {link.peer} has left {link.backlog} messages from the {self.name} unread", public=True)

    def _sort(self, received: _Received) -> None:
        frame, _, link, size, _ = received
        peer, body = link.peer, frames.kind(frame)
        if body == "waiting":
            link.release(size)
            self._deadlock.note(peer, frame.waiting)
            return
        self._deadlock.reset()
        current = self.quorum_id != 0 and frame.quorum_id == self.quorum_id
        if current and body not in ("abort", "invite", "finish", "bye", "broken", "presence"):
            self._unread[peer].append(received)
            return
        link.release(size)
        if body == "abort":
            self._departed.add(peer)
            if peer not in self._optional:
                raise PeerError(frame.abort.reason[:_MAX_REASON], 2 if frame.abort.status == 2 else 1)
            log.warning("The %s has left the run: %s", peer, frame.abort.reason[:_MAX_REASON])
        if body in ("presence", "abort") and peer in self._optional:
            self.presence[peer] = frame.presence
            if not frame.presence and self.quorum_id and peer not in self._absent:
                raise Interrupted(f"the {peer} has {'failed' if body == 'abort' else 'lost a link'}")
        elif body == "bye":
            self._departed.add(peer)
        elif body == "finish" and peer == SCHEDULER:
            raise Finished(frame.step, frame.finish.early)
        elif body == "invite" and peer == SCHEDULER:
            self.invitation, self.invited_shape = frame.quorum_id, dict(frame.invite.shape)
            absent = set(frame.invite.absent)
            if absent and (self.topology.site_of(self.name) in absent or not self.topology.may_go_without(absent)):
                raise ProtocolError(peer, "a quorum without owners that this job needs")
            self.go_without(absent)
            if self.quorum_id:
                raise Interrupted("the scheduler began a new quorum")
        elif body == "broken" and current:
            raise Interrupted(frame.broken.reason[:_MAX_REASON])

    def _missing(self) -> list[str]:
        return [peer for peer in self._missing_since if peer not in self._absent]

    def _state_presence(self) -> None:
        link = self._links.get(SCHEDULER)
        if link and self.topology.is_optional(self.name):
            if self._stated_presence != (link, not self._missing_since):
                self.send(SCHEDULER, presence=not self._missing_since)
            self._stated_presence = link, not self._missing_since

    def _check_patience(self) -> None:
        troubles = dict(self._endpoint.trouble)
        if fatal := [trouble.reason for trouble in troubles.values() if trouble.fatal]:
            raise InputError(fatal[0], public=True)
        refusals = [trouble.reason for trouble in troubles.values() if trouble.refusal]
        # Refused by all, this process is the one at fault. Refused by some, it waits for them to be put right.
        if refusals and len(refusals) == len(self.topology.dialled_by(self.name)) and not self._endpoint.ever_linked:
            raise InputError(refusals[0])
        waited = time.monotonic() - max(self._needed_since, min(map(self._missing_since.__getitem__, self._missing())))
        missing = " and ".join(
            f"the {peer}" + (f" ({troubles[peer].reason})" if peer in troubles else "") for peer in self._missing()
        )
        if waited > self._wait:
            # A trouble names this site's addresses and certificate files.
            names, remedy = " and the ".join(self._missing()), "start what is missing, or raise timeouts.wait"
            raise RunError(
                f"the {self.name} waited {self._wait:g} s for {missing}; {remedy}",
                public=f"the {self.name} waited {self._wait:g} s for the {names}; {remedy}",
            )
        if waited > _NOTICE_SECONDS and missing != self._notice and set(self._missing()) - self.expected_absent:
            self._notice = missing
            log.warning("The %s is waiting for %s.", self.name, missing)

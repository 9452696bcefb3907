"""The messages of an intersection, as chunks that the scheduler passes on. So it needs no link of its own."""

from collections import defaultdict, deque
from collections.abc import Collection

from splitfl.core.errors import ProtocolError
from splitfl.job.names import SCHEDULER
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

# Each round waits for the last, so only a party that breaks the protocol gets this far ahead.
_MAX_UNREAD = 8


class RelayedChannel:
    """A party's end. What is for a party that it has a link to goes straight there."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._unread: dict[str, deque[bytes]] = defaultdict(deque)

    def send(self, peer: str, data: bytes) -> None:
        self._mailbox.send(self._way_to(peer), relayed_chunk=pb.Chunk(peer=peer, data=data))

    def receive(self, peer: str) -> bytes:
        while not self._unread[peer]:
            way = self._way_to(peer)
            chunk = self._mailbox.receive(way, "relayed_chunk", 0)
            sender = chunk.peer if way == SCHEDULER else way
            if sender not in self._mailbox.topology.parties or len(self._unread[sender]) >= _MAX_UNREAD:
                raise ProtocolError(way, "a chunk that nobody waits for")
            self._unread[sender].append(chunk.data)
        return self._unread[peer].popleft()

    def _way_to(self, peer: str) -> str:
        return peer if peer in self._mailbox.peers else SCHEDULER


class ChunkRelay(SchedulerExtension):
    """The scheduler's end."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def relay(self, command: str, asked: Collection[str]) -> None:
        """Until the head and each partner have something else to say."""
        mailbox = self._mailbox
        leader, partners = mailbox.topology.routes[0].last, mailbox.topology.partners
        busy = [leader, *partners] if command == "begin" else []
        while busy:
            sender = busy[mailbox.first_ready(*((name,) for name in busy))]
            if mailbox.next_body(sender) != "relayed_chunk":
                busy.remove(sender)
                continue
            chunk = mailbox.receive(sender, "relayed_chunk", 0)
            if chunk.peer not in (partners if sender == leader else (leader,)):
                raise ProtocolError(sender, f"a chunk for {chunk.peer:.80}")
            mailbox.send(chunk.peer, relayed_chunk=pb.Chunk(peer=sender, data=chunk.data))

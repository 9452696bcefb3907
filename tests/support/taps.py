"""Records the bytes that cross the links of a simulated run."""

from splitfl.transport.memory import MemoryNetwork
from splitfl.transport.wire import splitfl_pb2 as pb


class Tap(MemoryNetwork):
    def __init__(self):
        super().__init__()
        self.traffic = []

    def convey(self, sender, receiver, frames):
        for data in frames:
            self.traffic.append((sender, receiver, data))
            yield data

    def sent(self, receiver, sender=None):
        return [data for source, target, data in self.traffic if target == receiver and sender in (None, source)]

    def frames(self, receiver, sender=None):
        return [pb.Frame.FromString(data) for data in self.sent(receiver, sender)]

    def payloads(self, receiver, sender, body):
        """The bytes of each message of tensors, in order."""
        found, current = [], None
        for frame in self.frames(receiver, sender):
            if frame.WhichOneof("body") != "chunk":
                current = bytearray()
                found += [current] if frame.WhichOneof("body") == body else []
            else:
                current += frame.chunk
        return [bytes(payload) for payload in found]

"""Links within one process. They carry the same bytes as gRPC does."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from splitfl.job.topology import Topology
from splitfl.transport.link import Endpoint, Link


class MemoryNetwork:
    def __init__(self) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, name: str, topology: Topology) -> Iterator[Endpoint]:
        endpoint = Endpoint(name)
        with self._lock:
            for peer in self.endpoints.keys() & topology.peers(name):
                self.connect(endpoint, self.endpoints[peer])
            self.endpoints[name] = endpoint
        try:
            yield endpoint
        finally:
            with self._lock:
                del self.endpoints[name]
            endpoint.hang_up()

    def connect(self, first: Endpoint, second: Endpoint) -> None:
        forth, back = Link(second.name), Link(first.name)
        first.attach(forth)
        second.attach(back)
        for receiver, incoming, outgoing in ((second, back, forth), (first, forth, back)):
            frames = self.convey(incoming.peer, receiver.name, outgoing.outgoing())
            threading.Thread(target=receiver.carry, args=(incoming, frames), daemon=True).start()

    def convey(self, sender: str, receiver: str, frames: Iterable[bytes]) -> Iterable[bytes]:
        """What arrives when `frames` is sent. A subclass can watch or disturb the traffic here."""
        return frames

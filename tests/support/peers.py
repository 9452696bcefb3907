"""Endpoints on real gRPC with no model behind them, and a relay to put between them."""

import math
import selectors
import socket
import threading
import time
from contextlib import ExitStack, suppress

from splitfl.job.load import build, flatten, load
from splitfl.job.topology import topology_of
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.provision import provision
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.processes import until


class Peers(ExitStack):
    def __init__(self, addresses):
        super().__init__()
        self.addresses = addresses

    def open(self, role, **settings):
        """The role's endpoint, with a `mailbox` in quorum 1."""
        config = build(self.addresses, {"timeouts.wait": 60}, flatten(settings))
        endpoint = self.enter_context(GrpcNetwork(config)(role, topology_of(config)))
        endpoint.mailbox = Mailbox(endpoint, config, topology_of(config))
        endpoint.mailbox.quorum_id = 1
        return endpoint

    def kits(self, folder):
        """For each role, the settings that give it a kit from a new CA."""
        roles = provision(folder, build(self.addresses), days=1)
        sites = {role: load([folder / role / "site.yaml"]).node(role) for role in roles}
        return {role: {f"parties.{role}.tls": site.tls.model_dump()} for role, site in sites.items()}


def linked(first, second):
    """Waits until both mailboxes know of the link between them."""
    for ours, theirs in ((first, second), (second, first)):
        until(lambda ours=ours, theirs=theirs: theirs.name in ours.links)
        ours.mailbox.drain()


def assert_talking(first, second):
    linked(first, second)
    for sender, receiver in ((first, second), (second, first)):
        sender.mailbox.send(receiver.name, step=7, saved=pb.Saved(digest=sender.name))
        assert receiver.mailbox.receive(sender.name, "saved", 7).digest == sender.name


def address_of(text):
    host, port = text.split(":")
    return host, int(port)


class Relay:
    """Forwards TCP on loopback. As a NAT does, it silently forgets a connection that is idle for `idle` seconds."""

    def __init__(self, target):
        self.connections = self.forgotten = 0
        self.idle = math.inf
        # How long each piece of traffic came after the one before it.
        self.silences = []
        self._target = address_of(target)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self._sockets = [self._server]
        self._epoch = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def forget_all(self):
        self._epoch += 1

    def close(self):
        self.forget_all()
        for one in self._sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._server.accept()
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                self.connections += 1
                threading.Thread(target=self._forward, args=(near, far), daemon=True).start()

    def _forward(self, near, far):
        epoch, last = self._epoch, time.monotonic()
        with selectors.DefaultSelector() as selector, suppress(OSError):
            selector.register(near, selectors.EVENT_READ, far)
            selector.register(far, selectors.EVENT_READ, near)
            while time.monotonic() - last < self.idle:
                for key, _ in selector.select(0.05):
                    if epoch != self._epoch:
                        return
                    if not (data := key.fileobj.recv(1 << 16)):
                        key.data.shutdown(socket.SHUT_WR)
                        return
                    key.data.sendall(data)
                    self.silences.append(time.monotonic() - last)
                    last = time.monotonic()
            self.forgotten += 1

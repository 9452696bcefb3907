"""The way to an address, directly or through a proxy: the same for gRPC and for our own handshakes."""

import re
import socket
from typing import Any, NamedTuple

import grpc

from splitfl.transport.proxy import Proxy

Options = list[tuple[str, Any]]
# It has a dot, which no party's or tenant's own name has, and does not end in a number as an IP address does.
HOST_NAME = r"([a-z0-9][a-z0-9-]{0,62}\.)+[a-z][a-z0-9-]{0,62}"


class Route(NamedTuple):
    address: str
    host: str
    port: int
    proxy: Proxy | None = None

    @property
    def host_name(self) -> str | None:
        """What an ingress routes by. None for an IP address, and for a name without a dot."""
        name = self.host.lower().removesuffix(".")
        return name if re.fullmatch(HOST_NAME, name) else None

    @property
    def silence(self) -> str:
        """What to say if nothing answers."""
        if self.proxy:
            return f"no answer at {self.address} through the proxy {self.proxy.address}"
        return f"no answer at {self.address}"

    def connect(self, seconds: float) -> socket.socket:
        """Raises OSError, or what `Proxy.tunnel` does."""
        if self.proxy:
            return self.proxy.tunnel(self.address, seconds)
        return socket.create_connection((self.host, self.port), seconds)

    def plaintext_channel(self, options: Options) -> grpc.Channel:
        target, tunnel = self._target()
        return grpc.insecure_channel(target, [*options, *tunnel])

    def channel(self, credentials: grpc.ChannelCredentials, name: str, options: Options) -> grpc.Channel:
        """gRPC sends `name` as the TLS server name (SNI), and requires that same name in the peer's certificate."""
        target, tunnel = self._target()
        return grpc.secure_channel(target, credentials, [*options, *tunnel, ("grpc.ssl_target_name_override", name)])

    def _target(self) -> tuple[str, Options]:
        """Given `grpc.http_proxy`, gRPC would read no_proxy by its own rules, and go direct if a login has an @."""
        if not self.proxy:
            return f"dns:///{self.address}", []
        tunnel: Options = [("grpc.http_connect_server", self.address)]
        if self.proxy.authorization:
            tunnel.append(("grpc.http_connect_headers", self.proxy.authorization.replace(": ", ":", 1)))
        return f"dns:///{self.proxy.address}", tunnel

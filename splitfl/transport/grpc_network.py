"""Links over gRPC: one bidirectional stream a pair, dialled again whenever it ends."""

import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc

from splitfl.config.schema import Config
from splitfl.errors import InputError, ProtocolError
from splitfl.roles import Role, callers_of, dialled_by
from splitfl.transport.link import Endpoint, Link
from splitfl.wire import frames
from splitfl.wire import splitfl_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Peer"].full_name
_MAX_CALLS = 32
_REDIAL_SECONDS = 0.2
_OPTIONS = [
    ("grpc.max_receive_message_length", frames.MAX_FRAME_BYTES),
    ("grpc.so_reuseport", 0),  # Or two servers share a port.
    ("grpc.enable_http_proxy", 0),  # Or proxy variables apply, even to loopback.
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits the last one's back-off.
    ("grpc.enable_retries", 0),
]


class GrpcNetwork:
    def __init__(self, config: Config) -> None:
        self._config = config

    @contextmanager
    def __call__(self, role: Role) -> Iterator[Endpoint]:
        endpoint = Endpoint(role)
        hello = frames.encode(
            hello=pb.Hello(protocol=frames.PROTOCOL, role=role, name=role, instance=secrets.randbits(64))
        )
        closing = threading.Event()
        server = self._listen(endpoint, hello) if callers_of(role) else None
        for peer in dialled_by(role):
            threading.Thread(target=self._dial, args=(endpoint, peer, hello, closing), daemon=True).start()
        try:
            yield endpoint
        finally:
            closing.set()
            stopped = server.stop(grace=3.0) if server else None
            endpoint.hang_up()
            if stopped:
                stopped.wait()

    def _listen(self, endpoint: Endpoint, hello: bytes) -> grpc.Server:
        def serve(incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            try:
                link = _greet(next(incoming, b""), callers_of(endpoint.role))
            except ProtocolError as error:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            endpoint.attach(link)
            threading.Thread(target=_carry, args=(endpoint, link, incoming), daemon=True).start()
            yield hello
            yield from link.outgoing()

        address = self._config.site(endpoint.role).listen or self._config.address(endpoint.role)
        server = grpc.server(ThreadPoolExecutor(_MAX_CALLS), options=_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, {"Link": grpc.stream_stream_rpc_method_handler(serve)})]
        )
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            raise InputError(
                f"the {endpoint.role} cannot listen on {address}: the port is busy, or the host is not this machine;"
                f" change parties.{endpoint.role}.address or .listen"
            ) from None
        server.start()
        return server

    def _dial(self, endpoint: Endpoint, peer: Role, hello: bytes, closing: threading.Event) -> None:
        address = self._config.address(peer)
        while not closing.is_set():
            link = Link(peer)
            link.send([hello])
            with grpc.insecure_channel(f"dns:///{address}", _OPTIONS) as channel:
                call: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{SERVICE}/Link")
                incoming = call(link.outgoing())
                try:
                    _greet(next(incoming, b""), (peer,))
                except (grpc.RpcError, ProtocolError):
                    endpoint.trouble[peer] = f"no answer at {address}"
                    link.close()
                else:
                    endpoint.attach(link)
                    _carry(endpoint, link, incoming)
            closing.wait(_REDIAL_SECONDS)


def _greet(data: bytes, allowed: tuple[Role, ...]) -> Link:
    hello = frames.expect(frames.decode(data, "peer"), "peer", "hello", 0).hello
    if hello.protocol != frames.PROTOCOL:
        raise ProtocolError("peer", f"protocol version {hello.protocol} in place of {frames.PROTOCOL}")
    for role in allowed:
        if role == hello.role:
            return Link(role, hello.instance)
    raise ProtocolError("peer", f"the role {hello.role!r:.40} in place of {' or '.join(allowed)}")


def _carry(endpoint: Endpoint, link: Link, incoming: Iterator[bytes]) -> None:
    with suppress(grpc.RpcError):
        endpoint.carry(link, incoming)

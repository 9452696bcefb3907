"""The listening side: callers' links, the status and the standard health check."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from splitfl.core.errors import InputError, ProtocolError
from splitfl.job.names import SCHEDULER
from splitfl.transport import handshake, version
from splitfl.transport.grpc_common import SERVICE, Node, options, ping_interval
from splitfl.transport.link import Endpoint, Link
from splitfl.transport.wire import frames
from splitfl.transport.wire import splitfl_pb2 as pb

# Beyond one for each caller.
SPARE_CALLS = 32

log = logging.getLogger(__name__)


class Listener:
    def __init__(self, node: Node, endpoint: Endpoint) -> None:
        self._node = node
        self._identity = node.identity
        self._endpoint = endpoint
        # A refused caller tries again and again.
        self._warn_once = functools.lru_cache(maxsize=64)(log.warning)

    def start(self) -> grpc.Server:
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Link": grpc.stream_stream_rpc_method_handler(self._link),
            "GetStatus": grpc.unary_unary_rpc_method_handler(self._status),
        }
        name = self._endpoint.name
        server = healthy_server(self._node.liveness, SPARE_CALLS + len(self._node.callers))
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        address = self._node.address
        return start(server, self._identity.bind, address, f"the {name}", f"parties.{name}.address or .listen")

    def _link(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        liveness = self._node.liveness
        try:
            with expecting_hello(context, liveness):
                theirs = handshake.read(next(incoming, b""))
            if conflict := handshake.conflict(self._node.hello, theirs):
                self._refuse(context, "a caller", conflict, grpc.StatusCode.FAILED_PRECONDITION)
            handshake.check_name(theirs, self._node.callers)
            link = Link(theirs.name, theirs.instance)
        except ProtocolError as error:
            self._refuse(context, "a caller", str(error))
        except grpc.RpcError:
            return
        holders = [link.peer, *self._node.may_schedule] if link.peer == SCHEDULER else [link.peer]
        if objection := self._identity.objection(context, holders):
            self._refuse(context, f"a would-be {link.peer}", objection)
        if not self._endpoint.admit(link, patience=liveness + 2 * ping_interval(liveness)):
            self._refuse(context, f"a second {link.peer}", f"another {link.peer} is connected, and is alive")
        threading.Thread(target=self._carry, args=(link, incoming), daemon=True).start()
        yield frames.encode(hello=self._node.hello)
        yield from link.outgoing()

    def _carry(self, link: Link, incoming: Iterator[bytes]) -> None:
        with suppress(grpc.RpcError):
            self._endpoint.carry(link, incoming)

    def _status(self, _: bytes, context: grpc.ServicerContext) -> bytes:
        if objection := self._identity.objection(context, self._node.observers or self._node.callers):
            self._refuse(context, "a request for its status", objection)
        status = pb.Status(linked=list(self._endpoint.links))
        status.MergeFrom(self._endpoint.status)
        return status.SerializeToString()

    def _refuse(
        self,
        context: grpc.ServicerContext,
        whom: str,
        reason: str,
        code: grpc.StatusCode = grpc.StatusCode.PERMISSION_DENIED,
    ) -> NoReturn:
        self._warn_once(f"The {self._endpoint.name} refused {whom}: {reason}.")
        context.set_trailing_metadata(version.METADATA)
        context.abort(code, reason)


@contextmanager
def expecting_hello(context: grpc.ServicerContext, liveness: float) -> Iterator[None]:
    """Ends a call that stays silent."""
    silence = threading.Timer(liveness, context.cancel)
    silence.daemon = True
    silence.start()
    try:
        yield
    finally:
        silence.cancel()


def start_health(liveness: float, name: str, address: str) -> grpc.Server:
    """The health check alone, in plaintext, for probes that cannot show a certificate."""
    server = healthy_server(liveness, SPARE_CALLS)
    return start(server, lambda *_: server.add_insecure_port(address), address, f"the {name}", f"parties.{name}.health")


def healthy_server(liveness: float, calls: int) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(calls), options=options(liveness), maximum_concurrent_rpcs=calls)
    servicer = health.HealthServicer()
    servicer.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    return server


def start(
    server: grpc.Server, bind: Callable[[grpc.Server, str], object], address: str, who: str, key: str
) -> grpc.Server:
    listen(server, bind, address, who, key)
    server.start()
    return server


def listen(server: grpc.Server, bind: Callable[[grpc.Server, str], object], address: str, who: str, key: str) -> None:
    try:
        bind(server, address)
    except RuntimeError:
        raise InputError(
            f"{who} cannot listen on {address}: the port is busy, or the host is not this machine; change {key}"
        ) from None

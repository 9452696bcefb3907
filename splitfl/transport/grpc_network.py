"""Links over gRPC: one bidirectional stream a pair, dialled again whenever it ends."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import grpc

from splitfl.core import prometheus
from splitfl.core.errors import InputError, ProtocolError, RunError, Unreachable
from splitfl.job.fingerprint import job_fingerprint, topology_fingerprint
from splitfl.job.names import PROVIDER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology
from splitfl.transport import attested, handshake
from splitfl.transport.grpc_common import SERVICE, Gateway, Node, options
from splitfl.transport.grpc_server import Listener, start_health
from splitfl.transport.link import Endpoint, Link, Trouble
from splitfl.transport.provider_client import ProviderClient
from splitfl.transport.proxy import ProxyRefusal
from splitfl.transport.security import Identity
from splitfl.transport.wire import frames
from splitfl.transport.wire import splitfl_pb2 as pb

# A peer that refuses, and a proxy, which many share, are asked less often.
_REDIAL_SECONDS, _SLOW_REDIAL_SECONDS = 0.2, 1.0
_STATUS_SECONDS = 10.0


class GrpcNetwork:
    def __init__(self, config: Config, serves: bool = False, run: Path | None = None) -> None:
        """A backbone that `serves` its checkpoints, and so changes nothing, takes a scheduler from any owner.

        The folder of the `run` has the key of a job at an attested provider.
        """
        self._config, self._serves, self._run = config, serves, run

    def __call__(self, name: str, topology: Topology) -> AbstractContextManager[Endpoint]:
        config, callers = self._config, topology.callers_of(name)
        attested.require_service(config, self._run)
        hosted = [peer for peer in topology.dialled_by(name) if config.provider and topology.site_of(peer) == PROVIDER]
        if config.provider and not config.provider.job:
            raise InputError("provider.job is not set; start this job with splitfl launch, which submits it")
        gateways = {peer: ProviderClient.of(config, self._run).gateway(peer, topology.owners) for peer in hosted}
        dialled = {peer: config.address(peer) for peer in topology.dialled_by(name) if peer not in hosted}
        for peer, address in dialled.items():
            if twins := [other for other in dialled if other != peer and dialled[other] == address]:
                raise InputError(
                    f"the {peer} and the {twins[0]} both have the address {address}; set parties.{twins[0]}.address"
                )
        dialled |= dict.fromkeys(hosted, config.provider.address) if config.provider else {}
        hello = handshake.hello(name, topology.role_of(name), topology_fingerprint(job_fingerprint(config)))
        address, identity = config.bound_address(name) if callers else "", Identity.of(config, name)
        takes_any_scheduler = self._serves and topology.site_of(name) == PROVIDER
        local, liveness = config.node(name), config.timeouts.liveness
        return connected(
            Node(
                hello,
                identity,
                address,
                callers,
                dialled,
                liveness,
                local.health,
                topology.nodes,
                gateways,
                local.metrics,
                tuple(topology.remote_heads) if takes_any_scheduler else (),
            )
        )

    def status(self, asker: str, peer: str, address: str) -> pb.Status:
        """The job may be a site's file alone, which has no topology. It has the kits of that site's processes."""
        config, theirs = self._config, self._config.node(peer)
        identity = Identity(
            asker,
            config.node(asker),
            config.certificate_name,
            neighbours=[peer] if theirs.tls else [],
            via_proxy=[peer] if theirs.via_proxy else [],
        )
        identity.check_address(address)
        with identity.channel(peer, address, options(self._config.timeouts.liveness)) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, pb.Status] = channel.unary_unary(
                f"/{SERVICE}/GetStatus", response_deserializer=pb.Status.FromString
            )
            try:
                return call(b"", timeout=_STATUS_SECONDS)
            except grpc.RpcError as error:
                raise RunError(f"cannot ask the {peer}: {identity.diagnose(peer, address, error).reason}") from None


@contextmanager
def connected(node: Node) -> Iterator[Endpoint]:
    name, endpoint = node.hello.name, Endpoint(node.hello.name)
    direct = [address for peer, address in node.dialled.items() if peer not in node.gateways]
    for address in [*direct, *([node.address] if node.callers else [])]:
        node.identity.check_address(address)
    closing = threading.Event()
    servers: list[grpc.Server] = []
    try:
        if node.health:
            servers.append(start_health(node.liveness, name, node.health))
        if node.callers:
            servers.append(Listener(node, endpoint).start())
        for peer in node.dialled:
            threading.Thread(target=_dial, args=(node, endpoint, peer, closing), daemon=True).start()
        with prometheus.serving(node.metrics, f"parties.{name}.metrics"):
            yield endpoint
    finally:
        closing.set()
        stopped = [server.stop(grace=3.0) for server in servers]
        endpoint.hang_up()
        for event in stopped:
            event.wait()


def _dial(node: Node, endpoint: Endpoint, peer: str, closing: threading.Event) -> None:
    last, identity = None, node.gateways.get(peer, Gateway(node.identity)).identity
    while not closing.is_set():
        trouble = _hold_link(node, endpoint, peer)
        if trouble:
            # A peer that is just starting or ending can look like one that refuses, but not twice running.
            endpoint.trouble[peer] = trouble._replace(refusal=trouble.refusal and trouble == last)
            if trouble.fatal:
                return
        is_refused = trouble and trouble.refusal and trouble == last
        has_proxy = trouble and identity.route(peer, node.dialled[peer]).proxy
        closing.wait(_SLOW_REDIAL_SECONDS if is_refused or has_proxy else _REDIAL_SECONDS)
        last = trouble


def _hold_link(node: Node, endpoint: Endpoint, peer: str) -> Trouble | None:
    """Dials, and returns when the link ends, or with the reason why none came about."""
    address, link = node.dialled[peer], Link(peer)
    link.send([frames.encode(hello=node.hello)])
    identity, metadata = node.gateways.get(peer, Gateway(node.identity))
    try:
        channel = identity.channel(peer, address, options(node.liveness))
    except Unreachable as error:
        return Trouble(str(error), False)
    except ProxyRefusal as error:
        return Trouble(str(error), True)
    except InputError as error:
        return Trouble(str(error), True, fatal=True)
    with channel:
        call: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{SERVICE}/Link")
        incoming = call(link.outgoing(), metadata=metadata)
        try:
            theirs = handshake.read(next(incoming, b""))
            if conflict := handshake.conflict(node.hello, theirs):
                return Trouble(conflict, True, fatal=True)
            handshake.check_name(theirs, (peer,))
        except grpc.RpcError as error:
            return identity.diagnose(peer, address, error)
        except ProtocolError as error:
            return Trouble(f"at {address}, {error}", True)
        else:
            endpoint.attach(link)
            with suppress(grpc.RpcError):
                endpoint.carry(link, incoming)
            return None
        finally:
            link.close()

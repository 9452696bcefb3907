"""What the listening and the dialling side of gRPC share."""

from collections.abc import Mapping
from typing import NamedTuple

from splitfl.transport.route import Options
from splitfl.transport.security import Identity
from splitfl.transport.wire import frames
from splitfl.transport.wire import splitfl_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Peer"].full_name
PROVIDER_SERVICE = pb.DESCRIPTOR.services_by_name["Provider"].full_name
CALL_KEY = "splitfl-call-bin"


class Gateway(NamedTuple):
    """How a peer behind the provider's service is dialled: as a tenant, and with the name of the job."""

    identity: Identity
    metadata: tuple[tuple[str, str | bytes], ...] = ()


class Node(NamedTuple):
    """A process's place in the network."""

    # Its first frame, which has its name.
    hello: pb.Hello
    identity: Identity
    # Where it listens for `callers`, if there are any.
    address: str
    callers: tuple[str, ...]
    # Whom it dials, and where.
    dialled: dict[str, str]
    liveness: float
    health: str | None = None
    # Who may ask for its status, if not its callers alone.
    observers: tuple[str, ...] = ()
    gateways: Mapping[str, Gateway] = {}
    metrics: str | None = None
    # Besides the scheduler's own, the processes whose certificates a scheduler may show.
    may_schedule: tuple[str, ...] = ()


def ping_interval(liveness: float) -> float:
    return liveness / 3


def options(liveness: float) -> Options:
    """gRPC's own threads send and answer the pings, so a process that is busy, or holds the GIL, stays linked."""
    limit = round(liveness * 1000)
    return [
        ("grpc.max_receive_message_length", frames.MAX_FRAME_BYTES),
        ("grpc.so_reuseport", 0),  # Or two servers share a port.
        ("grpc.enable_http_proxy", 0),  # `Route` chooses. gRPC would use a proxy even for loopback.
        ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits the last one's back-off.
        ("grpc.enable_retries", 0),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.keepalive_time_ms", round(ping_interval(liveness) * 1000)),
        ("grpc.keepalive_timeout_ms", limit),
        ("grpc.http2.ping_timeout_ms", limit),
        ("grpc.min_reconnect_backoff_ms", limit),  # Despite its name, how long a connection may take.
        # Or a long step ends in "too_many_pings". Each site chooses its own interval.
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]

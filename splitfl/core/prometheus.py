"""This process's Prometheus metrics, and the port that serves them. docs/monitoring.md lists them."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server

from splitfl.core.errors import InputError, reason

# From the opening of a connection to the end of its answer.
REQUEST_SECONDS = 20.0

# Not the library's own, which belongs to a script that imports splitfl.
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(name, meaning, labels, "splitfl", registry=REGISTRY)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, labels, "splitfl", registry=REGISTRY)


STEP = _gauge("step", "The last step that was finished.", "node")
PLANNED_STEPS = _gauge("planned_steps", "The run's last step.", "node")
CHECKPOINT_STEP = _gauge("checkpoint_step", "The step of the newest committed checkpoint.", "node")
LINK_UP = _gauge("link_up", "1 while the link to that peer is open.", "node", "peer")
INTERRUPTIONS = _counter("interruptions", "Returns to the last checkpoint.", "node")
CERTIFICATE_EXPIRY = _gauge("certificate_expiry_timestamp_seconds", "When it or an issuer expires.", "certificate")

LOSS_SCALE = _gauge("loss_scale", "The party's loss scale.", "node")
RECEIVED_BYTES = _counter("received_bytes", "Bytes received in training steps.", "node", "peer")
SPENT_SECONDS = _counter("spent_seconds", "The time of training steps, by what it went on.", "node", "activity")

LOSS = _gauge("loss", "The loss of the last training step or evaluation.", "kind")
STEPS = _counter("steps", "Steps that were run, with their replays.", "result")
TOKENS = _counter("tokens", "Tokens or rows that the loss counted.", "kind")

JOBS = _gauge("provider_jobs", "The service's jobs.", "tenant", "state")
JOB_SECONDS = _gauge("provider_used_seconds", "How long the tenant's kept jobs have run.", "tenant")
JOB_BYTES = _gauge("provider_used_bytes", "The traffic of the tenant's kept jobs.", "tenant")

REQUESTS = Histogram(
    "request_seconds",
    "Requests for a text or for predictions.",
    ["result"],
    "splitfl",
    registry=REGISTRY,
    buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300),
)
GENERATED_TOKENS = _counter("generated_tokens", "Tokens in the texts that were finished.", "model")


class _Handler(WSGIRequestHandler):
    """The library's own waits for ever for the rest of a request, on a thread each."""

    def handle(self) -> None:
        # The socket's own timeout would start again with each byte.
        timer = threading.Timer(REQUEST_SECONDS, self._cut_off)
        timer.daemon = True
        timer.start()
        try:
            with suppress(ConnectionError):
                super().handle()
        finally:
            timer.cancel()

    def _cut_off(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(address: str | None, key: str) -> Iterator[None]:
    """`key` is the setting that gave the address."""
    if not address:
        yield
        return
    host, _, port = address.rpartition(":")
    try:
        server, _thread = start_http_server(int(port), host.strip("[]"), REGISTRY)
    except (ValueError, OverflowError):
        raise InputError(f"{key} should be HOST:PORT, such as 127.0.0.1:9400, not {address:.80}") from None
    except OSError as error:
        raise InputError(f"cannot serve metrics on {address:.80}: {reason(error)}; change {key}") from None
    server.RequestHandlerClass = _Handler
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()

"""`splitfl serve --http`: the owner's parties, and a web server in front of them."""

import logging
import socket
import threading
from collections.abc import Callable

import uvicorn

from splitfl.core.errors import InputError, SplitflError, reason
from splitfl.inference.batcher import Batcher
from splitfl.inference.deadline import DeadlineProtocol
from splitfl.inference.openai_api import application
from splitfl.inference.session import Session
from splitfl.job.schema import NodeConfig
from splitfl.transport.security import host_and_port, is_loopback

_MAX_CONNECTIONS, _GOODBYE_SECONDS = 512, 3

log = logging.getLogger(__name__)


def serve(open_session: Callable[[], Session], address: str, api_key: str | None, stop: threading.Event) -> None:
    """Until `stop` is set. The port takes connections once the model is loaded."""
    session = open_session()
    model = session.run.resolve().name

    def on_ready() -> None:
        if thread.ident is None:
            listener.listen()
            thread.start()
            log.info("Serving the model %s at http://%s/v1. Ctrl-C stops it.", model, address)

    batcher = Batcher(stop, on_ready)
    options = uvicorn.Config(
        application(batcher, model, api_key), http=DeadlineProtocol, log_config=None, limit_concurrency=_MAX_CONNECTIONS
    )
    with _bound(address, api_key) as listener:
        server = uvicorn.Server(options)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        try:
            while not stop.is_set():
                try:
                    session.serve(batcher)
                except SplitflError as error:  # Training may have moved on, and the provider released this step.
                    failed_step = session.step
                    session = open_session()
                    if session.step == failed_step and not stop.is_set():
                        raise
                    batcher.interrupted(str(error))
        finally:
            server.should_exit = True
            if thread.ident:
                thread.join(_GOODBYE_SECONDS)


def _bound(address: str, api_key: str | None) -> socket.socket:
    try:
        host, port = host_and_port(str(NodeConfig(address=address).address))
    except ValueError:
        raise InputError(f"--http {address:.80} should be HOST:PORT, such as 127.0.0.1:8000") from None
    if not (api_key or is_loopback(address)):
        raise InputError(f"others can reach {address}, so set an API key in SPLITFL_API_KEY, or give --api-key")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {address}: {reason(error)}") from None
    return listener

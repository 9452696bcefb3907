"""`splitfl serve --http`: the owner's parties, and a web server in front of them."""

import logging
import re
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette

from splitfl.core.errors import InputError, SplitflError, reason
from splitfl.federation.vertical.lookup import DEFAULT_RATE
from splitfl.inference import openai_api, web
from splitfl.inference.batcher import Batcher
from splitfl.inference.deadline import DeadlineProtocol
from splitfl.inference.scoring import api, partner
from splitfl.inference.scoring.desk import Desk
from splitfl.inference.session import Session
from splitfl.job.schema import CAUSAL_LM, NodeConfig
from splitfl.tasks.registry import task_of
from splitfl.transport.security import host_and_port, is_loopback

_MAX_CONNECTIONS, _GOODBYE_SECONDS, _SECONDS_FOR_PARTNERS = 512, 3, 15

log = logging.getLogger(__name__)


class _Port:
    """It takes connections once it is opened."""

    def __init__(self, listener: socket.socket, notice: str) -> None:
        self._listener, self._notice, self._lock = listener, notice, threading.Lock()
        self._thread: threading.Thread | None = None

    def prepare(self, application: Starlette, origins: Sequence[str]) -> None:
        if origins:
            web.allow_origins(application, origins)
        limits: dict[str, Any] = {"http": DeadlineProtocol, "limit_concurrency": _MAX_CONNECTIONS}
        self._server = uvicorn.Server(uvicorn.Config(application, log_config=None, **limits))

    @property
    def is_open(self) -> bool:
        return self._thread is not None

    def open(self) -> None:
        with self._lock:
            if not (self._thread or self._server.should_exit):
                self._listener.listen()
                self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)
                self._thread.start()
                log.info("%s", self._notice)

    def close(self) -> None:
        with self._lock:
            self._server.should_exit = True
        if self._thread:
            self._thread.join(_GOODBYE_SECONDS)


def serve(
    open_session: Callable[[], Session],
    address: str,
    api_key: str | None,
    stop: threading.Event,
    tables: Sequence[str] = (),
    rate: float = DEFAULT_RATE,
    origins: Sequence[str] = (),
) -> None:
    """Until `stop` is set. `tables` are the `OWNER=FILE` of partners that are to run in this process too.

    Web pages from `origins` may ask from a browser.
    """
    _check_origins(origins, api_key)
    session = open_session()
    model, generates = session.run.resolve().name, task_of(session.config).name == CAUSAL_LM
    if session.config.model.is_custom:
        raise InputError("--http is not for a model of your own; use splitfl predict")
    here = partner.directories(session, tables, rate, stop)
    notice = f"Serving the model {model} at http://{address}/v1{'' if generates else '/predict'}. Ctrl-C stops it."
    with _bound(address, api_key) as listener:
        port = _Port(listener, notice)
        batcher, desk = Batcher(stop, port.open), Desk(stop, port.open, here)
        if generates:
            port.prepare(openai_api.application(batcher, model, api_key), origins)
        else:
            port.prepare(api.application(partner.for_requests(session, here), desk, api_key), origins)
        has_remote_partners = bool(set(session.topology.partners) - here.keys())
        if has_remote_partners:  # The owner's own model answers for a partner that stays away.
            timer = threading.Timer(_SECONDS_FOR_PARTNERS, port.open)
            timer.daemon = True
            timer.start()
        try:
            while not stop.is_set():
                try:
                    if generates:
                        session.serve(batcher)
                    else:
                        desk.run(partner.for_requests(session, here))
                except SplitflError as error:  # Training may have moved on, and the provider released this step.
                    failed_step, session = session.step, open_session()
                    if session.step == failed_step and not (stop.is_set() or (has_remote_partners and port.is_open)):
                        raise
                    (batcher if generates else desk).interrupted(str(error))
                    stop.wait(partner.PAUSE_SECONDS if has_remote_partners else 0)
        finally:
            port.close()


def _check_origins(origins: Sequence[str], api_key: str | None) -> None:
    for origin in origins:
        if origin == "*" and not api_key:
            raise InputError("--cors '*' lets every web page ask, so set an API key in SPLITFL_API_KEY")
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\sA-Z]+", origin):
            raise InputError(f"--cors {origin:.80} should be an origin with no path, such as http://localhost:3000")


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

"""Stands between any number of askers and the head, which writes all their texts together."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence

from splitfl.inference.generation import Generation
from splitfl.runtime.party.generation import MAX_TEXTS
from splitfl.transport.wire import splitfl_pb2 as pb

# Is given each piece of one text, on the scheduler's thread. None says that the parties have been lost.
Listener = Callable[[pb.Text | None], object]

log = logging.getLogger(__name__)


class Busy(Exception):
    """Too many texts are being written."""


class Unavailable(Exception):
    """The parties are not connected."""


class Batcher:
    def __init__(self, stop: threading.Event, on_ready: Callable[[], None]) -> None:
        self.stop, self._on_ready = stop, on_ready
        self._generation: Generation | None = None
        self._listeners: dict[int, Listener] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def serve(self, generation: Generation) -> None:
        """On the scheduler's thread, until it is told to stop."""
        self._generation = generation
        self._on_ready()
        while not self.stop.is_set():
            if piece := generation.poll():
                with self._lock:
                    listener = self._listeners.get(piece.text_id)
                    if piece.last:
                        self._listeners.pop(piece.text_id, None)
                if listener:
                    listener(piece)

    def interrupted(self, reason: str) -> None:
        log.warning("Interrupted: %s. Requests fail until the parties are connected again.", reason)
        with self._lock:
            self._generation = None
            listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(None)

    def start(self, requests: Sequence[pb.Generate], listener: Listener) -> list[int]:
        """On any thread. The head takes or refuses each before it begins any. Returns the texts' numbers."""
        with self._lock:
            if not self._generation:
                raise Unavailable
            if len(self._listeners) + len(requests) > MAX_TEXTS:
                raise Busy
            for request in requests:
                request.text_id, request.more_follow = next(self._numbers), request is not requests[-1]
                self._listeners[request.text_id] = listener
                self._generation.ask(request)
        return [request.text_id for request in requests]

    def cancel(self, number: int) -> None:
        """Every party then frees that text's cache. A text that has ended is left alone."""
        with self._lock:
            if self._listeners.pop(number, None) and self._generation:
                self._generation.ask(pb.Generate(text_id=number, cancel=True))

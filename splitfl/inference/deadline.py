"""A time limit on sending a request. uvicorn has none, so half-sent requests could take all its connections."""

import asyncio
import json

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# For the headers and the body together, from the opening of the connection or the end of the last answer.
REQUEST_SECONDS = 20.0


class DeadlineProtocol(H11Protocol):
    _request_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._cancel_timer()
        self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timer()

    def _update_timer(self) -> None:
        if self.transport.is_closing() or self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            self._cancel_timer()
        elif self._request_timer is None:
            self._request_timer = self.loop.call_later(REQUEST_SECONDS, self._expire)

    def _cancel_timer(self) -> None:
        if self._request_timer:
            self._request_timer.cancel()
            self._request_timer = None

    def _expire(self) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):  # It has had no answer yet.
            message = f"the request was not whole within {REQUEST_SECONDS:g} seconds"
            body = json.dumps({"error": {"message": message, "type": "invalid_request_error"}})
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 408 Request Timeout\r\n{headers}\r\n\r\n{body}".encode())
        self.transport.abort()

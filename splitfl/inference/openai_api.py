"""The OpenAI API's routes for models, completions and chat completions."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from splitfl.core import prometheus
from splitfl.inference import web
from splitfl.inference.batcher import Batcher, Busy, Unavailable
from splitfl.inference.openai_choices import ChatChoice, CompletionChoice, joined
from splitfl.inference.openai_requests import Asked, Chat, Completion
from splitfl.runtime.party.generation import MAX_TEXTS
from splitfl.runtime.party.texts import FAILED, MAX_PROMPT_BYTES, OVERFLOW
from splitfl.transport.wire import splitfl_pb2 as pb

Choice = ChatChoice | CompletionChoice
# The pieces of all of a request's texts, as they come. A piece's `text_id` is the index of its choice.
Pieces = AsyncGenerator[pb.Text, None]


class _Api:
    def __init__(self, batcher: Batcher, model: str, api_key: str | None) -> None:
        self._batcher, self._model, self._api_key, self._created = batcher, model, api_key, int(time.time())

    async def models(self, request: Request) -> Response:
        web.authorise(request, self._api_key)
        model = {"id": self._model, "object": "model", "created": self._created, "owned_by": "splitfl"}
        if request.path_params.get("name", self._model) != self._model:
            raise HTTPException(404, f"the only model is {self._model}")
        return JSONResponse(model if request.path_params else {"object": "list", "data": [model]})

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, Completion, CompletionChoice)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, Chat, ChatChoice)

    async def _answer(self, request: Request, kind: type[Asked], form: type[Choice]) -> Response:
        web.authorise(request, self._api_key)
        asked = await web.read(request, kind, MAX_PROMPT_BYTES)
        wanted = asked.requests()
        if any(one.ByteSize() > MAX_PROMPT_BYTES for one in wanted):
            raise HTTPException(413, f"the request is longer than the limit of {MAX_PROMPT_BYTES:,} bytes")
        choices = [form(index, one.HasField("logprobs")) for index, one in enumerate(wanted)]
        stamp = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._model}
        pieces = self._pieces(wanted, request)
        # A refusal comes as the first piece, and still gets its own status.
        first = await anext(pieces)
        if asked.stream:
            events = _events(asked, stamp | {"object": form.PIECE}, choices, first, pieces)
            return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})
        received = [first, *[piece async for piece in pieces]]
        texts = [joined([piece for piece in received if piece.text_id == index]) for index in range(len(choices))]
        whole = [choice.whole(text) for choice, text in zip(choices, texts, strict=True)]
        return JSONResponse(stamp | {"object": form.WHOLE, "choices": whole, "usage": _usage(asked, texts)})

    async def _pieces(self, wanted: Sequence[pb.Generate], request: Request) -> Pieces:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[pb.Text | None]()
        try:
            numbers = self._batcher.start(wanted, lambda piece: loop.call_soon_threadsafe(queue.put_nowait, piece))
        except Busy:
            prometheus.REQUESTS.labels("busy").observe(0)
            message = f"the server writes at most {MAX_TEXTS} texts at once; try again soon"
            raise HTTPException(429, message, {"retry-after": "1"}) from None
        except Unavailable:
            prometheus.REQUESTS.labels("unavailable").observe(0)
            raise web.unavailable() from None
        began, unfinished = time.monotonic(), len(numbers)
        try:
            while unfinished:
                piece = await queue.get()
                if piece is None:
                    raise web.unavailable()
                if piece.refusal:
                    raise _refusal(piece)
                if await request.is_disconnected():
                    raise HTTPException(499, "the client has hung up")
                if piece.last:
                    unfinished -= 1
                    prometheus.GENERATED_TOKENS.labels(self._model).inc(piece.completion_tokens)
                piece.text_id = numbers.index(piece.text_id)
                yield piece
        finally:
            for number in numbers:
                self._batcher.cancel(number)
            prometheus.REQUESTS.labels("unfinished" if unfinished else "answered").observe(time.monotonic() - began)


def application(batcher: Batcher, model: str, api_key: str | None) -> Starlette:
    api = _Api(batcher, model, api_key)
    routes = [
        *(Route(path, api.models) for path in ("/v1/models", "/v1/models/{name:path}")),
        Route("/v1/completions", api.complete, methods=["POST"]),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
    ]
    return web.application(routes)


def _refusal(piece: pb.Text) -> HTTPException:
    if piece.finish == FAILED:
        return HTTPException(503, piece.refusal)
    return web.Refusal(piece.refusal, code="context_length_exceeded" if piece.finish == OVERFLOW else None)


async def _events(
    asked: Asked, stamp: dict[str, Any], choices: Sequence[Choice], first: pb.Text, rest: Pieces
) -> AsyncIterator[str]:
    def event(data: dict[str, Any]) -> str:
        return f"data: {json.dumps(data)}\n\n"

    latest = {first.text_id: first}
    async with aclosing(rest):
        yield event(stamp | {"choices": [choices[first.text_id].piece(first)]})
        try:
            async for piece in rest:
                latest[piece.text_id] = piece
                if piece.text or piece.tokens or piece.last:
                    yield event(stamp | {"choices": [choices[piece.text_id].piece(piece)]})
        except HTTPException as error:
            yield event(web.error_body(error))
            return
    if asked.stream_options.include_usage:
        yield event(stamp | {"choices": [], "usage": _usage(asked, [latest[index] for index in sorted(latest)])})
    yield "data: [DONE]\n\n"


def _usage(asked: Asked, texts: Sequence[pb.Text]) -> dict[str, int]:
    """A prompt counts once, however many choices it has."""
    counts = {
        "prompt_tokens": sum(text.prompt_tokens for text in texts[:: asked.n]),
        "completion_tokens": sum(text.completion_tokens for text in texts),
    }
    return counts | {"total_tokens": sum(counts.values())}

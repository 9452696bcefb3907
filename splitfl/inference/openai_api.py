"""The OpenAI API's routes for models, completions and chat completions."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from splitfl.core import prometheus
from splitfl.inference import web
from splitfl.inference.batcher import Batcher, Busy, Unavailable
from splitfl.runtime.party.generation import MAX_TEXTS
from splitfl.runtime.party.texts import FAILED, MAX_PROMPT_BYTES
from splitfl.transport.wire import splitfl_pb2 as pb

# Of a prompt and its answer together.
MAX_CONTEXT = 4096
_DEFAULT_COMPLETION_TOKENS = 16


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part]


class _StreamOptions(BaseModel):
    include_usage: bool = False


class _Asked(BaseModel, allow_inf_nan=False):
    """Keys that would change the answer, and are not offered, are taken only at their defaults."""

    max_tokens: Annotated[int, Field(ge=1, le=MAX_CONTEXT)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1, le=MAX_CONTEXT)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=2**32)] = 0
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16), BeforeValidator(_one_or_many)
    ] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Literal[1] = 1
    echo: Literal[False] = False
    logprobs: Literal[False] = False
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    tools: Annotated[list[Any], Field(max_length=0)] = []
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] = {}
    response_format: dict[Literal["type"], Literal["text"]] = {}

    def request(self, default_tokens: int, **prompt: Any) -> pb.Generate:
        sampling = self.model_dump(include={"temperature", "top_p", "top_k", "stop"})
        max_tokens = self.max_completion_tokens or self.max_tokens or default_tokens
        return pb.Generate(max_tokens=max_tokens, max_context=MAX_CONTEXT, seed=self.seed % 2**64, **sampling, **prompt)


class _Completion(_Asked):
    prompt: Annotated[list[str], Field(min_length=1, max_length=1), BeforeValidator(_one_or_many)]

    def generate(self) -> pb.Generate:
        return self.request(_DEFAULT_COMPLETION_TOKENS, prompt=self.prompt[0])

    def reply(self, text: str, is_piece: bool) -> tuple[str, dict[str, Any]]:
        return "text_completion", {"text": text}


class _Chat(_Asked):
    messages: Annotated[list[_Message], Field(min_length=1)]

    def generate(self) -> pb.Generate:
        messages = [
            pb.Message(
                role="system" if one.role == "developer" else one.role,
                content=one.content if isinstance(one.content, str) else "".join(part.text for part in one.content),
            )
            for one in self.messages
        ]
        return self.request(MAX_CONTEXT, messages=messages)

    def reply(self, text: str, is_piece: bool) -> tuple[str, dict[str, Any]]:
        if is_piece:
            return "chat.completion.chunk", {"delta": {"content": text}}
        return "chat.completion", {"message": {"role": "assistant", "content": text}}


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
        web.authorise(request, self._api_key)
        kind: type[_Chat | _Completion] = _Chat if "/chat/" in request.url.path else _Completion
        asked = await web.read(request, kind, MAX_PROMPT_BYTES)
        stamp = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._model}
        pieces = self._pieces(asked.generate(), request)
        # A refusal comes as the first piece, and still gets its own status.
        first = await anext(pieces)
        if asked.stream:
            events = _events(asked, stamp, first, pieces)
            return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})
        whole = [first, *[piece async for piece in pieces]]
        return JSONResponse(_body(asked, stamp, "".join(one.text for one in whole), whole[-1]) | _usage(whole[-1]))

    async def _pieces(self, wanted: pb.Generate, request: Request) -> Any:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[pb.Text | None]()
        try:
            number = self._batcher.start(wanted, lambda piece: loop.call_soon_threadsafe(queue.put_nowait, piece))
        except Busy:
            prometheus.REQUESTS.labels("busy").observe(0)
            raise HTTPException(429, f"{MAX_TEXTS} requests are being answered already", {"retry-after": "1"}) from None
        except Unavailable:
            prometheus.REQUESTS.labels("unavailable").observe(0)
            raise web.unavailable() from None
        began, result = time.monotonic(), "unfinished"
        try:
            while piece := await queue.get():
                if piece.refusal:
                    raise HTTPException(503 if piece.finish == FAILED else 400, piece.refusal)
                if await request.is_disconnected():
                    raise HTTPException(499, "the client has hung up")
                if piece.last:
                    result = "answered"
                    prometheus.GENERATED_TOKENS.labels(self._model).inc(piece.completion_tokens)
                yield piece
                if piece.last:
                    return
            raise web.unavailable()
        finally:
            self._batcher.cancel(number)
            prometheus.REQUESTS.labels(result).observe(time.monotonic() - began)


def application(batcher: Batcher, model: str, api_key: str | None) -> Starlette:
    api = _Api(batcher, model, api_key)
    routes = [
        *(Route(path, api.models) for path in ("/v1/models", "/v1/models/{name:path}")),
        *(Route(path, api.complete, methods=["POST"]) for path in ("/v1/completions", "/v1/chat/completions")),
    ]
    return web.application(routes)


async def _events(asked: _Chat | _Completion, stamp: dict[str, Any], piece: pb.Text, rest: Any) -> AsyncIterator[str]:
    def event(data: dict[str, Any]) -> str:
        return f"data: {json.dumps(data)}\n\n"

    async with aclosing(rest):
        opening = _body(asked, stamp, piece.text, piece, is_piece=True)
        opening["choices"][0].get("delta", {})["role"] = "assistant"
        yield event(opening)
        try:
            async for piece in rest:
                if piece.text or piece.last:
                    yield event(_body(asked, stamp, piece.text, piece, is_piece=True))
        except HTTPException as error:
            yield event(web.error_body(error))
            return
    if asked.stream_options.include_usage:
        yield event(opening | {"choices": []} | _usage(piece))
    yield "data: [DONE]\n\n"


def _body(
    asked: _Chat | _Completion, stamp: dict[str, Any], text: str, last: pb.Text, is_piece: bool = False
) -> dict[str, Any]:
    kind, content = asked.reply(text, is_piece)
    return stamp | {
        "object": kind,
        "choices": [{"index": 0, "logprobs": None, "finish_reason": last.finish or None} | content],
    }


def _usage(last: pb.Text) -> dict[str, Any]:
    counts = {"prompt_tokens": last.prompt_tokens, "completion_tokens": last.completion_tokens}
    return {"usage": counts | {"total_tokens": sum(counts.values())}}

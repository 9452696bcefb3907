"""The form that a request gives its answer: free text, JSON or tool calls. And what the asker is shown of it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from splitfl.data.text import call_syntax
from splitfl.data.text.call_syntax import Call, CallReader
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.messages import from_json
from splitfl.privacy import masking
from splitfl.runtime.party import grammars
from splitfl.runtime.party.grammars import Arguments
from splitfl.transport.wire import splitfl_pb2 as pb

if TYPE_CHECKING:
    from splitfl.privacy.masking.structured import RequestMask


class Answer:
    def __init__(self, request: pb.Generate, encoder: Encoder, ends: Sequence[int], mask: "RequestMask | None") -> None:
        """Under a mask, the model knows tools and listed values by their stand-ins."""
        self._request, self._mask = request, mask
        # The answer must fit one of these, if there are any.
        self.grammars: list[str] = []
        # The added tokens that calls are written with.
        self.markers: frozenset[int] = frozenset()
        self._reader: CallReader | None = None
        self._is_single = request.single_call
        # By the name that the model writes.
        self._names: dict[str, str] = {}
        # Under a mask: the end of what the model has written and was passed on, and what is held back after it.
        self._passed = self._unrestored = ""
        self._held = ""
        if request.json_schema and not request.must_call:
            self.grammars.append(grammars.for_json(self._masked(json.loads(request.json_schema))))
        keywords = json.loads(request.keywords or "{}")
        if keywords.get("tools"):
            self._offer(keywords, encoder, ends)

    def add(self, written: str, finish: str) -> pb.Text:
        """What may be the start of a call, of a stand-in or of a stop string is held back until the `finish`."""
        calls: list[Call] = []
        if self._reader:
            written = self._reader.add(written)
            if finish:
                rest, calls = self._reader.finish()
                written += rest
        text, stops = self._held + self._restored(written, goes_on=not finish), self._request.stop
        if found := [text.index(stop) for stop in stops if stop in text]:
            text, finish, calls = text[: min(found)], "stop", []
        shown = len(text) if finish else _before_a_start(text, stops)
        self._held = text[shown:]
        if calls and finish == "stop":
            finish = "tool_calls"
        kept = calls[:1] if self._is_single else calls
        return pb.Text(text=text[:shown], last=bool(finish), finish=finish, calls=map(self._as_sent, kept))

    def _offer(self, keywords: dict[str, Any], encoder: Encoder, ends: Sequence[int]) -> None:
        request, added = self._request, encoder.tokenizer.added_tokens
        functions = [tool["function"] for tool in keywords["tools"]]
        seen = self._mask.masked(keywords) if self._mask else keywords
        variants = call_syntax.syntaxes(encoder.template, seen, [added[id_] for id_ in ends if id_ in added])
        by_name = {tool["function"]["name"]: own for tool, own in zip(seen["tools"], functions, strict=True)}
        offered = {name: own for name, own in by_name.items() if request.tool_name in ("", own["name"])}
        self._names = {name: function["name"] for name, function in offered.items()}
        self._reader, syntax = CallReader(variants, self._names), variants[0]
        self._is_single |= syntax.between is None
        self.markers = frozenset(id_ for id_, token in added.items() if any(token in one for one in syntax.literals))
        if request.must_call or request.json_schema or any(function.get("strict") for function in functions):
            tools = {name: self._arguments(function) for name, function in offered.items()}
            if request.must_call or request.json_schema:
                self.grammars.append(grammars.for_calls(syntax, tools, self._is_single))
            else:
                self.grammars += grammars.for_text_or_calls(syntax, tools, self._is_single)

    def _arguments(self, function: dict[str, Any]) -> Arguments:
        """A model that is free to add keys of its own to the listed ones does so, and the tool then fails."""
        schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        return Arguments(self._masked(schema), bool(function.get("strict")))

    def _masked(self, schema: dict[str, Any]) -> dict[str, Any]:
        return self._mask.schema(schema) if self._mask else schema

    def _restored(self, added: str, goes_on: bool) -> str:
        if not self._mask:
            return added
        written = self._unrestored + added
        if self._request.json_schema:
            if goes_on:
                self._unrestored = written
                return ""
            with suppress(ValueError, RecursionError):
                return self._restored_json(from_json(written))
        shown, self._unrestored = self._mask.masker.restore_so_far(written, goes_on, before=self._passed)
        self._passed = (self._passed + written.removesuffix(self._unrestored))[-masking.CONTEXT :]
        return shown

    def _restored_json(self, value: Any) -> str:
        return json.dumps(self._mask.restored(value) if self._mask else value, ensure_ascii=False)

    def _as_sent(self, call: Call) -> pb.ToolCall:
        return pb.ToolCall(name=self._names[call.name], arguments=self._restored_json(call.arguments))


def _before_a_start(text: str, stops: Sequence[str]) -> int:
    return next((at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text))

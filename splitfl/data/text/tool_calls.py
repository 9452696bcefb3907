"""Chat templates want a tool call in different forms, and files hold it in different forms."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from splitfl.data.text.messages import Message, from_json
from splitfl.data.text.records import Chat

_TOOL = {
    "name": "probed_tool",
    "description": "Finds it.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Its key."}}},
}
_ARGUMENTS = {"key": "probed_value"}


class CallForm(NamedTuple):
    # What a message that only calls tools has for its content: nothing, or the key "content" with a value.
    no_content: Message
    # If not, the arguments are an object.
    takes_text: bool = False

    @classmethod
    def of(cls, render: Callable[[Chat], str | None]) -> "CallForm":
        """The first form in which the template shows a call well. `render` gives None for a chat that it refuses."""
        call = {"id": "abcdefghi", "type": "function", "function": {"name": _TOOL["name"], "arguments": _ARGUMENTS}}
        messages: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
        chat = Chat(messages, 0, {"tools": [{"type": "function", "function": _TOOL}]}, "")
        contents: list[Message] = [{}, {"content": ""}, {"content": None}]
        accepted = []
        for form in (cls(content, takes_text) for takes_text in (False, True) for content in contents):
            text = render(form.applied_to(chat))
            if text is None:
                continue
            if _ARGUMENTS["key"] in text and repr(_ARGUMENTS) not in text:
                return form
            accepted.append(form)
        return accepted[0] if accepted else cls({"content": ""})

    def applied_to(self, chat: Chat) -> Chat:
        keywords = chat.keywords
        if isinstance(keywords.get("tools"), list):
            keywords = keywords | {"tools": list(map(_parsed, keywords["tools"]))}
        return chat._replace(messages=list(map(self._message, chat.messages)), keywords=keywords)

    def has_broken_arguments(self, chat: Chat) -> bool:
        """Whether, in a chat of this form, some are still text although the template wants an object."""
        calls = (call for message in chat.messages for call in _calls(message) if isinstance(call, dict))
        return not self.takes_text and any(isinstance(_function(call).get("arguments"), str) for call in calls)

    def _message(self, message: Message) -> Message:
        if calls := _calls(message):
            return self.no_content | message | {"tool_calls": [self._call(_parsed(call)) for call in calls]}
        return message if "content" in message else message | {"content": ""}

    def _call(self, call: Any) -> Any:
        if not isinstance(call, dict) or "arguments" not in _function(call):
            return call
        function = _function(call)
        converted = function | {"arguments": self._arguments(function["arguments"])}
        return converted if function is call else call | {"function": converted}

    def _arguments(self, given: Any) -> Any:
        if self.takes_text:
            return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        if isinstance(given, str) and not given.strip():
            return {}
        # Some exports encode them twice.
        found = _parsed(_parsed(given))
        return found if isinstance(found, dict | list) else given


def _calls(message: Message) -> list[Any]:
    calls = _parsed(message.get("tool_calls"))
    return calls if isinstance(calls, list) else []


def _function(call: dict[str, Any]) -> dict[str, Any]:
    """Some files have the name and the arguments in the call itself."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def _parsed(value: Any) -> Any:
    """What a JSON text stands for. Anything else stays as it is."""
    try:
        return from_json(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value

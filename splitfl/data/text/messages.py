"""A chat's messages, from the ways in which files spell them to what a chat template is given."""

import json
from typing import Any

from splitfl.core.errors import InputError

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def messages_of(given: object, place: str) -> list[Message]:
    return [_message(message, place) for message in (given if isinstance(given, list) else [None])]


def nested(cell: Any, key: str, place: str) -> Any:
    """A flat table holds a list or an object as JSON text."""
    if not isinstance(cell, str):
        return cell
    try:
        return from_json(cell) if cell.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f'{place}: "{key}" should be JSON: {getattr(error, "msg", error)}') from None


def from_json(text: str) -> Any:
    """Half of a surrogate pair is a `ValueError` too, since no tokenizer takes it."""
    value = json.loads(text)
    json.dumps(value, ensure_ascii=False).encode()
    return value


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )


def plain_content(message: Message) -> Any:
    """A text, unless it is a tool's result."""
    content = message.get("content", "")
    return "".join(part["text"] for part in content) if is_parts(content) else content


def _message(given: object, place: str) -> Message:
    """As transformers hands it to a template: without its nulls, and with its reasoning under both usual keys."""
    items = given.items() if isinstance(given, dict) else ()
    message = {key.lower(): value for key, value in items if value is not None}
    if isinstance(message.get("from"), str) and "role" not in message:
        message = _from_sharegpt(message, place)
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0]} | message | {"reasoning_content": reasoning[0]}
    if "function_call" in message:
        message = {"tool_calls": [{"type": "function", "function": message["function_call"]}]} | message
    role = str(message.get("role")).strip().lower()
    content = message.get("content", "" if role == "assistant" else None)
    if role in ("tool", "ipython") and content is not None and not is_parts(content):
        content = ""  # A tool's result may be any JSON.
    if not (isinstance(message.get("role"), str) and isinstance(content, str | list)):
        raise InputError(f'{place}: messages should be a list of objects, each with a "role" and a "content"')
    for part in content if isinstance(content, list) else ():
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise InputError(f"{place}: a message has a part of the type {kind!s:.40}, and only text can be trained on")
    return message | {"role": role}


def _from_sharegpt(message: Message, place: str) -> Message:
    speaker = message["from"].strip().lower()
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    found = {"role": _SHAREGPT_ROLES.get(speaker, speaker)} | others
    if speaker != "function_call":
        return found | ({"content": message["value"]} if "value" in message else {})
    calls = nested(message.get("value"), "value", place)
    calls = calls if isinstance(calls, list) else [calls]
    return found | {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}

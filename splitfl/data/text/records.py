"""What a table's record means to a language model: a text, a prompt with its completion, or a chat."""

import json
import re
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files.schema import Row, Schema, mapped_fields
from splitfl.data.files.tables import NoSuchColumns, column_name
from splitfl.job.resolved import ResolvedJob

Message = dict[str, Any]

# Each shape's columns. A record has the first shape of which it has the first column.
_SHAPES = {
    "chat": ("messages",),
    "pair": ("completion", "prompt"),
    "text": ("text",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "input", "output"),
}
_COLUMNS = frozenset(name for names in _SHAPES.values() for name in names)
# What `data.columns` may map.
MAPPABLE = _COLUMNS | {"system", "history", "tools", "documents"}
_USED = MAPPABLE | {"chat_template_kwargs", "context"}
_REMEDY = "name your own columns in data.columns"
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
}
_SHAREGPT_ROLES |= {"function_call": "assistant", "observation": "tool", "function_response": "tool"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Pair(NamedTuple):
    prompt: str
    completion: str
    place: str


class Chat(NamedTuple):
    messages: list[Message]
    # The assistant's messages before this one belong to the prompt, and are not learnt.
    first_answer: int
    # For the template: `tools`, `documents`, and the record's own keywords.
    keywords: dict[str, Any]
    place: str


def schema_of(job: ResolvedJob) -> Schema:
    """Its fields are those that `data.columns` maps. All other columns go by their own names."""
    return Schema(mapped_fields(job, MAPPABLE), _COLUMNS, _REMEDY, optional=_USED)


def fields_of(value: Any, schema: Schema, place: str) -> dict[str, Any]:
    """The record's cells under splitfl's names, in lower case."""
    if not isinstance(value, dict):
        if not isinstance(value, str):
            raise NoSuchColumns(f"{place} should be a string or an object, not {value!r:.60}")
        return {"text": value}
    # A null is what a CSV file has as an empty cell.
    cells = {column_name(key): "" if cell is None else cell for key, cell in value.items()}
    if not schema.fields:
        return cells
    mapped = Row(schema, cells, place)
    # Some records may lack the others.
    mapped.require(sorted(schema.fields.keys() & (_COLUMNS - {"input"})))
    shape = next((names for names in _SHAPES.values() if schema.fields.keys() & set(names)), None)
    return {key: cell for key, cell in cells.items() if not shape or key in shape or key not in _COLUMNS} | mapped


def document(fields: dict[str, Any], place: str) -> str | Pair | Chat:
    # A CSV file that mixes shapes has empty cells for the others' columns.
    filled = [shape for shape, names in _SHAPES.items() if any(fields.get(name, "") != "" for name in names)]
    present = [shape for shape, names in _SHAPES.items() if names[0] in fields]
    if present and not filled:
        return ""
    match next(iter([shape for shape in present if shape in filled] or present), None):
        case "text":
            return _text(fields, "text", place)
        case "pair" if all(_holds_messages(fields.get(key)) for key in ("prompt", "completion")):
            prompt, completion = (_messages(_nested(fields, key, place), place) for key in ("prompt", "completion"))
            return _chat(prompt + completion, len(prompt), fields, place)
        case "pair" if all(isinstance(fields.get(key), str | int | float) for key in ("prompt", "completion")):
            return Pair(_text(fields, "prompt", place), _text(fields, "completion", place), place)
        case "pair":
            raise InputError(f'{place} needs a "prompt" and a "completion": two strings, or two lists of messages')
        case "chat":
            return _chat(_messages(_nested(fields, "messages", place), place), 0, fields, place)
        case "sharegpt":
            return _chat(_messages(_nested(fields, "conversations", place), place), 0, fields, place)
        case "alpaca":
            return _chat(_alpaca(fields, place), 0, fields, place)
    raise NoSuchColumns(
        f'{place} should be a string, or an object with a "text", a "prompt" and a "completion", "messages",'
        f' "conversations", or an "instruction" and an "output", but it has {", ".join(fields) or "nothing":.200};'
        f" {_REMEDY}"
    )


def passed_over(fields: dict[str, Any], found: object) -> str | None:
    """What the user may have meant to train on, which the record that was `found` leaves out."""
    if isinstance(found, str) and (
        other := next((key for key in ("conversations", "instruction") if fields.get(key)), None)
    ):
        return f'"text" is trained on, and "{other}" is not; for chats, set data.columns={{{other}: {other}}}'
    unused = [key for key in ("system", "tools") if fields.get(key) and not isinstance(found, Chat)]
    unused += [
        key
        for key in ("context",)
        if fields.get(key) and fields[key] != fields.get("input") and fields.get("instruction")
    ]
    return f'"{unused[0]}" is not used with these columns; see docs/data.md' if unused else None


def _holds_messages(cell: object) -> bool:
    return isinstance(cell, list) or (
        isinstance(cell, str) and bool(re.match(r'\[\s*\{\s*"(role|content|from)"', cell))
    )


def _text(fields: dict[str, Any], key: str, place: str) -> str:
    """A spreadsheet or a JSON writer turns a cell of digits into a number."""
    cell = fields.get(key)
    if type(cell) not in (str, int, float):
        raise InputError(f'{place}: "{key}" should be a string, not {"absent" if cell is None else repr(cell):.60}')
    return str(cell)


def _nested(fields: dict[str, Any], key: str, place: str) -> Any:
    """A flat table holds a list or an object as JSON text."""
    cell = fields.get(key)
    if not isinstance(cell, str):
        return cell
    try:
        value = json.loads(cell) if cell.strip() else None
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InputError(f'{place}: "{key}" should be JSON: {getattr(error, "msg", error)}') from None
    return value


def _chat(messages: list[Message], first_answer: int, fields: dict[str, Any], place: str) -> Chat:
    if fields.get("system") and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": _text(fields, "system", place)}, *messages]
        first_answer += 1
    own = _nested(fields, "chat_template_kwargs", place) or {}
    lists = {key: value for key in ("tools", "documents") if (value := _nested(fields, key, place))}
    if not isinstance(own, dict) or not all(isinstance(value, list) for value in lists.values()):
        raise InputError(f'{place}: "tools" and "documents" should be lists, and "chat_template_kwargs" an object')
    return Chat(messages, first_answer, own | lists, place)


def _alpaca(fields: dict[str, Any], place: str) -> list[Message]:
    question = [_text(fields, key, place) for key in ("instruction", "input") if fields.get(key, "") != ""]
    history = _nested(fields, "history", place) or []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise InputError(f'{place}: "history" should be a list of [question, answer] pairs')
    turns = [*history, ("\n\n".join(question), _text(fields, "output", place))]
    roles = "user", "assistant"
    return _messages([{"role": r, "content": c} for turn in turns for r, c in zip(roles, turn, strict=True)], place)


def _messages(given: object, place: str) -> list[Message]:
    return [_message(message, place) for message in (given if isinstance(given, list) else [None])]


def _message(given: object, place: str) -> Message:
    """As transformers hands it to a template: without its nulls, and with its reasoning under both usual keys."""
    items = given.items() if isinstance(given, dict) else ()
    message = {key.lower(): value for key, value in items if value is not None}
    if isinstance(message.get("from"), str) and "role" not in message:
        message = _from_sharegpt(message, place)
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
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


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )


def _from_sharegpt(message: Message, place: str) -> Message:
    speaker = message["from"].strip().lower()
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    found = {"role": _SHAREGPT_ROLES.get(speaker, speaker)} | others
    if speaker != "function_call":
        return found | ({"content": message["value"]} if "value" in message else {})
    calls = _nested(message, "value", place)
    calls = calls if isinstance(calls, list) else [calls]
    return found | {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}

"""What a table's record means to a language model: a text, a prompt with its completion, or a chat."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files.tables import NoSuchColumns
from splitfl.data.text.messages import Message, messages_of, nested

# Each shape's columns. A record has the first shape of which it has the first column.
SHAPES = {
    "chat": ("messages",),
    "pair": ("completion", "prompt"),
    "text": ("text",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "input", "output"),
}
SHAPE_COLUMNS = frozenset(name for names in SHAPES.values() for name in names)
REMEDY = "name your own columns in data.columns"
_CHAT_COLUMNS = {"chat": "messages", "sharegpt": "conversations"}
# Two long texts are compared this many characters at a time.
_STRIDE = 1 << 12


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


class Fields(dict[str, Any]):
    """A record's cells under splitfl's names, in lower case. It remembers which of them have been `used`."""

    def __init__(self, cells: Mapping[str, Any], place: str) -> None:
        super().__init__(cells)
        self.place, self.used = place, set[str]()

    def has(self, key: str) -> bool:
        """A CSV file that mixes shapes has empty cells for the others' columns."""
        return self.get(key, "") not in ("", [], {})

    def first_of(self, *keys: str) -> str:
        """The first that is filled, or else the first that is there, or else the first."""
        return max(keys, key=lambda key: (self.has(key), key in self))

    def text(self, key: str) -> str:
        """A spreadsheet or a JSON writer turns a cell of digits into a number."""
        self.used.add(key)
        cell = self.get(key)
        if type(cell) not in (str, int, float):
            found = "absent" if cell is None else repr(cell)
            raise InputError(f'{self.place}: "{key}" should be a string, not {found:.60}')
        return str(cell)

    def nested(self, key: str) -> Any:
        self.used.add(key)
        return nested(self.get(key), key, self.place)

    def messages(self, key: str) -> list[Message]:
        given = self.nested(key)
        return messages_of([given] if isinstance(given, dict) else given, self.place)

    def holds_messages(self, key: str) -> bool:
        cell = self.get(key)
        if isinstance(cell, str):
            return bool(re.match(r'\[\s*\{\s*"(role|content|from)"|\{\s*"(role|from)"', cell))
        return isinstance(cell, list | dict)

    def holds_text(self, key: str) -> bool:
        return isinstance(self.get(key), str | int | float)


def shape_of(fields: Fields) -> str | None:
    present = [shape for shape, names in SHAPES.items() if names[0] in fields]
    filled = [shape for shape in present if any(fields.get(name, "") != "" for name in SHAPES[shape])]
    return next(iter(filled or present), None)


def document(fields: Fields) -> str | Pair | Chat:
    shape = shape_of(fields)
    if _is_preference(fields, shape):
        return preference(fields, "chosen", "rejected")
    if shape and all(fields.get(name, "") == "" for name in SHAPE_COLUMNS):
        return ""
    match shape:
        case "text":
            return fields.text("text")
        case "pair":
            return _pair(fields)
        case "chat" | "sharegpt":
            return chat(fields.messages(_CHAT_COLUMNS[shape]), 0, fields)
        case "alpaca":
            answer = {"role": "assistant", "content": fields.text(fields.first_of("output", "response", "answer"))}
            return chat([*_instructions(fields), answer], 0, fields)
    for_prompts = ", or set train.rewards to learn from prompts alone" if fields.has("prompt") else ""
    raise NoSuchColumns(
        f'{fields.place} should be a string, or an object with a "text", a "prompt" and a "completion", "messages",'
        f' "conversations", or an "instruction" and an "output", but it has {", ".join(fields) or "nothing":.200};'
        f" {REMEDY}{for_prompts}"
    )


def prompt(fields: Fields) -> str | list[Message] | None:
    """What a record asks, as it stands before the answer in training. A chat may end with its answer."""
    order = ["messages", "conversations", "instruction", "prompt"]
    if fields.has("completion"):
        order.insert(1, "prompt")
    key = fields.first_of(*order)
    if key not in fields:
        return None
    if key == "instruction":
        return _instructions(fields)
    if key == "prompt" and not fields.holds_messages(key):
        return fields.text(key)
    return fields.messages(key)


def preference(fields: Fields, answer: str, other: str) -> Pair | Chat:
    """The example that the column `answer` makes. Without a column of its own, the prompt is what `other` shares."""
    asked = prompt(fields) if any(map(fields.has, SHAPE_COLUMNS)) else None
    if isinstance(asked, list) and asked and asked[-1]["role"] == "assistant" and "prompt" not in fields.used:
        asked = asked[:-1]  # Many datasets also have the chosen chat whole.
    if not fields.holds_messages(answer):
        text = fields.text(answer)
        if isinstance(asked, list):
            return chat([*asked, {"role": "assistant", "content": text}], len(asked), fields)
        if asked is None:
            asked = _shared_words(text, str(fields.get(other, "")))
            text = text[len(asked) :]
        return Pair(asked, text, fields.place)

    messages = fields.messages(answer)
    if isinstance(asked, str) and any(message["role"] == "user" for message in messages):
        fields.used.discard("prompt")
        asked = None
    if asked is None:
        others = Fields(fields, fields.place).messages(other) if fields.holds_messages(other) else messages
        return chat(messages, _shared_messages(messages[:-1], others), fields)
    if isinstance(asked, str):
        asked = [{"role": "user", "content": asked}]
    is_whole = messages[: len(asked)] == asked
    return chat(messages if is_whole else asked + messages, len(asked), fields)


def chat(messages: list[Message], first_answer: int, fields: Fields) -> Chat:
    system = fields.first_of("system", "system_prompt")
    if fields.get(system) and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": fields.text(system)}, *messages]
        first_answer += 1
    own = fields.nested("chat_template_kwargs") or {}
    lists = {key: value for key in ("tools", "documents") if (value := fields.nested(key))}
    if not isinstance(own, dict) or not all(isinstance(value, list) for value in lists.values()):
        raise InputError(
            f'{fields.place}: "tools" and "documents" should be lists, and "chat_template_kwargs" an object'
        )
    return Chat(messages, first_answer, own | lists, fields.place)


def mapped_shape(mapped: Collection[str]) -> str | None:
    """The shape that the user has chosen, by naming one of its columns in `data.columns`."""
    if not mapped:
        return None
    return next((shape for shape, names in SHAPES.items() if set(names) & set(mapped)), None)


def common_length(first: str, second: str) -> int:
    """How many characters the two begin with alike."""
    length, end = 0, min(len(first), len(second))
    while length < end and first[length : length + _STRIDE] == second[length : length + _STRIDE]:
        length += _STRIDE
    while length < end and first[length] == second[length]:
        length += 1
    return min(length, end)


def _is_preference(fields: Fields, shape: str | None) -> bool:
    """Whether `chosen` is the record's only answer."""
    if not fields.has("chosen"):
        return "chosen" in fields and shape is None
    if shape in _CHAT_COLUMNS and fields.has(_CHAT_COLUMNS[shape]):
        return any(message["role"] != "assistant" for message in fields.messages(_CHAT_COLUMNS[shape])[-1:])
    return not any(map(fields.has, ("completion", "output", "text")))


def _pair(fields: Fields) -> Pair | Chat:
    if fields.holds_messages("prompt") and fields.holds_messages("completion"):
        asked = fields.messages("prompt")
        return chat(asked + fields.messages("completion"), len(asked), fields)
    if fields.holds_text("prompt") and fields.holds_text("completion"):
        return Pair(fields.text("prompt"), fields.text("completion"), fields.place)
    raise InputError(f'{fields.place} needs a "prompt" and a "completion": two strings, or two lists of messages')


def _instructions(fields: Fields) -> list[Message]:
    """An Alpaca record's messages, but for its answer."""
    parts = [fields.text(key) for key in ("instruction", "input") if fields.get(key, "") != ""]
    if fields.has("context") and fields["context"] not in (fields.get("instruction"), fields.get("input")):
        parts.append(fields.text("context"))
    history = fields.nested("history") or []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise InputError(f'{fields.place}: "history" should be a list of [question, answer] pairs')
    messages = []
    for question, answer in history:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages_of([*messages, {"role": "user", "content": "\n\n".join(parts)}], fields.place)


def _shared_words(first: str, second: str) -> str:
    """The space before the first word that differs belongs to the answer, as tokenizers have it."""
    shared = first[: common_length(first, second)]
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1, 0)]


def _shared_messages(first: list[Message], second: list[Message]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))

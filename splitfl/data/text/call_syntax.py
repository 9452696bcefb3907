"""How a chat template writes tool calls, found by having it write some. So the server reads what training taught."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.text.chat_template import MARK, TEMPLATE_REMEDY, ChatTemplate
from splitfl.data.text.messages import Message, from_json
from splitfl.data.text.records import common_length

_NAME, _ID, _ARGUMENTS = "probed_tool", "probedid0", {"probed_key": "probed_value"}
_SLOTS = re.compile(rf'({_NAME}|{_ID}|\{{\s*"probed_key"\s*:\s*"probed_value"\s*\}})')
_ID_MEMBER = re.compile(rf',\s*"id":\s*"{_ID}"|"id":\s*"{_ID}",\s*')
_WORD = re.compile(r"[\w.-]+")
# This much of a text is enough to tell that it opens no call.
_OPENING_CHARACTERS = 128


class Slot(Enum):
    NAME = auto()
    ID = auto()
    ARGUMENTS = auto()


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallSyntax(NamedTuple):
    """Calls are written as `lead`, `opening`, a `body` for each with `between` between them, and `closing`."""

    # What any answer starts with, such as an empty thought.
    lead: str
    opening: str
    body: list[str | Slot]
    # None if the template takes only one call in a message.
    between: str | None
    closing: str

    @property
    def is_marked(self) -> bool:
        """Bare JSON, as Llama 3 writes it, is a call only at the start of an answer."""
        return not re.match(r'[\s\[]*(\{|")', self.opening)

    @property
    def literals(self) -> list[str]:
        inner = [part for part in self.body if isinstance(part, str)]
        return [self.lead, self.opening, *inner, self.between or "", self.closing]

    def read(self, text: str, names: Collection[str]) -> tuple[list[Call], str]:
        """The whole calls of the tools `names` with which the text starts, and the rest of it."""
        calls, done = list[Call](), 0
        at = _after(self.opening, text, 0)
        while at is not None:
            call, at = self._call(text, at)
            if call is None or call.name not in names:
                break
            calls.append(call)
            done = _after(self.closing, text, at) or at
            at = None if self.between is None else _after(self.between, text, at)
        return calls, text[done:]

    def _call(self, text: str, start: int) -> tuple[Call | None, int]:
        found, at = dict[str | Slot, Any](), start
        for part in self.body:
            found[part], stop = _read_part(part, text, at)
            if stop is None:
                return None, start
            at = stop
        return Call(found[Slot.NAME], found[Slot.ARGUMENTS]), at


def syntaxes(template: ChatTemplate, keywords: Mapping[str, Any], ends: Sequence[str]) -> list[CallSyntax]:
    """The usual one first, then its variants. `ends` are the tokens at which an answer ends."""
    parameters = {"type": "object", "properties": {"probed_key": {"type": "string", "description": "Its key."}}}
    tool = {"type": "function", "function": {"name": _NAME, "description": "Finds it.", "parameters": parameters}}
    keywords = {**keywords, "tools": [tool]}

    def written(message: Message) -> str:
        text = template.answer({"role": "assistant"} | message, keywords) or ""
        return text[: min((text.index(end) for end in ends if end in text), default=None)].rstrip()

    lead, found = written({"content": MARK}).rpartition(MARK)[0], list[CallSyntax]()
    # Some templates keep the order of the keys in the training data.
    for function in ({"name": _NAME, "arguments": _ARGUMENTS}, {"arguments": _ARGUMENTS, "name": _NAME}):
        call = {"id": _ID, "type": "function", "function": function}
        one, two = written({"tool_calls": [call]}), written({"tool_calls": [call, call]})
        found += _syntax(lead, one, two)
        # Mistral's templates show a call's id, and its own models write none.
        found += _syntax(lead, _ID_MEMBER.sub("", one), _ID_MEMBER.sub("", two))
    if not found:
        raise InputError(
            f"the model's chat template does not write tool calls with a name and JSON arguments; {TEMPLATE_REMEDY}"
        )
    return [syntax for index, syntax in enumerate(found) if syntax not in found[:index]]


def words(literal: str) -> list[str]:
    """A model may put other white space between these than its template does."""
    return re.findall(r"\w+|\S", literal)


def _syntax(lead: str, one: str, two: str) -> Iterator[CallSyntax]:
    """From an answer with one call, and one with two."""
    if not one.startswith(lead):
        lead = one[: common_length(one, lead)] if lead.isspace() else ""
    parts, doubled = _parts(one.removeprefix(lead)), _parts(two.removeprefix(lead))
    if Slot.NAME in parts and Slot.ARGUMENTS in parts:
        opening, *body, closing = parts
        between = str(doubled[len(body) + 1]) if len(doubled) == 2 * len(body) + 3 else None
        if words(str(opening)):
            yield CallSyntax(lead, str(opening), body, between, str(closing))


def _parts(text: str) -> list[str | Slot]:
    """Literals and slots in turn."""
    slots = {_NAME: Slot.NAME, _ID: Slot.ID}
    return [slots.get(part, Slot.ARGUMENTS) if index % 2 else part for index, part in enumerate(_SLOTS.split(text))]


def _after(literal: str, text: str, at: int) -> int | None:
    match = re.compile("".join(rf"\s*{re.escape(word)}" for word in words(literal))).match(text, at)
    return match.end() if match else None


def _read_part(part: str | Slot, text: str, at: int) -> tuple[Any, int | None]:
    """Its value and its end, which is None if the text has something else there."""
    if isinstance(part, str):
        return part, _after(part, text, at)
    at = len(text) - len(text[at:].lstrip())
    if part is not Slot.ARGUMENTS:
        match = _WORD.match(text, at)
        return (match[0], match.end()) if match else (None, None)
    try:
        stop = json.JSONDecoder().raw_decode(text, at)[1]
        value = from_json(text[at:stop])
    except (ValueError, RecursionError):
        return None, None
    return value, stop if isinstance(value, dict) else None


class CallReader:
    """Splits an answer, as it is written, into text and calls. From where a call may start, all is held back."""

    def __init__(self, variants: Sequence[CallSyntax], names: Collection[str]) -> None:
        self._variants, self._names = variants, names
        self._openings = {"".join(words(syntax.opening)) for syntax in variants}
        self._held, self._has_shown = "", False

    def add(self, text: str) -> str:
        """Returns what is certainly no part of a call."""
        self._held += text
        start = next((at for at in range(len(self._held)) if self._may_open(at)), len(self._held))
        shown, self._held = self._held[:start], self._held[start:]
        self._has_shown |= bool(shown)
        return shown

    def finish(self) -> tuple[str, list[Call]]:
        """The text that was held back, and the calls. What only looks like a call is text."""
        text, rest, calls = "", self._held, list[Call]()
        while rest:
            readings = [syntax.read(rest.removeprefix(syntax.lead), self._names) for syntax in self._variants]
            found, after = min(readings, key=lambda reading: (-len(reading[0]), len(reading[1])))
            if found:
                calls, rest = calls + found, after
            else:
                self._held, self._has_shown = "", True
                text += rest[0] + self.add(rest[1:])
                rest = self._held
        return text.rstrip() if calls else text, calls

    def _may_open(self, at: int) -> bool:
        is_first, usual = not (at or self._has_shown), self._variants[0]
        if not (is_first or usual.is_marked):
            return False
        openings = self._openings | {"".join(words(usual.lead)) + one for one in self._openings if is_first}
        text = "".join(self._held[at : at + _OPENING_CHARACTERS].split())
        return any(text.startswith(opening) or opening.startswith(text) for opening in openings)

"""Renders a chat as transformers does, and finds in it what the assistant would have to generate.

transformers' own renderer cannot be given a fixed date, so a template that prints one would change a run's data daily.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from splitfl.core.errors import InputError
from splitfl.data.text.records import Chat, Message, is_parts
from splitfl.data.text.tokenizer import Tokenizer

# For a tokenizer that has no template of its own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
# A noncharacter: Unicode keeps it for a program's own use.
MARK = "\ufdd0"
_ROLES = {"system", "developer", "user", "assistant", "tool"}
# The variable through which a `generation` block reports its text.
_RECORDER = "splitfl_generation"

Span = tuple[int, int]


class Rendered(NamedTuple):
    text: str
    # The characters that the loss counts.
    answers: list[Span]


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, keywords: Mapping[str, Any] | None = None, day: date | None = None
    ) -> None:
        """`day` is what the template's `strftime_now` sees. It is fixed, so that a run's data stays the same."""
        # A model's own template opens the document itself.
        self.source = tokenizer.chat_templates.get("default") or tokenizer.prefix_text + PLAIN_TEMPLATE
        self._for_tools = tokenizer.chat_templates.get("tool_use", self.source)
        now = datetime.combine(day or date.today(), datetime.min.time())
        self._variables: dict[str, Any] = {"strftime_now": now.strftime, "tools": None, "documents": None}
        self._variables |= {**tokenizer.named_tokens, **(keywords or {})}
        self._tokenizer = tokenizer
        tokens = "|".join(map(re.escape, sorted(tokenizer.added_tokens.values(), key=len, reverse=True))) or "(?!)"
        self._closer, self._closers = re.compile(rf"\s*({tokens})"), tuple(tokenizer.added_tokens.values())

    @property
    def uses_the_date(self) -> bool:
        return "strftime_now" in self.source + self._for_tools

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The token with which the template ends an answer."""
        with suppress(InputError):
            text = self._render(Chat(_exchange(MARK), 0, {}, ""), None, False)
            if MARK in text and (match := self._closer.match(text.rpartition(MARK)[2])):
                return next(id_ for id_, token in self._tokenizer.added_tokens.items() if token == match[1])
        return None

    def prompt(self, messages: list[Message]) -> str:
        return self._render(Chat(messages, 0, {}, "the prompt"), None, True)

    def render(self, chat: Chat, on_note: Callable[[str], None]) -> Rendered:
        """`on_note` is told what the template does not know or leaves out."""
        source = self._source_for(chat)
        if not self._takes_parts:
            chat = chat._replace(messages=[_with_plain_content(message) for message in chat.messages])
        strangers = {m["role"] for m in chat.messages if not (m["role"] in _ROLES or _names(source, m["role"]))}
        turns = [i for i, m in enumerate(chat.messages) if i >= chat.first_answer and m["role"] == "assistant"]
        if not turns:
            unknown = f", and the chat template does not know the role {min(strangers)!r:.40}" if strangers else ""
            raise InputError(f"{chat.place} has no message from the assistant to learn from{unknown}")
        tagged: list[Span] = []
        text = self._render(chat, None, False, tagged)
        for role in strangers:
            on_note(
                f"have the role {role!r:.40}, which the chat template does not know; they are not learnt as answers"
            )
        for what in _left_out(chat, text, source):
            on_note(f"have {what} that the chat template leaves out")
        learnt = [turn for turn in turns if chat.messages[turn].get("weight") != 0]
        if learnt != turns or not re.search(r"\{%[-+]?\s*generation\b", source):
            return Rendered(text, [self._added_by(chat, turn, text) for turn in learnt])
        start = self._added_by(chat, turns[0], text)[0] if chat.first_answer else 0
        return Rendered(text, [span for span in tagged if span[1] > start])

    def _added_by(self, chat: Chat, turn: int, text: str) -> Span:
        """What that turn adds to the prompt before it, up to the token that ends it."""
        prompt = through = None
        with suppress(InputError):  # A template may refuse a chat that is empty, or that ends there.
            prompt = self._render(chat, turn, True)
        with suppress(InputError):
            through = text if turn + 1 == len(chat.messages) else self._render(chat, turn + 1, False)
        start = len(prompt) if prompt and text.startswith(prompt) else None
        stop = len(through) if through and text.startswith(through) else None
        if start is None or stop is None:
            # The template rewrites earlier turns, as when it drops their reasoning. Find this one by replacing it.
            messages = [*chat.messages[:turn], {"role": "assistant", "content": MARK}, *chat.messages[turn + 1 :]]
            other = self._render(chat._replace(messages=messages), None, False)
            first = _common_length(text, other)
            last = len(text) - _common_length(text[first:][::-1], other[first:][::-1])
            start = len(text[:first].removesuffix(self._lead_in)) if start is None else start
            if not stop:
                match = self._closer.match(text, last)
                stop = match.end() if match else last
        closed = text[start:stop].rstrip()
        return start, start + len(closed) if closed.endswith(self._closers) else stop

    @functools.cached_property
    def _lead_in(self) -> str:
        """What the template puts between a prompt and the answer's own text, such as a space."""
        with suppress(InputError):
            prompt, text = self.prompt(_exchange(MARK)[:1]), self._render(Chat(_exchange(MARK), 0, {}, ""), None, False)
            return text[len(prompt) :].partition(MARK)[0] if text.startswith(prompt) and MARK in text else ""
        return ""

    def _source_for(self, chat: Chat) -> str:
        return self._for_tools if "tools" in chat.keywords else self.source

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Most templates take only a string as a message's content."""
        with suppress(InputError):
            contents = MARK, [{"type": "text", "text": MARK}]
            return len({self._render(Chat(_exchange(content), 0, {}, ""), None, False) for content in contents}) == 1
        return False

    def _render(self, chat: Chat, count: int | None, open_ended: bool, tagged: list[Span] | None = None) -> str:
        """The first `count` messages. The places of the template's `generation` blocks are added to `tagged`."""
        pieces, length = list[str](), 0

        def record(text: str) -> None:
            if tagged is not None:
                tagged.append((length, length + len(text)))

        given = {"messages": chat.messages[:count], "add_generation_prompt": open_ended, _RECORDER: record}
        try:
            for piece in _compiled(self._source_for(chat)).generate(self._variables | chat.keywords | given):
                pieces.append(piece)
                length += len(piece)
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, RecursionError) as error:
            raise InputError(f"{chat.place} does not fit the tokenizer's chat template: {error}") from None
        return "".join(pieces)


def with_defaults(source: str, keywords: Mapping[str, Any]) -> str:
    """The same template, for a program that does not pass these keywords."""
    lines = (
        f"{{%- if {key} is undefined or {key} is none %}}{{%- set {key} = {value!r} %}}{{%- endif %}}"
        for key, value in keywords.items()
    )
    return "".join([*lines, "{{ '' }}", source]) if keywords else source


def _exchange(answer: object) -> list[Message]:
    return [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]


def _with_plain_content(message: Message) -> Message:
    parts: Any = message.get("content")
    return message | {"content": "".join(part["text"] for part in parts)} if is_parts(parts) else message


def _names(source: str, word: str) -> bool:
    return f"'{word}'" in source or f'"{word}"' in source


def _left_out(chat: Chat, text: str, source: str) -> set[str]:
    def shown(value: object) -> bool:
        words = value.replace("<think>", " ").replace("</think>", " ").split() if isinstance(value, str) else []
        return all(
            word in text or json.dumps(word, ensure_ascii=False)[1:-1] in text for word in words[:5] + words[-5:]
        )

    found: set[str] = {key for key in ("tools", "documents") if key in chat.keywords and key not in source}
    for message in chat.messages:
        found |= {"tool calls"} if message.get("tool_calls") and "tool_calls" not in source else set()
        found |= set() if shown(message.get("reasoning_content")) else {"reasoning"}
        found |= set() if shown(message.get("content")) else {f"text in the role {message['role']:.40}"}
    return found


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        call = self.call_method("_emit", [nodes.Name(_RECORDER, "load")])
        return nodes.CallBlock(call, [], [], parser.parse_statements(("name:endgeneration",), True), lineno=line)

    def _emit(self, record: Callable[[str], None], caller: Callable[[], str]) -> str:
        text = caller()
        record(text)
        return text


class _Dict:
    """In place of the class, whose unbound methods would let a template change what it is given."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **values: Any) -> dict[Any, Any]:
        return dict(*args, **values)


class _Namespace(Namespace):
    """Python and Jinja look for hooks under names that start with an underscore, so a template may set none."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise TemplateError(f"a namespace may not hold {name!r:.60}")
        super().__setitem__(name, value)


@functools.cache
def _compiled(source: str) -> Template:
    def refuse(reason: str) -> NoReturn:
        raise TemplateError(reason)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML and sorts the keys."""
        allowed = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
        return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)

    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = to_json
    return sandbox.from_string(source, {"raise_exception": refuse, "dict": _Dict(), "namespace": _Namespace})

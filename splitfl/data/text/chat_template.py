"""Renders a chat as transformers does, and finds in it what the assistant would have to generate.

transformers' own renderer cannot be given a fixed date, so a template that prints one would change a run's data daily.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from splitfl.core.errors import InputError
from splitfl.data.text.feedback import MESSAGE_FLAGS
from splitfl.data.text.messages import REASONING_KEYS, Message, is_parts, plain_content
from splitfl.data.text.records import Chat, common_length
from splitfl.data.text.tokenizer import Tokenizer
from splitfl.data.text.tool_calls import CallForm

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
# Each answer that a row holds costs a rendering of the chat before it, or under some templates of the whole chat.
MAX_ANSWERS_IN_A_ROW, MAX_REWRITTEN_MESSAGES = 1 << 10, 1 << 13
# The text of this many of a chat's messages is looked for in what the template has made of it.
_SOUGHT_MESSAGES = 50
_USUAL_KEYS = {"role", "content", "tool_calls", "function_call", "tool_call_id", *REASONING_KEYS, *MESSAGE_FLAGS}
_OF_TOOLS = {"tools", "tool calls", "text in the role tool"}
TEMPLATE_REMEDY = "tune the model with a data.chat_template that has tools, such as Qwen2.5's"

Span = tuple[int, int]


class Rendered(NamedTuple):
    # As much of it as is needed.
    text: str
    # The characters that the loss counts. The last may lie past the text's end.
    answers: list[Span]


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        keywords: Mapping[str, Any] | None = None,
        day: date | None = None,
        limits_turns: bool = True,
    ) -> None:
        """`day` is what the template's `strftime_now` sees. It is fixed, so that a run's data stays the same."""
        # A model's own template opens the document itself.
        self.source = tokenizer.chat_templates.get("default") or tokenizer.prefix_text + PLAIN_TEMPLATE
        self._for_tools = tokenizer.chat_templates.get("tool_use", self.source)
        now = datetime.combine(day or date.today(), datetime.min.time())
        self._variables: dict[str, Any] = {"strftime_now": now.strftime, "tools": None, "documents": None}
        self._variables |= {**tokenizer.named_tokens, **(keywords or {})}
        self._tokenizer, self._limits_turns = tokenizer, limits_turns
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

    def prompt(self, messages: list[Message], keywords: Mapping[str, Any] | None = None) -> str:
        """Up to where the next answer starts. Tools, calls and results that the template leaves out are refused."""
        chat = self.fitted(Chat(messages, 0, dict(keywords or {}), "the prompt"))
        text = self._render(chat, None, True)
        if lost := sorted(_left_out(chat, text, self._source_for(chat)) & _OF_TOOLS):
            raise InputError(f"the model's chat template leaves out {lost[0]}; {TEMPLATE_REMEDY}")
        return text

    def answer(self, message: Message, keywords: Mapping[str, Any]) -> str | None:
        """What follows the prompt in training, when that message answers a question. None if it is refused."""
        chat = self.fitted(Chat([_exchange("")[0], message], 0, dict(keywords), ""))
        with suppress(InputError):
            text = self._render(chat, None, False)
            return text[common_length(text, self._render(chat, 1, True)) :]
        return None

    def fitted(self, chat: Chat) -> Chat:
        """With its tool calls and its empty contents in the form that the template wants."""
        return self._call_form.applied_to(chat)

    def render(self, chat: Chat, on_note: Callable[[str], None], needed: Callable[[str], str]) -> Rendered:
        """`on_note` is told what the template does not know or leaves out. `needed` cuts a text to what a row holds."""
        chat, source = self.fitted(chat), self._source_for(chat)
        if self._call_form.has_broken_arguments(chat):
            on_note("have tool arguments that are no JSON object, and are learnt as text")
        if not self._takes_parts:
            chat = chat._replace(messages=[_with_plain_content(message) for message in chat.messages])
        strangers = {role for role in {m["role"] for m in chat.messages} - _ROLES if not _names(source, role)}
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
        for what in sorted(_left_out(chat, text, source)):
            on_note(f"have {what} that the chat template leaves out")
        learnt = [turn for turn in turns if chat.messages[turn].get("weight") != 0]
        kept = needed(text)
        if learnt != turns or not re.search(r"\{%[-+]?\s*generation\b", source):
            self._check_turns(chat, learnt, len(kept))
            spans: Iterable[Span] = (self._added_by(chat, turn, text) for turn in learnt)
        else:
            start = self._added_by(chat, turns[0], text)[0] if chat.first_answer else 0
            spans = (span for span in tagged if span[1] > start)
        answers = []
        for span in spans:
            answers.append(span)
            if span[1] > len(kept):
                break
        return Rendered(kept, answers)

    def _check_turns(self, chat: Chat, learnt: list[int], kept: int) -> None:
        if not self._limits_turns or len(learnt) <= MAX_ANSWERS_IN_A_ROW:
            return
        if len(self._render(chat, learnt[MAX_ANSWERS_IN_A_ROW], False)) < kept:
            raise InputError(
                f"{chat.place} has more than the limit of {MAX_ANSWERS_IN_A_ROW:,} answers near its start;"
                " split the chat, or lower data.seq_length"
            )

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
            if self._limits_turns and len(chat.messages) > MAX_REWRITTEN_MESSAGES:
                raise InputError(
                    f"{chat.place} has more than {MAX_REWRITTEN_MESSAGES:,} messages, which is the limit for a chat"
                    " template that rewrites earlier turns; split the chat"
                )
            messages = [*chat.messages[:turn], {"role": "assistant", "content": MARK}, *chat.messages[turn + 1 :]]
            other = self._render(chat._replace(messages=messages), None, False)
            first = common_length(text, other)
            last = len(text) - common_length(text[first:][::-1], other[first:][::-1])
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
    def _call_form(self) -> CallForm:
        def rendered(chat: Chat) -> str | None:
            with suppress(InputError):
                return self._render(chat, None, False)
            return None

        return CallForm.of(rendered)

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
    return message | {"content": plain_content(message)} if is_parts(message.get("content")) else message


def _names(source: str, word: str) -> bool:
    return f"'{word}'" in source or f'"{word}"' in source


def _left_out(chat: Chat, text: str, source: str) -> set[str]:
    def shown(value: object) -> bool:
        text_of_value = value.replace("<think>", " ").replace("</think>", " ") if isinstance(value, str) else ""
        words = text_of_value.split(maxsplit=5)[:5] + text_of_value.rsplit(maxsplit=5)[-5:]
        return all(word in text or json.dumps(word, ensure_ascii=False)[1:-1] in text for word in words)

    found: set[str] = {key for key in ("tools", "documents") if key in chat.keywords and key not in source}
    if "tool_calls" not in source and any(message.get("tool_calls") for message in chat.messages):
        found.add("tool calls")
    for message in chat.messages[:_SOUGHT_MESSAGES]:
        if not shown(message.get("reasoning_content")):
            found.add("reasoning")
        if not shown(message.get("content")):
            found.add(f"text in the role {message['role']:.40}")
    keys = {key for message in chat.messages for key in message} - _USUAL_KEYS
    if unused := sorted(key for key in keys if f".{key}" not in source and not _names(source, key)):
        found.add(f"keys in their messages ({', '.join(unused):.200})")
    return found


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

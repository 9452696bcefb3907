"""Constrained decoding, by llguidance: the tokens that keep an answer valid JSON, or calls of the given tools."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.text.call_syntax import CallSyntax, Slot, words
from splitfl.data.text.spellings import Spellings

# A weak model that may write any white space can write nothing else until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "TEXT: /(?s:.*)/"


class Arguments(NamedTuple):
    """What a tool may be given."""

    schema: dict[str, Any]
    # If not, the keywords that cannot be enforced are passed over.
    is_strict: bool


def for_json(schema: Mapping[str, Any]) -> str:
    """SentencePiece starts an answer with a space."""
    return f'start: " "? value\nvalue: {_json(schema, True)}'


def for_calls(syntax: CallSyntax, tools: Mapping[str, Arguments], is_single: bool) -> str:
    """An answer that is calls, and nothing else."""
    return f"start: {_text(syntax.lead + syntax.opening)} calls\n{_calls(syntax, tools, is_single)}"


def for_text_or_calls(syntax: CallSyntax, tools: Mapping[str, Arguments], is_single: bool) -> list[str]:
    """Any text, until it opens a call."""
    opening = r" /\s*/ ".join(map(_text, words(syntax.opening)))
    if syntax.opening[-1].isspace():
        rest = f'" "? calls\n{_calls(syntax, tools, is_single)}'
    else:
        rest = f"calls\n{_calls(syntax, tools, is_single)}"
    if syntax.is_marked:
        return [f"start: TEXT | opened {rest}\nopened[lazy]: TEXT {opening}\n{_ANY_TEXT}"]
    opened = rf"OPENED: /\s*/ {opening}"
    return [f"start: OPENED {rest}\n{opened}", f"start: OTHER\nOTHER: TEXT & ~(OPENED TEXT)\n{opened}\n{_ANY_TEXT}"]


def _calls(syntax: CallSyntax, tools: Mapping[str, Arguments], is_single: bool) -> str:
    """The rule `calls`, for what follows the opening."""
    more = "" if is_single or syntax.between is None else f"({_text(syntax.between)} call)*"
    rules = [f"calls: call {more} {_text(syntax.closing)}"]
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(tools))))
    for index, (name, arguments) in enumerate(tools.items()):
        slots = {Slot.NAME: _text(name), Slot.ID: "/[A-Za-z0-9]{9}/", Slot.ARGUMENTS: f"arguments_{index}"}
        parts = [slots[part] if isinstance(part, Slot) else _text(part) for part in syntax.body]
        rules.append(f"call_{index}: {' '.join(parts)}")
        rules.append(f"arguments_{index}: {_json(arguments.schema, arguments.is_strict)}")
    return "\n".join(rules)


def _text(literal: str) -> str:
    """A lexeme for each character, since the lexer is greedy and one literal may start as another does."""
    return " ".join(json.dumps(character, ensure_ascii=False) for character in literal)


def _json(schema: Mapping[str, Any], is_strict: bool) -> str:
    options = _SPACING | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


class Constraint:
    """One answer, which must fit one of the grammars."""

    def __init__(
        self, grammars: Sequence[str], spellings: Spellings, ends: Collection[int], hidden: Collection[int]
    ) -> None:
        """An answer ends at one of `ends`. The text would leave out the tokens `hidden`."""
        from llguidance import LLMatcher, LLParserLimits

        limits, self._size = LLParserLimits(verbose_errors=False), len(spellings.tokens)
        self._matchers = [LLMatcher(spellings.for_grammars, one, log_level=0, limits=limits) for one in grammars]
        self._ends, self._hidden = ([id_ for id_ in ids if id_ < self._size] for ids in (ends, hidden))
        self._masks: list[np.ndarray] = []
        self._check()

    @property
    def is_complete(self) -> bool:
        """Whether nothing may follow."""
        return all(matcher.is_stopped() for matcher in self._matchers)

    def applied_to(self, logits: np.ndarray) -> np.ndarray:
        self._masks = [np.frombuffer(one.compute_logit_bias(), np.uint8)[: self._size] > 0 for one in self._matchers]
        self._check()
        allowed = np.any(self._masks, axis=0)
        allowed[self._hidden] = False
        allowed[self._ends] = any(matcher.is_accepting() for matcher in self._matchers)
        if not allowed.any():
            raise InputError("the model has no token with which to go on within the schema; loosen the schema")
        return np.where(allowed, logits[: self._size], -np.inf)

    def add(self, token: int) -> None:
        """It was picked from the last logits."""
        self._matchers = [matcher for matcher, mask in zip(self._matchers, self._masks, strict=True) if mask[token]]
        for matcher in self._matchers:
            matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                problem = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
                raise InputError(f"the schema cannot be enforced ({problem:.300}); simplify it")

"""Ollama's Modelfile. Ollama renders chats with Go templates, so one is derived from what the Jinja template gives."""

import json
from contextlib import suppress
from typing import NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.text.chat_template import MARK
from splitfl.models.gguf.prompts import Prompts

FILE = "Modelfile"


class Frame(NamedTuple):
    """The texts that a template puts around the messages of a chat."""

    opening: str
    # In place of the opening: before and after a system message. None if the template has no place for one.
    system: list[str] | None
    after_question: str
    after_answer: str
    after_last_question: str


def text(weights: str, prompts: Prompts) -> str | None:
    """For the file `weights` beside it. None if the chat template does more than put fixed texts around messages."""
    frame = _frame(prompts)
    if not frame:
        return None
    lines = [f"FROM ./{weights}", f'TEMPLATE """{_go_template(frame)}"""', "PARAMETER repeat_penalty 1"]
    lines += [f'PARAMETER stop "{stop}"' for stop in prompts.stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _frame(prompts: Prompts) -> Frame | None:
    def around(*roles: str) -> list[str]:
        with suppress(InputError):
            return prompts.chat([{"role": role, "content": MARK} for role in roles]).split(MARK)
        return []

    turn = "user", "assistant"
    found = around(*turn, "user")
    if len(found) != 4:
        return None
    opening, after_question, after_answer, last = found
    rest = [after_question, after_answer, after_question, after_answer, last]
    if around("user") != [opening, last] or around(*turn, *turn, "user") != [opening, *rest]:
        return None
    system = around("system", "user")[:2]
    if around("system", *turn, *turn, "user") == [*system, *rest] and around("system", "user") == [*system, last]:
        return Frame(opening, system, after_question, after_answer, last)
    # A template may refuse a system message, or leave it out. It may not move it from turn to turn.
    if around("system", "user") in ([], [opening, last]):
        return Frame(opening, None, after_question, after_answer, last)
    return None


def _go_template(frame: Frame) -> str:
    def literal(text: str) -> str:
        return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"

    opening = literal(frame.opening)
    if frame.system:
        before, after = map(literal, frame.system)
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    lines = [
        opening,
        "{{- range $i, $_ := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if and (eq .Role "user") $last }}{{ .Content }}' + literal(frame.after_last_question),
        '{{- else if eq .Role "user" }}{{ .Content }}' + literal(frame.after_question),
        '{{- else if and (eq .Role "assistant") $last }}{{ .Content }}',
        '{{- else if eq .Role "assistant" }}{{ .Content }}' + literal(frame.after_answer),
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)

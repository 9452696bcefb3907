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
    after_question: str
    after_answer: str
    after_last_question: str
    # Before and after a system message. It takes the opening's place, or goes before the last question, as in Mistral.
    first_system: tuple[str, str] | None = None
    last_system: tuple[str, str] | None = None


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
    frame = Frame(opening, after_question, after_answer, last)
    short, long = around("system", "user"), around("system", *turn, *turn, "user")
    if short in ([], [opening, last]):  # The template refuses a system message, or leaves it out.
        return frame
    if short[2:] != [last]:
        return None
    before, after = short[:2]
    if long == [before, after, *rest]:
        return frame._replace(first_system=(before, after))
    lead = before.removeprefix(opening)
    if before.startswith(opening) and long == [opening, *rest[:3], after_answer + lead, after, last]:
        return frame._replace(last_system=(lead, after))
    return None


def _go_template(frame: Frame) -> str:
    def literal(text: str) -> str:
        return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"

    def system_or(otherwise: str, around: tuple[str, str] | None) -> str:
        if not around:
            return otherwise
        before, after = map(literal, around)
        return "{{ if $.System }}" + before + "{{ $.System }}" + after + "{{ else }}" + otherwise + "{{ end }}"

    last_question = system_or("", frame.last_system) + "{{ .Content }}" + literal(frame.after_last_question)
    lines = [
        system_or(literal(frame.opening), frame.first_system),
        "{{- range $i, $_ := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if and (eq .Role "user") $last }}' + last_question,
        '{{- else if eq .Role "user" }}{{ .Content }}' + literal(frame.after_question),
        '{{- else if and (eq .Role "assistant") $last }}{{ .Content }}',
        '{{- else if eq .Role "assistant" }}{{ .Content }}' + literal(frame.after_answer),
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)

"""The prompts that `splitfl predict` has a language model continue. They are read as training reads them."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files import tables, unpacking
from splitfl.data.files.discovery import EVAL, FileKind, find_files
from splitfl.data.files.schema import unused_note
from splitfl.data.files.tables import column_name
from splitfl.data.text import feedback, records, sources
from splitfl.data.text.columns import KNOWN, Columns
from splitfl.data.text.messages import plain_content
from splitfl.data.text.records import Chat, Fields, Pair
from splitfl.job.resolved import ResolvedJob

# A file of prompts may have these or lack them.
_ANSWER_FIELDS = frozenset({"completion", "output", "response", "answer", "chosen", "rejected", *feedback.LABELS})
_FILES = FileKind(
    "tables, or .txt files with a prompt on each line",
    lambda path: tables.is_table(path) or unpacking.format_suffix(path) in (".txt", ""),
)

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    text: str = ""
    # Each one's role and content, up to the last that is not the assistant's.
    messages: tuple[tuple[str, str], ...] = ()
    id: str = ""


def read(job: ResolvedJob, run: Path, began_earlier: bool = False) -> list[Prompt]:
    """Those of `data.eval`: a table's rows, or a text file's lines. They need no column for the answers."""
    columns, notes = Columns.of(job, began_earlier), list[str]()
    files = find_files(job, run, EVAL, _FILES, notes.append).files
    found: list[Prompt] = []
    for path, _ in files:
        tables.check(path)
        found += _in_table(path, columns, notes.append) if tables.is_table(path) else _in_lines(path, columns)
    for note in dict.fromkeys(notes):
        log.warning("%s", note)
    if not found:
        raise InputError(f"--data is empty: there is no prompt in {files[0].path}")
    return found


def _in_lines(path: Path, columns: Columns) -> list[Prompt]:
    text = "".join(sources.text_parts(path, columns.schema.encoding))
    return [Prompt(line) for line in text.split("\n") if line.strip()]


def _in_table(path: Path, columns: Columns, on_note: Callable[[str], None]) -> Iterator[Prompt]:
    schema = columns.schema._replace(known={*columns.schema.known, "id"})
    unused: set[str] = set()
    for record in schema.table(path, on_note).records():
        place, own = record.place(path), _for_record(columns, record.value)
        cells = own.cells(record.value, place)
        fields = own.fields(cells, place)
        asked = asked_in(fields, own.key)
        left = {key: cell for key, cell in cells.items() if key not in fields.used | _ANSWER_FIELDS | {"id"}}
        filled = {key: cell for key, cell in left.items() if cell not in ("", [], {})}
        own.check(filled, asked, place, has_answer=False)
        unused.update(left.keys() - KNOWN - {""}, map(own.spelling, filled))
        yield _prompt(asked, columns.began_earlier)._replace(id=str(cells.get("id", "")))
    if unused:
        on_note(unused_note(path, unused))


def _for_record(columns: Columns, value: Any) -> Columns:
    """Without the mappings that a file of prompts does not need: of answers, and of what has splitfl's name already."""
    names = set(map(column_name, value)) if isinstance(value, dict) else set()
    fields = {}
    for name, field in columns.schema.fields.items():
        if names & set(field.names) or not (name in _ANSWER_FIELDS or name in names):
            fields[name] = field
    return columns._replace(schema=columns.schema._replace(fields=fields))


def asked_in(fields: Fields, columns_key: str) -> str | Pair | Chat:
    """With no answer. A plain text is continued as it stands."""
    if not fields.has("prompt") and records.shape_of(fields) == "text":
        return fields.text("text")
    asked = records.prompt(fields)
    if fields.has("chosen") and not isinstance(asked, list):
        example = records.preference(fields, "chosen", "rejected")
        if isinstance(example, Chat):
            return example._replace(messages=example.messages[: example.first_answer])
        asked = example.prompt
    if asked is None:
        raise InputError(
            f"{fields.place} should have a prompt, a text, an instruction or messages,"
            f" but it has {', '.join(fields) or 'nothing':.200}; name the prompts' column in {columns_key}"
        )
    if isinstance(asked, str):
        return Pair(asked, "", fields.place)
    has_answer = bool(asked) and asked[-1]["role"] == "assistant" and "prompt" not in fields.used
    return records.chat(asked[:-1] if has_answer else asked, 0, fields)


def _prompt(asked: str | Pair | Chat, began_earlier: bool) -> Prompt:
    if not isinstance(asked, Chat):
        return Prompt(asked if isinstance(asked, str) else asked.prompt)
    if not asked.messages:
        raise InputError(f"{asked.place} has no message to answer")
    extras = [key if key in ("tools", "documents") else "chat_template_kwargs" for key in asked.keywords]
    for message in asked.messages:
        extras += [key for key in ("tool_calls", "reasoning_content") if message.get(key)]
    if extras and not began_earlier:
        raise InputError(
            f'{asked.place} has "{extras[0]}", and predict can pass on only the roles and the texts of messages;'
            " remove it, or run the exported model"
        )
    contents = list(map(plain_content, asked.messages))
    if not all(isinstance(content, str) for content in contents):
        raise InputError(f"{asked.place} has a tool's result that is no text; write it as JSON text")
    return Prompt(messages=tuple(zip((message["role"] for message in asked.messages), contents, strict=True)))

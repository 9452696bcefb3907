"""The prompts that `splitfl predict` has a language model continue."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files import tables, unpacking
from splitfl.data.files.discovery import EVAL, FileKind, find_files
from splitfl.data.files.schema import Schema, mapped_fields
from splitfl.data.text import records
from splitfl.job.resolved import ResolvedJob

_COLUMNS = ("messages", "prompt", "text")

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    text: str = ""
    # Each one's role and content, up to the last that is not the assistant's.
    messages: tuple[tuple[str, str], ...] = ()
    id: str = ""


def read(job: ResolvedJob, run: Path) -> list[Prompt]:
    """Those of `data.eval`: a table's rows, or a text file's lines. They need no column for the answers."""
    fields = {name: field for name, field in mapped_fields(job, records.MAPPABLE).items() if name in _COLUMNS}
    schema = Schema(fields, (*_COLUMNS, "id"), "name the prompts' column in data.columns")
    notes: list[str] = []
    files = find_files(job, run, EVAL, FileKind("tables or text files"), notes.append).files
    found = [prompt for file in files for prompt in _prompts(file.path, schema, notes.append)]
    for note in dict.fromkeys(notes):
        log.warning("%s", note)
    if not found:
        raise InputError(f"--data is empty: there is no prompt in {files[0].path}")
    return found


def _prompts(path: Path, schema: Schema, on_note: Callable[[str], None]) -> Iterator[Prompt]:
    tables.check(path)
    if tables.is_table(path):
        for record in schema.table(path, on_note).records():
            place = record.place(path)
            yield _prompt(records.fields_of(record.value, schema, place), place)
        return
    with unpacking.open_text(path, schema.encoding) as file:
        yield from (Prompt(line.rstrip("\n")) for line in file if line.strip())


def _prompt(fields: dict[str, Any], place: str) -> Prompt:
    value, id_ = next((fields[name] for name in _COLUMNS if name in fields), None), str(fields.get("id", ""))
    if isinstance(value, str):
        return Prompt(value, id=id_)
    if not isinstance(value, list) or not all(
        isinstance(one, dict) and isinstance(one.get("content"), str) for one in value
    ):
        raise InputError(
            f"{place} should have a prompt, a text, or messages whose contents are texts;"
            f" it has {', '.join(fields):.200}"
        )
    messages = [(str(one.get("role", "user")).lower(), one["content"]) for one in value]
    return Prompt(
        messages=tuple(messages[:-1] if messages[-1:] and messages[-1][0] == "assistant" else messages), id=id_
    )

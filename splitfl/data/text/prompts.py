"""The prompts that `splitfl predict` has a language model continue."""

from pathlib import Path
from typing import NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files import discovery, tables, unpacking
from splitfl.data.text import records
from splitfl.job.resolved import ResolvedJob

_COLUMNS = ("messages", "prompt", "text")


class Prompt(NamedTuple):
    text: str = ""
    # Each one's role and content, up to the last that is not the assistant's.
    messages: tuple[tuple[str, str], ...] = ()
    id: str = ""


def read(job: ResolvedJob, run: Path) -> list[Prompt]:
    """Those of `data.eval`: a table's rows, or a text file's lines."""
    columns, found = job.data.columns or {}, list[Prompt]()
    for pattern in discovery.patterns(job, run, "data.eval"):
        for path in discovery.matches(pattern):
            if unpacking.format_suffix(path) not in tables.TEXT_SUFFIXES + tables.BINARY_SUFFIXES:
                with unpacking.open_text(path, None) as file:
                    found += [Prompt(line.rstrip("\n")) for line in file if line.strip()]
                continue
            wanted = {*_COLUMNS, "id", *(name.lower() for name in columns.values())}
            for record in tables.Table(path, wanted, lambda _: None).records():
                place = f"{path}, {record.unit} {record.number}"
                found.append(_prompt(records.fields_of(record.value, columns, place), place))
        if not found:
            raise InputError(f"--data: {pattern} holds no prompt")
    return found


def _prompt(fields: dict, place: str) -> Prompt:
    value, id_ = next((fields[name] for name in _COLUMNS if name in fields), None), str(fields.get("id", ""))
    if isinstance(value, str):
        return Prompt(value, id=id_)
    if not isinstance(value, list) or not all(
        isinstance(one, dict) and isinstance(one.get("content"), str) for one in value
    ):
        raise InputError(f"{place} should have a prompt, a text, or messages whose contents are texts")
    messages = [(str(one.get("role", "user")).lower(), one["content"]) for one in value]
    return Prompt(
        messages=tuple(messages[:-1] if messages[-1:] and messages[-1][0] == "assistant" else messages), id=id_
    )

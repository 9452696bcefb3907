"""Accounts for a record's columns: each is read, or named as unused, or refused because the record needs it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files.schema import Row, Schema, ignored_fields, mapped_fields
from splitfl.data.files.tables import NoSuchColumns, column_name
from splitfl.data.files.unpacking import TextEncoding
from splitfl.data.text import feedback, records
from splitfl.data.text.messages import from_json, plain_content
from splitfl.data.text.records import SHAPE_COLUMNS, SHAPES, Chat, Fields, Pair
from splitfl.job.resolved import ResolvedJob

# Without one of these, a record asks something else.
PROMPT_PARTS = ("instruction", "input", "context", "question", "system", "system_prompt", "history", "prompt")
# One of these may be what the record is meant to teach.
ANSWERS = ("completion", "output", "response", "answer", "chosen", "messages", "conversations", "text")
# What `data.columns` may map.
MAPPABLE = SHAPE_COLUMNS | {"system", "history", "tools", "documents", "context", "chosen", "rejected", "label"}
# All whose cells are looked at.
KNOWN = MAPPABLE | {*PROMPT_PARTS, *ANSWERS, *feedback.LABELS, "chat_template_kwargs"}
_PYTHON_MESSAGES = re.compile(r"\[\s*\{\s*'(role|content|from)':")


class Columns(NamedTuple):
    """How a job reads the records of a language model."""

    # Its fields are those that `data.columns` maps. All other columns go by their own names.
    schema: Schema
    # Those that are meant to be unused.
    ignored: frozenset[str] = frozenset()
    key: str = "data.columns"
    # A run that an earlier release began is refused nothing that it was allowed then.
    began_earlier: bool = False

    @classmethod
    def of(cls, job: ResolvedJob, began_earlier: bool) -> "Columns":
        headers, encoding = SHAPE_COLUMNS | {"chosen"}, TextEncoding.of(job)
        schema = Schema(mapped_fields(job, MAPPABLE), headers, records.REMEDY, optional=KNOWN, encoding=encoding)
        return cls(schema, frozenset(map(column_name, ignored_fields(job))), job.key("data.columns"), began_earlier)

    def cells(self, value: Any, place: str) -> dict[str, Any]:
        """All of a record's that are not ignored, under splitfl's names."""
        if isinstance(value, str):
            return {"text": value}
        if not isinstance(value, dict):
            raise NoSuchColumns(f"{place} should be a string or an object, not {value!r:.60}")
        # A null is what a CSV file has as an empty cell.
        cells = {column_name(key): "" if cell is None else cell for key, cell in value.items()}
        mapped = Row(self.schema, cells, place)
        # Some records may lack the others.
        mapped.require(sorted(self.schema.fields.keys() & (SHAPE_COLUMNS - {"input"})))
        taken = self.ignored.union(*(field.names for field in self.schema.fields.values()))
        return {key: cell for key, cell in cells.items() if key not in taken} | mapped

    def fields(self, cells: Mapping[str, Any], place: str) -> Fields:
        """Those that may make the document. If the user has chosen a shape, the other shapes' do not."""
        shape = records.mapped_shape(self.schema.fields)
        others = SHAPE_COLUMNS - set(SHAPES[shape]) if shape else ()
        return Fields({key: cell for key, cell in cells.items() if key not in others}, place)

    def spelling(self, field: str) -> str:
        return self.schema.fields[field].names[0] if field in self.schema.fields else field

    def check(self, unused: Mapping[str, Any], found: str | Pair | Chat, place: str, has_answer: bool = True) -> None:
        """Refuses a record whose meaning depends on an `unused` cell. One that only repeats the document does not."""
        if self.began_earlier:
            return
        if isinstance(found, Pair) and _PYTHON_MESSAGES.match(found.prompt):
            raise InputError(f"{place}: the prompt holds messages as Python prints them; write them as JSON")
        shape = records.mapped_shape(self.schema.fields)
        if shape == "text" or not unused:
            return
        for key in PROMPT_PARTS + ANSWERS if has_answer and not shape else PROMPT_PARTS:
            if key in unused and not _is_repeat(key, unused[key], found):
                name, remedy = self.spelling(key), self._remedy(key, found, "rejected" in unused)
                raise InputError(
                    f'{place}: "{name}" is no part of {_kind(found)}, and would be left out;'
                    f" {remedy}, or set {self.key}={{{key}: null}} if it is meant to be unused"
                )

    def _remedy(self, key: str, found: str | Pair | Chat, is_preference: bool) -> str:
        name = self.spelling(key)
        if isinstance(found, str) and key in ("instruction", "conversations"):
            return f"set {self.key}={{{key}: {name}}} to read chats"
        if isinstance(found, str):
            prompt, completion = ("text", name) if key in ANSWERS else (name, "text")
            return f"set {self.key}={{prompt: {prompt}, completion: {completion}}} to read both"
        if key in ANSWERS:
            return f"name the columns to train on in {self.key}"
        if isinstance(found, Chat):
            return "put it into the messages"
        if key == "question":
            return f"name the prompt's column in {self.key}"
        mapping = [f"{'input' if key == 'instruction' else 'instruction'}: {self.spelling('prompt')}"]
        if not is_preference:
            mapping.append(f"output: {self.spelling('completion')}")
        return f"set {self.key}={{{', '.join(mapping)}}} to read it as part of a chat"


def _kind(found: str | Pair | Chat) -> str:
    if isinstance(found, str):
        return 'a plain "text"'
    return "a prompt and its completion" if isinstance(found, Pair) else "this chat"


def _is_repeat(key: str, cell: Any, found: str | Pair | Chat) -> bool:
    """Many datasets also have a chat's first question as a column, or the whole example as one formatted text."""
    if isinstance(found, Chat):
        texts = [str(plain_content(message)) for message in found.messages]
    else:
        texts = [found] if isinstance(found, str) else [found.prompt, found.completion]
    if key == "text" and texts and texts[-1].strip() in str(cell):
        return True
    whole = "\n".join(texts)
    return all(part.strip() in whole for part in _ends(cell))


def _ends(cell: Any) -> Iterator[str]:
    """A cell's text, or those of its first and its last message."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            cell = from_json(cell)
    if isinstance(cell, list):
        for item in cell[:1] + cell[-1:]:
            yield from _ends(item)
    elif isinstance(cell, dict):
        yield from _ends(cell.get("content") or cell.get("value") or cell.get("text") or str(cell))
    else:
        yield str(cell)

"""Which columns of a labelled task's table are read, and that no other one changes what its records mean."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files.record import NoSuchColumns, Record, column_name
from splitfl.data.files.schema import Field, Row, Schema, ignored_fields, mapped_fields, unused_note
from splitfl.data.files.unpacking import TextEncoding
from splitfl.job.resolved import ResolvedJob

ID, LABEL, LABEL_NAME = "id", "label", "label_name"
_COMMON = {ID: ("id",), LABEL_NAME: ("label_text", "label_name")}
# They say something of a record, and are no part of it. Nor is a header known by them.
_REMARKS = (
    *("note", "comment", "remark", "explanation", "reason", "rationale", "source", "author", "name", "address"),
    *("date", "time", "created", "updated", "license", "licence", "parse", "url", "path", "file"),
)
_TITLES = ("title", "subject")
_SAMPLED_ROWS, _WORDS_OF_A_TEXT = 1000, 3
_NEARLY_ALL, _ROWS_OF_AN_ORIGIN = 0.9, 10


class Fields(NamedTuple):
    """What a task reads."""

    # Each field, and the names that its column may have. `data.columns` gives another.
    usual: Mapping[str, tuple[str, ...]]
    # The fields that only some data has. Each is one more text of an example.
    further: tuple[str, ...] = ()
    # Columns that are "text" and "text_pair", if a table has both.
    pairs: tuple[tuple[str, str], ...] = ()
    # Columns that change what a record means, and so may not be passed over.
    telling: Collection[str] = ()
    # Columns that have one of the text's names, and hold something else.
    misnamed: tuple[str, ...] = ()

    @property
    def stand_in(self) -> str | None:
        """The further field that is a whole input by itself."""
        return "instruction" if "instruction" in self.further else None


class Columns:
    """Those of one file."""

    def __init__(self, job: ResolvedJob, fields: Fields, path: Path, records: Sequence[Record]) -> None:
        self._job, self._fields, self._path, self._records = job, fields, path, records
        self._ignored, self._stated = ignored_fields(job), stated_fields(job, fields)
        self._cells = [{column_name(name): cell for name, cell in record.value.items()} for record in records]
        self._names = list(dict.fromkeys(name for cells in self._cells for name in cells))
        wanted = dict(schema_of(job, fields).fields) | self._pair()
        taken = {name for field in self._stated.values() for name in field.names}
        # By field: its columns in this file.
        self.read: dict[str, list[str]] = {}
        for field, (names, _) in wanted.items():
            free = names if field in self._stated else [name for name in names if name not in taken]
            if present := self._alternatives([name for name in free if name not in fields.misnamed]):
                self.read[field] = present
                taken.update(present)
        found = {field: wanted[field]._replace(names=tuple(names)) for field, names in self.read.items()}
        self._schema = Schema(found)
        self._absent = {field: one for field, one in wanted.items() if field not in found}

    def require(self, predicts: bool) -> None:
        """That it has a column for each field that a record needs, and for each that the user has named."""
        optional = {*self._fields.further, *_COMMON} - (self._stated.keys() & set(self._fields.further))
        if predicts:
            optional.add(LABEL)
        if self._fields.stand_in in self.read:
            optional.add("text")
        if absent := [one for field, one in self._absent.items() if field not in optional]:
            names, remedy = absent[0]
            place, columns = self._records[0].place(self._path), ", ".join(self._names)
            raise NoSuchColumns(f"{place} has no column {names[0]:.80}, only {columns:.400}; {remedy}")

    def rows(self) -> Iterator[Row]:
        """A key that a record lacks, and others have, is an empty cell."""
        for record, cells in zip(self._records, self._cells, strict=True):
            row = Row(self._schema, cells, record.place(self._path))
            for field in self.read:
                row.setdefault(field, None)
            yield row

    def cells(self, field: str) -> list[Any]:
        names = self.read.get(field, [])
        return [next((cells[name] for name in names if name in cells), None) for cells in self._cells]

    def has_any(self, names: Collection[str]) -> bool:
        return any(name in names for name in self._names)

    def filled_share(self, field: str) -> float:
        return sum(cell not in (None, "") for cell in self.cells(field)) / max(1, len(self._cells))

    def misnamed_source(self) -> str | None:
        """The column that would be read as a seq2seq record's source, if it is none and another one is.

        Alpaca's `text` is the whole record, with its target. Many a `source` says where the record is from.
        """
        if not self._fields.stand_in or "text" in self._stated or "text" not in self.read:
            return None
        name, sample = self.read["text"][0], self._sample()
        candidates = (*self.read.get(self._fields.stand_in, ()), *self._fields.usual["text"])
        rivals = [one for one in candidates if one in self._names and one not in (name, *self._fields.misnamed)]
        if not rivals:
            return None
        texts = [str(cells.get(name) or "") for cells in sample]
        if name == "source" and _are_origins(texts):
            return name
        parts = (rivals[0], self.read[LABEL][0])
        are_whole = [_repeats(text, cells, parts) for text, cells in zip(texts, sample, strict=True)]
        return name if statistics.mean(are_whole) >= _NEARLY_ALL else None

    def note_unused(self, on_note: Callable[[str], None]) -> None:
        if unused := self._unused():
            on_note(unused_note(self._path, unused))

    def refuse_telling_ones(self) -> None:
        """A user who has named the column of the text, or that of the label, has chosen among its rivals."""
        key = self._job.key("data.columns")
        for name in self._unused():
            if name in self._fields.misnamed:
                continue
            is_label = name in self._fields.usual[LABEL]
            if (LABEL if is_label else "text") in self._stated:
                continue
            is_text = bool(self._fields.further) and self._holds_texts(name)
            if name not in self._fields.telling and not is_text:
                continue
            free = [field for field in self._fields.further if field not in self.read]
            field = LABEL if is_label else next(iter(free), "text")
            raise InputError(
                f"{self._path}: the column {name:.60} may change what a record means, and is not read; read it with"
                f" {key}: {{{field}: {name:.60}}}, or leave it out with {{{name:.60}: null}}"
            )

    def _pair(self) -> dict[str, Field]:
        if self._stated.keys() & {"text", "text_pair"} or "text_pair" in self._ignored:
            return {}
        present = set(self._names) - self._ignored - {field.names[0] for field in self._stated.values()}
        for first, second in self._fields.pairs:
            if {first, second} <= present:
                return {"text": Field((first,), ""), "text_pair": Field((second,), "")}
        return {}

    def _alternatives(self, names: Sequence[str]) -> list[str]:
        """The likeliest of them that the file has, and those that stand in its place in some records."""
        present = [name for name in names if name in self._names]
        others = [name for name in present[1:] if not any(name in one and present[0] in one for one in self._cells)]
        return present[:1] + others

    def _unused(self) -> list[str]:
        known = {name for names in self.read.values() for name in names} | self._ignored
        return [name for name in self._names if name and name not in known]

    def _sample(self) -> list[dict[str, Any]]:
        return self._cells[:: math.ceil(len(self._cells) / _SAMPLED_ROWS)]

    def _holds_texts(self, name: str) -> bool:
        """Whether most rows have some words there, and mostly other ones."""
        if any(remark in name for remark in _REMARKS):
            return False
        sample = [cells.get(name) for cells in self._sample()]
        texts = {cell for cell in sample if isinstance(cell, str) and cell[:1] not in "[{"}
        if 2 * len(texts) <= len(sample):
            return False
        return statistics.median(map(_words, texts)) >= _WORDS_OF_A_TEXT


def stated_fields(job: ResolvedJob, fields: Fields) -> dict[str, Field]:
    """Those whose columns the user has named."""
    data, found = job.data, {}
    if data.labels != ["labels"]:
        found[LABEL] = Field.named(data.labels[0], job.key("data.labels"))
    found |= mapped_fields(job, [*fields.usual, *_COMMON])
    if data.id:
        found[ID] = Field.named(data.id[0], job.key("data.id"))
    return found


def schema_of(job: ResolvedJob, fields: Fields) -> Schema:
    key, ignored, found = job.key("data.columns"), ignored_fields(job), {}
    for field, names in (_COMMON | dict(fields.usual)).items():
        if field in ignored and field in (*fields.further, *_COMMON):
            continue
        kept = tuple(name for name in names if name not in ignored)
        found[field] = Field(kept or names, f"name it, as in {key}: {{{field}: COLUMN}}")
    return Schema(
        found | stated_fields(job, fields),
        known=[name for pair in fields.pairs for name in pair if name not in _TITLES],
        remedy=f"name your own columns in {key}",
        every_column=bool(fields.further),
        encoding=TextEncoding.of(job),
    )


def _are_origins(texts: Sequence[str]) -> bool:
    """Addresses, or a few short names."""
    if all(text.startswith(("http://", "https://")) for text in texts):
        return True
    return len(set(texts)) * _ROWS_OF_AN_ORIGIN <= len(texts) and max(map(_words, texts)) < _WORDS_OF_A_TEXT


def _repeats(text: str, cells: Mapping[str, Any], names: Sequence[str]) -> bool:
    """Whether it holds the cells of those columns, none of which is empty, side by side."""
    for name in names:
        part = str(cells.get(name) or "").strip()
        if not part or part not in text:
            return False
        text = text.replace(part, "", 1)
    return True


def _words(text: str) -> int:
    """Chinese and Japanese have about two characters to a word, and no spaces."""
    start = text[:200]
    letters = [word for word in start.split() if any(map(str.isalpha, word))]
    return max(len(letters), sum("\u3040" <= character <= "\u9fff" for character in start) // 2)

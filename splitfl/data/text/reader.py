"""Reads the documents of one table, and keeps count of the columns that they leave unused."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files.schema import unused_note
from splitfl.data.files.tables import Record
from splitfl.data.files.unpacking import OnProgress
from splitfl.data.text import feedback, records
from splitfl.data.text.columns import KNOWN, Columns
from splitfl.data.text.records import Chat, Fields, Pair

# The second release read none of these.
_NEWLY_READ = frozenset({"chosen", "context", "system_prompt", "response", "answer"})


class Document(NamedTuple):
    # A text, a long text in parts, or an example.
    content: str | Iterator[str] | Pair | Chat
    place: str
    # Its label says that the answer is bad.
    is_unwanted: bool = False
    # The second release made something else of it.
    is_corrected: bool = False


class TableReader:
    def __init__(self, path: Path, columns: Columns) -> None:
        self._path, self._columns = path, columns
        # Over all its records so far.
        self._present, self._unused = set[str](), set[str]()
        self._has_text_for_chats: set[str] = set()

    def documents(self, on_note: Callable[[str], None], on_progress: OnProgress | None) -> Iterator[Document]:
        return map(self._document, self._columns.schema.table(self._path, on_note, on_progress).records())

    def notes(self) -> Iterator[str]:
        """Of the columns, once every record has been read."""
        fields = self._columns.schema.fields
        for field in sorted(fields.keys() - self._present) if self._present else ():
            yield f"{self._path} has no column {fields[field].names[0]}; {fields[field].remedy}"
        if not self._unused:
            return
        note = unused_note(self._path, set(map(self._columns.spelling, self._unused)))
        for key in sorted(self._has_text_for_chats):
            note += f'; "text" is trained on, and "{key}" is not; for chats, set {self._columns.key}={{{key}: {key}}}'
        yield note

    def _document(self, record: Record) -> Document:
        columns, place = self._columns, record.place(self._path)
        cells = columns.cells(record.value, place)
        fields = columns.fields(cells, place)
        found = records.document(fields)
        is_unwanted = self._is_unwanted(fields, found)
        unused = {key: cell for key, cell in cells.items() if key not in fields.used}
        filled = {key: cell for key, cell in unused.items() if cell not in ("", [], {})}
        columns.check(filled, found, place)
        self._present.update(cells)
        # An empty cell of a known column belongs to a record of another shape.
        self._unused.update(unused.keys() - KNOWN - {""}, (key or "(no name)" for key in filled))
        if isinstance(found, str) and not columns.schema.fields:
            self._has_text_for_chats.update(filled.keys() & {"conversations", "instruction"})

        weighted = found
        if isinstance(found, Chat):
            if not columns.began_earlier:
                feedback.check_flags(found)
            weighted = feedback.with_weights(found)
        is_corrected = is_unwanted or weighted != found or self._was_misread(record, fields)
        return Document(weighted, place, is_unwanted, is_corrected)

    def _is_unwanted(self, fields: Fields, found: str | Pair | Chat) -> bool:
        columns = self._columns
        key = next((key for key in feedback.LABELS if str(fields.get(key, "")).strip()), None)
        if not key:
            return False
        is_class = isinstance(found, str) and key not in columns.schema.fields
        if columns.began_earlier and (is_class or self._has_classes):
            return False
        unused = f"set {columns.key}={{{key}: null}}"
        if is_class:
            raise InputError(
                f'{fields.place} has a "text" and a "{key}", and a language model would learn the text alone; to learn'
                f" the labels, set model.task=text-classification, and to learn every text, {unused}"
            )
        is_good = feedback.truth(fields[key])
        if is_good is None:
            raise InputError(
                f'{fields.place}: "{columns.spelling(key)}" is {fields[key]!r:.40}, but it should say whether the'
                f" answer is to be learnt; write true or false, or to learn every answer, {unused}"
            )
        fields.used.add(key)
        return not is_good

    @functools.cached_property
    def _has_classes(self) -> bool:
        """Whether some label is neither true nor false, so that a 0 is no verdict on its answer either."""
        for record in self._columns.schema.table(self._path, lambda _: None).records():
            cells = self._columns.cells(record.value, record.place(self._path))
            labels = [str(cells.get(key, "")).strip() for key in feedback.LABELS]
            if any(label and feedback.truth(label) is None for label in labels):
                return True
        return False

    def _was_misread(self, record: Record, fields: Fields) -> bool:
        """The second release took every quote between tabs for CSV's, and read a mapped `input` under both names."""
        if record.delimiter == "\t" and any('"' in cell for cell in record.value.values()):
            return True
        return bool(fields.used & _NEWLY_READ) or self._columns.spelling("instruction") == "input"

"""A table's files, read into columns. Its columns are those of all its records and files."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files import copies, tables, unpacking
from splitfl.data.files.record import REQUEST, Record
from splitfl.data.files.schema import Row, Schema
from splitfl.data.tabular import identities, numbers
from splitfl.data.tabular.cells import MAX_COLUMNS, FileCells
from splitfl.data.tabular.columns import Column

# In these, a record may leave out any key. The other formats have a header.
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Of a file's packed values: all are numbers of the simplest kind.
_SIMPLE = re.compile(rb"(?:\t-?\d{1,30}(?:\.\d{1,30})?+(?![^\t]))*+")


@dataclass
class Request:
    """Names are in lower case."""

    id: Sequence[str]
    # Its fields are the columns that the table must have.
    schema: Schema
    # Which others to read.
    wants: Callable[[str], bool]
    decimal: str | None
    decimal_key: str
    on_note: Callable[[str], None]
    # By column: the decimal marks that the training files had, for a file that shows none.
    earlier_marks: Mapping[str, str | None] = field(default_factory=dict)
    # The columns whose decimal mark makes no difference.
    not_numbers: Sequence[str] = ()
    # The fields that a table of JSON records may lack altogether.
    optional: Sequence[str] = ()
    # The column whose numbers are to be replaced by the names that a file gives to its classes.
    label: str | None = None
    wants_identities: bool = False
    column_type: type[Column] = Column


class TableFile(NamedTuple):
    path: Path
    # "line" or "record", and that of each row.
    unit: str
    lines: np.ndarray
    first_row: int
    names: Mapping[str, str]

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.first_row, self.first_row + len(self.lines))

    @property
    def has_header(self) -> bool:
        if copies.has_columns(self.path):
            return True
        return self.path != REQUEST and unpacking.format_suffix(self.path) not in _JSON_SUFFIXES


class Table:
    def __init__(self, sources: Iterable[tuple[Path, Iterator[Record]]], request: Request) -> None:
        self.files: list[TableFile] = []
        # From the name of each column, read or not, to its spelling.
        self.names: dict[str, str] = {}
        # Each row's id, as it is written, with a tab between its columns.
        self.ids: list[str] = []
        # The names that the files give to the label's classes, in the order of their numbers.
        self.class_names: list[str] = []
        self.has_other_spellings = False
        self._request = request
        self._parts: dict[str, list[tuple[int, Column]]] = defaultdict(list)
        self._identities = [np.empty(0, np.uint64)]
        for path, records in sources:
            self._add_file(path, records)
        self._check_columns()
        self.by_name = {name: request.column_type.joined(self._parts.pop(name), len(self)) for name in [*self._parts]}
        # A digest of each row's cells, but for its id.
        self.identities = np.concatenate(self._identities)
        self._identities.clear()

    def __len__(self) -> int:
        return self.files[-1].first_row + len(self.files[-1].lines) if self.files else 0

    def place(self, row: int) -> str:
        file = self.files[bisect.bisect_right(self.files, row, key=lambda one: one.first_row) - 1]
        return f"{file.path}, {file.unit} {file.lines[row - file.first_row]}"

    def cell(self, column: Column, row: int) -> str:
        """For a message."""
        return f"{column.text(row)!r:.60} in {self.place(row)}"

    def column(self, name: str) -> Column:
        """One that no record has is empty."""
        none = np.empty(0, np.int32)
        empty = self._request.column_type(name, len(self), (b"",), np.array([np.nan]), none, none)
        return self.by_name.get(name, empty)

    def _add_file(self, path: Path, records: Iterator[Record]) -> None:
        request = self._request
        found = FileCells(path, records, lambda name: self._keeps(name) or request.wants_identities, request.id)
        if not found.length:
            return
        file = TableFile(path, found.unit, found.lines, len(self), found.names)
        if file.has_header:
            Row(request.schema, found.names, str(path)).require(request.schema.fields)
        if found.has_unnamed:
            request.on_note(f"{path}: a column without a name of its own is not read")
        self.has_other_spellings |= found.has_other_spellings
        self.ids += map("\t".join, zip(*[_all_texts(found, name) for name in request.id], strict=True))
        self._add_columns(file, found)
        self.files.append(file)
        for name, spelling in found.names.items():
            self.names.setdefault(name, spelling)
        if len(self.names) > MAX_COLUMNS:
            raise InputError(f"{path} and the files before it have more than the limit of {MAX_COLUMNS:,} columns")

    def _keeps(self, name: str) -> bool:
        return name in self._request.schema.fields or self._request.wants(name)

    def _add_columns(self, file: TableFile, found: FileCells) -> None:
        request = self._request
        distinct = {name: self._distinct(name, file, found) for name in found.by_name if name not in request.id}
        shown = {
            name: numbers.decimal_mark(packed.decode().lower().split("\t"), request.column_type.parse)
            for name, (packed, *_) in distinct.items()
            if not found.by_name[name].is_typed
        }
        marks = _decimal_marks(file.path, {n: one for n, one in shown.items() if self._keeps(n)}, found, request)
        digests = np.zeros(found.length if request.wants_identities else 0, np.uint64)

        def column(name: str, mark: str | None) -> Column:
            packed, filled, codes = distinct[name]
            values = _numbers(packed, mark or ".", request.column_type.parse)
            return request.column_type(found.names[name], found.length, (packed,), values, filled, codes, mark)

        for name in distinct:
            kept = column(name, marks.get(name)) if self._keeps(name) else None
            if kept:
                self._parts[name].append((file.first_row, kept))
            if request.wants_identities:
                # The two ends of a route read other columns, so here a column goes by its own mark alone.
                mark = (request.decimal or shown[name][0]) if name in shown else None
                is_same = kept and (kept.decimal or ".") == (mark or ".")
                digests += identities.of_column(name, kept if kept and is_same else column(name, mark))
        self._identities.append(digests)

    def _distinct(self, name: str, file: TableFile, found: FileCells) -> tuple[bytes, np.ndarray | None, np.ndarray]:
        """A column's `packed` values, its `filled` rows and their codes."""
        rows, texts = found.by_name[name].take()
        if name == self._request.label:
            texts = self._with_class_names(name, file, rows, texts)
        values = sorted({"", *texts})
        index = dict(zip(values, range(len(values)), strict=True))
        codes = np.fromiter(map(index.__getitem__, texts), np.int32, len(texts))
        packed = "\t".join(values).encode()
        if 2 * np.count_nonzero(codes) < found.length:
            return packed, rows[codes > 0], codes[codes > 0]
        whole = np.zeros(found.length, np.int32)
        whole[rows] = codes
        return packed, None, whole

    def _with_class_names(self, name: str, file: TableFile, rows: np.ndarray, texts: list[str]) -> list[str]:
        names = [" ".join(one.split()) for one in tables.class_names(file.path).get(name, ())]
        if not names:
            return texts
        self.class_names = self.class_names or names
        by_number = {str(number): one for number, one in enumerate(names)} | {"-1": "", "": ""}
        for row, text in zip(rows.tolist(), texts, strict=True):
            if text not in by_number:
                raise InputError(
                    f"{file.path}, {file.unit} {file.lines[row]}: the file has no name for the class {text!r:.40}"
                    f" of {name:.80}; correct it, or write -1 for no label"
                )
        return [by_number[text] for text in texts]

    def _check_columns(self) -> None:
        if not self.files:
            return
        request = self._request
        required = [name for name in request.schema.fields if name not in request.optional]
        Row(request.schema, self.names, str(self.files[0].path)).require(required)
        for file in self.files:
            lacking = sorted(self._parts.keys() - file.names.keys()) if file.has_header else []
            if lacking:
                other = next(one.path for one in self.files if lacking[0] in one.names)
                raise InputError(
                    f"{file.path} has no column {lacking[0]:.80}, which {other} has; give the files the same columns"
                )


def _all_texts(found: FileCells, name: str) -> list[str]:
    texts = np.full(found.length, "", object)
    if name in found.by_name:
        rows, own = found.by_name[name].take()
        texts[rows] = np.array(own, object)
    return texts.tolist()


def _numbers(packed: bytes, mark: str, parse: Callable[[str, str], float]) -> np.ndarray:
    texts = packed.decode().lower().split("\t")
    if mark == "." and _SIMPLE.fullmatch(packed):
        return np.fromiter(map(float, ["nan", *texts[1:]]), float, len(texts))
    return np.fromiter((parse(text, mark) for text in texts), float, len(texts))


def _decimal_marks(
    path: Path, shown: Mapping[str, tuple[str | None, str | None]], cells: FileCells, request: Request
) -> dict[str, str | None]:
    """A column that does not show its own follows the others, or else training. Between commas, it is a point."""
    if request.decimal:
        return dict.fromkeys(shown, request.decimal)
    marks = {mark for name, (mark, _) in shown.items() if mark and name not in request.not_numbers}
    common = min(marks) if len(marks) == 1 else None
    found = {name: mark or common or request.earlier_marks.get(name) for name, (mark, _) in shown.items()}
    for name, (_, doubtful) in shown.items():
        if not doubtful or found[name] or name in request.not_numbers:
            continue
        if (marks or cells.delimiter != ",") and (cells.delimiter or "," in doubtful):
            raise InputError(
                f"{path}: {doubtful!r:.40} in the column {name:.80} may have a decimal mark or a thousands separator;"
                f' set {request.decimal_key} to "." or ","'
            )
    return found

"""A table's files, read into columns that take little memory."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files.schema import Row, Schema
from splitfl.data.files.tables import Record, column_name
from splitfl.data.tabular import numbers

MAX_COLUMNS, MAX_CELL_CHARACTERS = 2000, 100
_CHUNK_ROWS = 4096
# The names under which pandas saves its row numbers.
_UNNAMED = ("", "unnamed: 0", "__index_level_0__")


@dataclass(frozen=True)
class Column:
    """Each distinct value is held once: as UTF-8 text, and as a number or NaN."""

    name: str
    texts: np.ndarray
    numbers: np.ndarray
    # Each row's value.
    codes: np.ndarray
    # Its decimal mark, if its file showed one.
    decimal: str | None = None

    @functools.cached_property
    def keys(self) -> list[str]:
        """Each value as a category."""
        return list(map(category, map(bytes.decode, self.texts), self.numbers.tolist()))

    def text(self, row: int) -> str:
        return self.texts[self.codes[row]].decode()

    def rows_with_words(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` whose cell is no number, and is not empty."""
        others = np.flatnonzero(np.isnan(self.numbers))
        words = [code for code in others if self.texts[code].decode().casefold() not in numbers.NO_NUMBER]
        return rows[np.isin(self.codes[rows], words)]


def category(text: str, number: float) -> str:
    """1 and 1.0 are one category, and so are Yes and yes. The empty one is ""."""
    if not math.isnan(number):
        return f"{number + 0.0:.15g}"
    return "" if text.casefold() in numbers.EMPTY else " ".join(text.casefold().split())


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


@dataclass
class Columns:
    by_name: dict[str, Column] = field(default_factory=dict)
    # In lower case: those in the header, read or not.
    names: list[str] = field(default_factory=list)
    # Each row's id, as it is written, with a tab between its columns.
    ids: list[str] = field(default_factory=list)
    # For each file: "FILE, line", and its rows' lines.
    _places: list[tuple[str, np.ndarray]] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(len(lines) for _, lines in self._places)

    def place(self, row: int) -> str:
        for name, lines in self._places:
            if row < len(lines):
                return f"{name} {lines[row]}"
            row -= len(lines)
        raise IndexError(row)

    def add_file(self, path: Path, request: Request) -> None:
        records = request.schema.records(path, request.on_note)
        if not (first := next(records, None)):
            return
        names, lines = _names(path, first, request), []
        wanted = [name for name in names if name in request.schema.fields or request.wants(name)]
        chunks = {name: list[np.ndarray]() for name in wanted if name not in request.id}
        records, self.names, typed = itertools.chain([first], records), list(names), set[str]()
        while rows := list(itertools.islice(records, _CHUNK_ROWS)):
            lines.append(np.array([row.number for row in rows]))
            for name, parts in chunks.items():
                if not first.delimiter and any(isinstance(row.value.get(names[name]), float | Decimal) for row in rows):
                    typed.add(name)
                parts.append(np.array([cell[:MAX_CELL_CHARACTERS].encode() for cell in _cells(rows, names[name])]))
            self.ids += map("\t".join, zip(*(_cells(rows, names[name]) for name in request.id), strict=True))
        if self._places and (odd := sorted(chunks.keys() ^ self.by_name.keys())):
            raise InputError(f"{path} and the files before it differ in the column {odd[0]:.80}")
        distinct = {name: _distinct(np.concatenate(chunks.pop(name))) for name in list(chunks)}
        marks = _decimal_marks(
            path, {name: texts for name, (texts, _) in distinct.items() if name not in typed}, first.delimiter, request
        )
        for name, (texts, codes) in distinct.items():
            values = np.fromiter(
                (numbers.parse(text, marks.get(name) or ".") for text in _lowered(texts)), float, len(texts)
            )
            self._extend(name, Column(names[name], texts, values, codes, marks.get(name)))
        self._places.append((f"{path}, {first.unit}", np.concatenate(lines)))

    def _extend(self, name: str, more: Column) -> None:
        if old := self.by_name.get(name):
            pairs = (old.texts, more.texts), (old.numbers, more.numbers), (old.codes, more.codes + len(old.texts))
            texts, values, codes = map(np.concatenate, pairs)
            more = Column(old.name, texts, values, codes, old.decimal or more.decimal)
        self.by_name[name] = more


def _names(path: Path, first: Record, request: Request) -> dict[str, str]:
    """In lower case, to their spelling in the file."""
    names = {column_name(name): name for name in first.value if column_name(name) not in _UNNAMED}
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns")
    if any(_cells([first], name)[0] for name in first.value.keys() - names.values()):
        request.on_note(f"{path}: a column without a name of its own is not read")
    Row(request.schema, names, str(path)).require(request.schema.fields)
    return names


def _cells(rows: Sequence[Record], name: str) -> list[str]:
    cells = (row.value.get(name) for row in rows)
    return [cell.strip().replace("\t", " ") if isinstance(cell, str) else _as_text(cell) for cell in cells]


def _as_text(value: object) -> str:
    """A whole number is written as an id would be."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return str(int(value)) if value == int(value) else str(value)
    return "" if value is None else str(value)


def _distinct(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    texts, codes = np.unique(cells, return_inverse=True)
    return texts, codes.astype(np.int32)


def _lowered(texts: np.ndarray) -> Iterator[str]:
    return (text.decode().lower() for text in texts)


def _decimal_marks(path: Path, texts: dict[str, np.ndarray], delimiter: str, request: Request) -> dict[str, str | None]:
    """A column that does not show its own follows the others, or else training. Between commas, it is a point."""
    if request.decimal:
        return dict.fromkeys(texts, request.decimal)
    shown = {name: numbers.decimal_mark(_lowered(values)) for name, values in texts.items()}
    marks = {mark for mark, _ in shown.values() if mark}
    common = min(marks) if len(marks) == 1 else None
    found = {name: mark or common or request.earlier_marks.get(name) for name, (mark, _) in shown.items()}
    for name, (_, doubtful) in shown.items():
        if doubtful and not found[name] and (marks or delimiter != ",") and (delimiter or "," in doubtful):
            raise InputError(
                f"{path}: {doubtful!r:.40} in the column {name:.80} may have a decimal mark or a thousands separator;"
                f' set {request.decimal_key} to "." or ","'
            )
    return found

"""Gathers the cells of a file's records by column. A record may lack keys that others have."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files.tables import Record, column_name

MAX_COLUMNS, MAX_CELL_CHARACTERS = 2000, 100
_CELLS_A_CHUNK = 1 << 16
# The names under which pandas saves its row numbers.
_UNNAMED = ("", "unnamed: 0", "__index_level_0__")


@dataclass
class Cells:
    """One column's."""

    spelling: str
    # Whether the file's format says that it holds numbers with fractions, which then have a decimal point.
    is_typed: bool = False
    # For each chunk of records: the rows that have the key, and their texts in UTF-8, with a tab between them.
    _rows: list[np.ndarray] = field(default_factory=list)
    _texts: list[bytes] = field(default_factory=list)

    def add(self, rows: Sequence[int], values: Sequence[object], limit: int | None) -> None:
        if not self.is_typed:
            self.is_typed = not {float, Decimal}.isdisjoint(map(type, values))
        texts = (value.strip() if isinstance(value, str) else _as_text(value) for value in values)
        self._rows.append(np.array(rows, np.int32))
        if limit:  # A fixed-width export pads with NUL.
            texts = (text[:limit].rstrip("\0") for text in texts)
        self._texts.append("\t".join([text.replace("\t", " ") for text in texts]).encode())

    def take(self) -> tuple[np.ndarray, list[str]]:
        """The rows that have the key, and their texts. It keeps neither."""
        found = np.concatenate(self._rows), b"\t".join(self._texts).decode().split("\t")
        self._rows, self._texts = [], []
        return found


class FileCells:
    def __init__(self, path: Path, records: Iterator[Record], wants: Callable[[str], bool], ids: Sequence[str]) -> None:
        """`wants` is asked by a column's name in lower case. The cells of `ids` are kept whole."""
        self._path, self._wants, self._ids = path, wants, ids
        # From the name of each column, wanted or not, to its first spelling.
        self.names: dict[str, str] = {}
        self.by_name: dict[str, Cells] = {}
        self.has_unnamed = self.has_other_spellings = False
        self.length, self.unit, self.delimiter = 0, "", ""
        lines = [np.empty(0, np.int64)]
        for chunk in _chunks(records):
            self.unit, self.delimiter = chunk[0].unit, chunk[0].delimiter
            lines.append(np.array([record.number for record in chunk]))
            self._add(chunk)
        self.lines = np.concatenate(lines)

    def _add(self, chunk: list[Record]) -> None:
        alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for at, record in enumerate(chunk):
            alike[tuple(record.value)].append(at)
        rows: dict[str, list[int]] = defaultdict(list)
        values: dict[str, list[object]] = defaultdict(list)
        for spellings, places in alike.items():
            numbers = [self.length + at for at in places]
            names = self._names(spellings, chunk[places[0]])
            for name, own in zip(names, zip(*(chunk[at].value.values() for at in places), strict=True), strict=True):
                if name in self.by_name:
                    rows[name] += numbers
                    values[name] += own
                elif name in _UNNAMED:
                    self.has_unnamed |= any(value not in (None, "") for value in own)
        for name, own_rows in rows.items():
            self.by_name[name].add(own_rows, values[name], None if name in self._ids else MAX_CELL_CHARACTERS)
        self.length += len(chunk)

    def _names(self, spellings: Sequence[str], record: Record) -> list[str]:
        names, seen = list(map(column_name, spellings)), set[str]()
        for name, spelling in zip(names, spellings, strict=True):
            if name in _UNNAMED:
                continue
            if name in seen:
                raise InputError(f"{record.place(self._path)} has the column {name:.80} twice; rename one of them")
            seen.add(name)
            if name not in self.names and self._wants(name):
                self.by_name[name] = Cells(spelling)
            self.has_other_spellings |= self.names.setdefault(name, spelling) != spelling
        if len(self.names) > MAX_COLUMNS:
            raise InputError(f"{self._path} has more than the limit of {MAX_COLUMNS:,} columns")
        return names


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    records = iter(records)
    for first in records:
        chunk, cells = [], 0
        for record in itertools.chain([first], records):
            chunk.append(record)
            cells += len(record.value) + 4
            if cells >= _CELLS_A_CHUNK:
                break
        yield chunk


def _as_text(value: object) -> str:
    """A whole number is written as an id would be."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return str(int(value)) if value == int(value) else str(value)
    return "" if value is None else str(value)

"""Reads any table, a record at a time: CSV, TSV, JSON, JSON Lines, Parquet, Arrow and Excel."""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import ijson

from splitfl.core.errors import InputError
from splitfl.data.files import arrow, copies, delimited, unpacking, workbook
from splitfl.data.files.header import Header
from splitfl.data.files.record import MAX_RECORD_CHARACTERS, Record, lines_of
from splitfl.data.files.record import NoSuchColumns as NoSuchColumns
from splitfl.data.files.record import column_name as column_name
from splitfl.data.files.unpacking import OnProgress, TextEncoding

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
ARROW_SUFFIXES, WORKBOOK_SUFFIXES = (".parquet", ".arrow"), (".xlsx", ".xlsm")
BINARY_SUFFIXES = ARROW_SUFFIXES + WORKBOOK_SUFFIXES


class Table(NamedTuple):
    path: Path
    # In lower case. The header of a CSV file is found by them.
    columns: Collection[str]
    # Is told, in a sentence, of anything that is passed over.
    on_note: Callable[[str], None]
    on_progress: OnProgress | None = None
    # Columns that are used where a table has them. Any others may come without their values.
    optional: Collection[str] = ()
    # All of them are used.
    every_column: bool = False
    # Whatever its name says.
    as_csv: bool = False
    # For a CSV file whose header has none of `columns`.
    remedy: str | None = None
    encoding: TextEncoding = TextEncoding()

    def records(self) -> Iterator[Record]:
        suffix = ".csv" if self.as_csv else unpacking.format_suffix(self.path)
        header = Header(self.path, self.columns, self.on_note, self.every_column, self.remedy)
        if suffix in ARROW_SUFFIXES:
            yield from arrow.records(
                self.path, lambda name: header.uses(name) or name in self.optional, self.on_progress
            )
        elif suffix in WORKBOOK_SUFFIXES:
            yield from workbook.records(header)
        elif suffix in (".csv", ".tsv"):
            yield from delimited.records(header, self.encoding, self.on_progress)
        else:
            with unpacking.open_text(self.path, self.encoding, self.on_progress) as file:
                yield from self._json(file) if suffix == ".json" else self._json_lines(file)

    def _json_lines(self, file: TextIO) -> Iterator[Record]:
        for number, line in enumerate(lines_of(file, self.path), 1):
            try:
                value = json.loads(line)
                if "\\ud" in line or "\\uD" in line:
                    json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise InputError(f"{self.path}, line {number} holds half of a surrogate pair") from None
            except (ValueError, RecursionError) as error:
                if line.isspace():
                    continue
                raise InputError(
                    f"{self.path}, line {number} is not one JSON value: {getattr(error, 'msg', error)};"
                    " if its records span several lines, name the file .json"
                ) from None
            yield Record(value, "line", number)

    def _json(self, file: TextIO) -> Iterator[Record]:
        """An array of records, or records one after another, as `datasets` writes them."""
        stream = _Metered(file, self.path)
        prefix = "item" if stream.opens_an_array() else ""
        try:
            for value in ijson.items(stream, prefix, multiple_values=True, use_float=True):
                yield Record(value, "record", stream.count_record())
        except (ijson.JSONError, RecursionError) as error:
            said = " ".join(str(error).split()).removesuffix("(right here) ------^")
            raise InputError(
                f"{self.path} is not valid JSON after its first {stream.records} records: {said:.200}"
            ) from None


def is_table(path: Path) -> bool:
    return unpacking.format_suffix(path) in TEXT_SUFFIXES + BINARY_SUFFIXES


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def is_tab_separated(path: Path) -> bool:
    return unpacking.format_suffix(path) == ".tsv"


def check(path: Path) -> None:
    """That a table or a text unpacks whole, and within the limit."""
    if path.suffix.lower() in ARROW_SUFFIXES:
        unpacking.check_unpacked_size(path, (batch.nbytes for batch in arrow.batches(path, None)))
    elif path.suffix.lower() in WORKBOOK_SUFFIXES:
        unpacking.check_unpacked_size(path, workbook.part_sizes(path))
    unpacking.check(path)


def class_names(path: Path) -> dict[str, list[str]]:
    """By column, in lower case: the names that the file gives to the numbers of classes."""
    return arrow.class_names(path) if path.suffix.lower() in ARROW_SUFFIXES else copies.class_names(path)


class _Metered:
    """Text as the bytes that ijson wants, with a limit on those of one record."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._ahead, self._since_record = "", 0
        self.records = 0

    def opens_an_array(self) -> bool:
        while not self._ahead and (text := self._file.read(1 << 12)):
            self._ahead = text.lstrip()
        return self._ahead.startswith("[")

    def count_record(self) -> int:
        self.records, self._since_record = self.records + 1, 0
        return self.records

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        # The library's buffer takes no more bytes than it asks for, and a character can be four.
        text, self._ahead = self._ahead or self._file.read(size // 4), ""
        self._since_record += len(text)
        if self._since_record > MAX_RECORD_CHARACTERS:
            limit = f"{MAX_RECORD_CHARACTERS:,} characters"
            raise InputError(f"{self._path}, record {self.records + 1} is longer than the limit of {limit}")
        return text.encode()

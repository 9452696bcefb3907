"""Reads any table, a record at a time: CSV, TSV, JSON, JSON Lines, Parquet and Arrow. It knows nothing of their use."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import ijson

from splitfl.core.errors import InputError
from splitfl.data.files import unpacking
from splitfl.data.files.unpacking import OnProgress, TextEncoding

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
BINARY_SUFFIXES = (".parquet", ".arrow")
MAX_RECORD_CHARACTERS = 1 << 26
# The header of a CSV file is looked for in this many lines.
MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_ARROW_BATCH_ROWS = 256


class Record(NamedTuple):
    # A dict, or in JSON any value.
    value: Any
    # "line" or "record", and which one, from 1.
    unit: str
    number: int
    # In a CSV file: what separates its cells.
    delimiter: str = ""

    def place(self, path: Path) -> str:
        return f"{path}, {self.unit} {self.number}"


class NoSuchColumns(InputError):
    """The file holds something other than what its reader wants."""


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
    encoding: TextEncoding = TextEncoding()
    # For a CSV file whose header has none of `columns`.
    remedy: str | None = None
    # Whatever its name says.
    as_csv: bool = False

    def records(self) -> Iterator[Record]:
        if (suffix := ".csv" if self.as_csv else unpacking.format_suffix(self.path)) in BINARY_SUFFIXES:
            yield from self._arrow()
            return
        with unpacking.open_text(self.path, self.encoding, self.on_progress) as file:
            yield from {".csv": self._csv, ".tsv": self._csv, ".json": self._json}.get(suffix, self._json_lines)(file)

    def _uses(self, name: str) -> bool:
        return self.every_column or name in self.columns

    def _lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                limit = f"{MAX_RECORD_CHARACTERS:,} characters"
                raise InputError(f"{self.path}, line {number} is longer than the limit of {limit}")
            yield line

    def _json_lines(self, file: TextIO) -> Iterator[Record]:
        for number, line in enumerate(self._lines(file), 1):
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

    def _csv(self, file: TextIO) -> Iterator[Record]:
        lines = self._lines(file)
        top = list(itertools.islice(lines, MAX_TITLE_LINES))
        start, delimiter = self._find_header(top)
        if titles := [line.strip(f" \n{_DELIMITERS}") for line in top[:start] if line.strip(f' "\n{_DELIMITERS}')]:
            self.on_note(f"{self.path}: the header is on line {start + 1}, so {titles[0]!r:.60} above it is not read")
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        is_spaced, number = f"{delimiter} " in top[start], start + 1
        rest = itertools.chain(top[start:], lines)
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
        try:
            names = [name.strip() for name in next(reader)]
            lowered = [name.lower() for name in names]
            counts = Counter(lowered)
            if twice := [name for name in lowered if name and self._uses(name) and counts[name] > 1]:
                raise InputError(f"{self.path}, line {number} names the column {twice[0]} twice")
            number = start + reader.line_num + 1
            for cells in reader:
                if any(map(str.strip, cells[len(names) :])):
                    raise InputError(
                        f"{self.path}, line {number} has {len(cells)} cells, but the header has {len(names)};"
                        f" put a cell that holds {delimiter!r} in double quotes"
                    )
                if delimiter == "\t" and any(re.search(r"\t.*\n.*\t", cell) for cell in cells):
                    self.on_note(f"{self.path}: a quote on line {number} joins several lines into one cell")
                if any(map(str.strip, cells)):
                    if [cell.strip().lower() for cell in cells] == lowered:
                        self.on_note(f"{self.path}: lines that repeat the header are not read")
                    else:
                        if self.every_column:
                            cells += [""] * (len(names) - len(cells))
                        yield Record(dict(zip(names, cells, strict=False)), "line", number, delimiter)
                number = start + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {number} is not valid CSV: {error}; check its quotes") from None

    def _find_header(self, top: list[str]) -> tuple[int, str]:
        """Its index, and the delimiter: that which splits it into the most wanted columns."""
        delimiters = (
            sorted(_DELIMITERS, key=lambda one: one != "\t") if ".tsv" in self.path.name.lower() else _DELIMITERS
        )

        def wanted(place: tuple[int, str]) -> int:
            return sum(cell.strip(' "\n').lower() in self.columns for cell in top[place[0]].split(place[1]))

        if places := list(filter(wanted, itertools.product(range(len(top)), delimiters))):
            # A title just above the header may hold a column's name too.
            index, delimiter = max((place for place in places if place[0] <= places[0][0] + 2), key=wanted)
            # In a file of one column, nothing separates cells.
            return index, delimiter if delimiter in top[index] else "\x1f"
        first = next((line.strip() for line in top if line.strip()), "")
        if not first:
            raise NoSuchColumns(f"{self.path} is empty")
        refusal = f"{self.path} has no header with a known column; it begins with {first!r:.120}"
        raise NoSuchColumns(f"{refusal}; {self.remedy}" if self.remedy else refusal)

    def _arrow(self) -> Iterator[Record]:
        numbers = itertools.count(1)
        try:
            for batch in map(_in_microseconds, _arrow_batches(self.path, self.on_progress)):
                empty = dict.fromkeys(batch.schema.names)
                names = map(column_name, batch.schema.names)
                used = [index for index, name in enumerate(names) if self._uses(name) or name in self.optional]
                for row in batch.select(used).to_pylist() or [{}] * len(batch):
                    yield Record(empty | _without_nulls(row), "record", next(numbers))
        except UnicodeDecodeError:
            raise InputError(f"{self.path} holds text that is not UTF-8") from None


def column_name(spelling: str) -> str:
    return spelling.strip().lower()


def is_table(path: Path) -> bool:
    return unpacking.format_suffix(path) in TEXT_SUFFIXES + BINARY_SUFFIXES


def check(path: Path) -> None:
    """That a table or a text unpacks whole, and within the limit."""
    if path.suffix.lower() in BINARY_SUFFIXES:
        unpacking.check_unpacked_size(path, (batch.nbytes for batch in _arrow_batches(path, None)))
    unpacking.check(path)


def _arrow_batches(path: Path, on_progress: OnProgress | None) -> Iterator[Any]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow; run: pip install 'splitfl[parquet]'") from None
    try:
        with pa.OSFile(str(path)) as file:
            if path.suffix.lower() == ".parquet":
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches, done = parquet.iter_batches(_ARROW_BATCH_ROWS, use_threads=False), 0
                for batch in batches:
                    done += len(batch)
                    if on_progress:
                        on_progress(file.size() * done // parquet.metadata.num_rows)
                    yield batch
                return
            is_feather = file.read(6) == b"ARROW1"
            file.seek(0)
            reader = pa.ipc.open_file(file) if is_feather else pa.ipc.open_stream(file)
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader:
                if on_progress:
                    on_progress(file.tell())
                yield batch
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _in_microseconds(batch: Any) -> Any:
    """Python's times hold no more."""
    import pyarrow as pa

    for index, field in enumerate(batch.schema):
        if pa.types.is_timestamp(field.type) and field.type.unit == "ns":
            batch = batch.set_column(
                index, field.name, batch[index].cast(pa.timestamp("us", field.type.tz), safe=False)
            )
    return batch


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


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys that any other in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value

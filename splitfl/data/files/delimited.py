"""CSV and TSV files."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.data.files import unpacking
from splitfl.data.files.header import MAX_TITLE_LINES, Cells, Header
from splitfl.data.files.record import MAX_RECORD_CHARACTERS, Record, lines_of
from splitfl.data.files.unpacking import OnProgress, TextEncoding

_DELIMITERS = ",;\t|"
# In a file of one column, nothing separates cells.
_NO_DELIMITER = "\x1f"


def records(header: Header, encoding: TextEncoding, on_progress: OnProgress | None) -> Iterator[Record]:
    path = header.path
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with unpacking.open_text(path, encoding, on_progress) as file:
        lines = lines_of(file, path)
        top = list(itertools.islice(lines, MAX_TITLE_LINES))
        if any("\0" in line for line in top[:1]):
            raise encoding.refusal(path)
        start, delimiter = _find_header(header, top)
        is_bare = delimiter == "\t" and has_bare_quotes(path, encoding, start)
        reader = csv.reader(
            itertools.chain(top[start:], lines),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=f"{delimiter} " in top[start],
            quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        )

        def rows() -> Iterator[Cells]:
            number = start + 1
            try:
                for cells in reader:
                    yield number, cells
                    number = start + reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{path}, line {number} is not valid CSV: {error}; check its quotes") from None

        yield from header.records((line.strip(f' "\n{_DELIMITERS}') for line in top[:start]), rows(), delimiter)


def has_bare_quotes(path: Path, encoding: TextEncoding, start: int = 0) -> bool:
    """Whether a tab-separated file's quotes are text, as a database writes them. A spreadsheet's enclose cells.

    They are text if reading them otherwise would fail at, or join, lines that each hold a whole row.
    """
    with unpacking.open_text(path, encoding) as file:
        lines = itertools.islice(lines_of(file, path), start, None)
        tabs = next(lines, "").count("\t")
        # Of each line that the reader has taken for its present record: whether it holds a whole row.
        are_whole: list[bool] = []

        def watched(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                if line.strip():
                    are_whole.append(line.count("\t") == tabs)
                yield line

        try:
            for _ in csv.reader(watched(lines), delimiter="\t", strict=True):
                if tabs and len(are_whole) > 1 and all(are_whole):
                    return True
                are_whole.clear()
        except csv.Error:
            return all(are_whole)
    return False


def _find_header(header: Header, top: list[str]) -> tuple[int, str]:
    """Its index, and the delimiter."""
    delimiters = "\t" + _DELIMITERS if ".tsv" in header.path.name.lower() else _DELIMITERS
    found = header.find([[line.split(delimiter) for delimiter in delimiters] for line in top])
    if not found:
        raise header.absent(next((line.strip() for line in top if line.strip()), ""))
    index, way = found
    is_used = delimiters[way] in top[index] or delimiters[way] == "\t"
    return index, delimiters[way] if is_used else _NO_DELIMITER

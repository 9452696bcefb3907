"""Excel's workbooks. The table is the one sheet that has the wanted columns."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files.header import MAX_TITLE_LINES, Cells, Header
from splitfl.data.files.record import Record, column_name


def records(header: Header) -> Iterator[Record]:
    import openpyxl  # It takes a moment to import.

    path = header.path
    with _explaining(path), warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it passes over.
        book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
    with closing(book):
        sheet, top, start, _ = _find_table(header, book)
        titles = (" ".join(cells).strip() for cells in top[:start])
        yield from header.records(titles, itertools.islice(_rows(sheet, path), start, None))


def part_sizes(path: Path) -> list[int]:
    with _explaining(path), zipfile.ZipFile(path) as archive:
        return [entry.file_size for entry in archive.infolist()]


class _Table(NamedTuple):
    sheet: Any
    # Its first rows as text, and which of them is the header.
    top: list[list[str]]
    start: int
    # How many of the wanted columns it has.
    known: int


def _find_table(header: Header, book: Any) -> _Table:
    path, found, filled, first_row = header.path, list[_Table](), list[str](), ""
    for sheet in book.worksheets:
        top = [list(map(str, cells)) for _, cells in itertools.islice(_rows(sheet, path), MAX_TITLE_LINES)]
        if not any(top):
            continue
        filled.append(sheet.title)
        first_row = first_row or ", ".join(next(filter(None, top)))
        place = header.find([[cells] for cells in top]) if sheet.sheet_state == "visible" else None
        if place:
            known = sum(column_name(cell) in header.columns for cell in top[place[0]])
            found.append(_Table(sheet, top, place[0], known))
    if not found:
        raise header.absent(first_row)
    # A sheet that describes the columns has their names too, but one in a row.
    best = max(found, key=lambda table: table.known)
    rivals = [table.sheet.title for table in found if table.known == best.known]
    if len(rivals) > 1:
        raise InputError(
            f"{path} has these columns in several sheets ({', '.join(rivals):.200}); save each as a file of its own"
        )
    if others := [title for title in filled if title != best.sheet.title]:
        header.on_note(f"{path}: the sheet {best.sheet.title} is read, and not {', '.join(others):.200}")
    return best


def _rows(sheet: Any, path: Path) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the table short.
    with _explaining(path):
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = list(map(_value, row))
            while cells and cells[-1] == "":
                cells.pop()
            yield number, cells


def _value(cell: Any) -> Any:
    """A number, a switch or a text. A code whose format pads it with zeros is the text that Excel shows."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return re.sub(r"_x000D_\n?", "\n", value)
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, date | time | timedelta):
        return str(value)
    if type(value) is int and re.fullmatch(r"00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return value


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each part of a damaged workbook fails in its own way.
        raise InputError(f"cannot read {path} as a workbook without a password: {error!s:.200}") from None

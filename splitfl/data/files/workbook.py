"""Excel's workbooks. The table is the one sheet that has the wanted columns."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.data.files.header import MAX_TITLE_LINES, Cells, Header
from splitfl.data.files.record import Record


def records(header: Header) -> Iterator[Record]:
    import openpyxl  # It takes a moment to import.

    path = header.path
    with _explaining(path), warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it passes over.
        book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
    with closing(book):
        sheet, start, top = _find_sheet(header, book)
        titles = (" ".join(cells).strip() for cells in top[:start])
        yield from header.records(titles, itertools.islice(_rows(sheet, path), start, None))


def part_sizes(path: Path) -> list[int]:
    with _explaining(path), zipfile.ZipFile(path) as archive:
        return [entry.file_size for entry in archive.infolist()]


def _find_sheet(header: Header, book: Any) -> tuple[Any, int, list[list[str]]]:
    """With its header's index, and its first rows as text."""
    path, found, first_row = header.path, [], ""
    filled = []
    for sheet in book.worksheets:
        top = [list(map(str, cells)) for _, cells in itertools.islice(_rows(sheet, path), MAX_TITLE_LINES)]
        if not any(top):
            continue
        filled.append(sheet.title)
        first_row = first_row or ", ".join(next(filter(None, top)))
        place = header.find([[cells] for cells in top]) if sheet.sheet_state == "visible" else None
        if place:
            known = sum(cell.strip().lower() in header.columns for cell in top[place[0]])
            found.append((known, sheet, place[0], top))
    if not found:
        raise header.absent(first_row)
    # A sheet that describes the columns has their names too, but one in a row.
    most = max(known for known, *_ in found)
    best = [rest for known, *rest in found if known == most]
    if len(best) > 1:
        names = ", ".join(sheet.title for sheet, *_ in best)
        raise InputError(f"{path} has these columns in several sheets ({names:.200}); save each as a file of its own")
    sheet, start, top = best[0]
    others = [title for title in filled if title != sheet.title]
    if others:
        header.on_note(f"{path}: the sheet {sheet.title} is read, and not {', '.join(others):.200}")
    return sheet, start, top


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

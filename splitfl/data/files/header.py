"""From rows of cells to records, in a CSV file or a sheet: where the header is, and what stands above and under it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files.record import NoSuchColumns, Record, column_name

# The header is looked for in this many lines.
MAX_TITLE_LINES = 20

# A row's number in its file, from 1, and its cells.
Cells = tuple[int, list[Any]]


class Header(NamedTuple):
    """What is wanted of one. See `Table` for the fields."""

    path: Path
    columns: Collection[str]
    on_note: Callable[[str], None]
    every_column: bool
    remedy: str | None

    def uses(self, name: str) -> bool:
        return self.every_column or name in self.columns

    def find(self, top: Sequence[Sequence[list[str]]]) -> tuple[int, int] | None:
        """`top` has the first rows, each split in several ways. Gives the row and the way with the most known names."""
        known = {
            (index, way): sum(cell.strip(' "\n').lower() in self.columns for cell in cells)
            for index, ways in enumerate(top)
            for way, cells in enumerate(ways)
        }
        places = [place for place, count in known.items() if count]
        # A title just above the header may hold a column's name too.
        return max((place for place in places if place[0] <= places[0][0] + 2), key=known.__getitem__, default=None)

    def absent(self, first_row: str) -> NoSuchColumns:
        if not first_row:
            return NoSuchColumns(f"{self.path} is empty")
        refusal = f"{self.path} has no header with a known column; it begins with {first_row!r:.120}"
        return NoSuchColumns(f"{refusal}; {self.remedy}" if self.remedy else refusal)

    def records(self, titles: Iterable[str], rows: Iterator[Cells], delimiter: str = "") -> Iterator[Record]:
        """The first of `rows` is the header, and `titles` stood above it. A sheet has no `delimiter`."""
        unit = "line" if delimiter else "row"
        number, cells = next(rows)
        title = next(filter(None, titles), None)
        if title:
            self.on_note(f"{self.path}: the header is on {unit} {number}, so {title!r:.60} above it is not read")
        names = [str(cell).strip() for cell in cells]
        lowered = list(map(column_name, names))
        for name, count in Counter(lowered).items():
            if name and count > 1 and self.uses(name):
                raise InputError(f"{self.path}, {unit} {number} names the column {name} twice")
        follows_empty_row = False
        for number, cells in rows:
            if any(map(_is_filled, cells[len(names) :])):
                remedy = f"put a cell that holds {delimiter!r} in double quotes" if delimiter else "name each column"
                raise InputError(
                    f"{self.path}, {unit} {number} has {len(cells)} cells, but the header has {len(names)}; {remedy}"
                )
            if not any(map(_is_filled, cells)):
                follows_empty_row = True
            elif column_name(str(cells[0])) == lowered[0] and [column_name(str(cell)) for cell in cells] == lowered:
                self.on_note(f"{self.path}: {unit}s that repeat the header are not read")
            else:
                if self.every_column or not delimiter:
                    cells += [""] * (len(names) - len(cells))
                yield Record(dict(zip(names, cells, strict=False)), unit, number, delimiter, follows_empty_row)
                follows_empty_row = False


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())

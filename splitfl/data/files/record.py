"""What the readers of all formats give, and their limit on its size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from splitfl.core.errors import InputError

MAX_RECORD_CHARACTERS = 1 << 26
# What a message calls the source of records that came over HTTP.
REQUEST = Path("the request")


class Record(NamedTuple):
    # A dict, or in JSON any value.
    value: Any
    # "line", "row" or "record", and which one, from 1.
    unit: str
    number: int
    # In a CSV file: what separates its cells.
    delimiter: str = ""
    follows_empty_row: bool = False

    def place(self, path: Path) -> str:
        return f"{path}, {self.unit} {self.number}"


class NoSuchColumns(InputError):
    """The file holds something other than what its reader wants."""


def column_name(spelling: str) -> str:
    return spelling.strip().lower()


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{path}, line {number} is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters")
        yield line

"""From the columns of a user's table to the fields that a task reads. Letter case and outer spaces do not count."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.files import tables
from splitfl.data.files.tables import NoSuchColumns, Record, Table, column_name
from splitfl.data.files.unpacking import OnProgress, TextEncoding
from splitfl.job.resolved import ResolvedJob


class Field(NamedTuple):
    # The names that its column may have, the likeliest first.
    names: tuple[str, ...]
    # For a table that has none of them.
    remedy: str

    @classmethod
    def named(cls, column: str, key: str) -> "Field":
        """The column that the user has named under that key."""
        return cls((column_name(column),), f"check {key}")


def mapped_fields(job: ResolvedJob, fields: Collection[str]) -> dict[str, Field]:
    """Those of `fields` to which `data.columns` gives a column."""
    key = job.key("data.columns")
    columns = {field: column for field, column in (job.data.columns or {}).items() if column is not None}
    if unknown := sorted(columns.keys() - set(fields)):
        raise InputError(
            f"{key} has the key {unknown[0]:.80}; its keys are splitfl's names ({', '.join(sorted(fields))}),"
            " and its values are yours"
        )
    return {field: Field.named(column, key) for field, column in columns.items()}


def ignored_fields(job: ResolvedJob) -> set[str]:
    """The fields and the columns that `data.columns` sets to null, because they are meant to be unused."""
    return {field for field, column in (job.data.columns or {}).items() if column is None}


class Schema(NamedTuple):
    fields: Mapping[str, Field]
    # Other columns by which the header of a CSV file is known.
    known: Collection[str] = ()
    # See `Table` for these.
    remedy: str = ""
    optional: Collection[str] = ()
    every_column: bool = False
    encoding: TextEncoding = TextEncoding()

    def table(self, path: Path, on_note: Callable[[str], None], on_progress: OnProgress | None = None) -> Table:
        columns = {name for field in self.fields.values() for name in field.names} | set(self.known)
        table = Table(path, columns, on_note, on_progress, self.optional, self.every_column)
        return table._replace(remedy=self.remedy, encoding=self.encoding)

    def records(self, path: Path, on_note: Callable[[str], None]) -> Iterator[Record]:
        """Of a table whose every record is an object."""
        tables.check(path)
        for record in self.table(path, on_note).records():
            if not isinstance(record.value, dict):
                raise NoSuchColumns(f"{record.place(path)} should be an object with a key for each column")
            yield record


def unused_note(path: Path, names: Collection[str]) -> str:
    """Of the columns of a file that nothing reads."""
    listed = ", ".join(f"{name:.60}" for name in sorted(names))
    return f"{path}: {'these columns are' if len(names) > 1 else 'this column is'} not used: {listed:.2000}"


class Row(dict[str, Any]):
    """A record's cells by field. Asking for a field that it lacks tells the user which column is missing."""

    def __init__(self, schema: Schema, record: Mapping[str, Any], place: str) -> None:
        self._schema, self._record, self.place = schema, record, place
        cells = {column_name(name): cell for name, cell in record.items()}
        for field, (names, _) in schema.fields.items():
            if present := [name for name in names if name in cells]:
                self[field] = cells[present[0]]

    def __missing__(self, field: str) -> Any:
        names, remedy = self._schema.fields[field]
        columns = ", ".join(map(column_name, self._record)) or "an empty record"
        raise NoSuchColumns(f"{self.place} has no column {names[0]:.80}, only {columns:.400}; {remedy}")

    def require(self, fields: Iterable[str]) -> None:
        for field in fields:
            if field not in self:
                self.__missing__(field)

"""Settles whether a column's dates have the day or the month first."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.tabular.dates import Order
from splitfl.data.tabular.table import Table
from splitfl.job.resolved import ResolvedJob

_FIRST: dict[Order, str] = {"dmy": "day", "mdy": "month"}


class DateOrder(NamedTuple):
    """The job's setting, and its key."""

    stated: Order | None
    key: str

    @classmethod
    def of_job(cls, job: ResolvedJob) -> "DateOrder":
        return cls(job.data.date_order, job.key("data.date_order"))

    def of(self, table: Table, names: Collection[str], trained: Mapping[str, Order | None]) -> dict[str, Order | None]:
        """For those columns. One that does not show its order follows training, or else the others."""
        shown = {name: self._shown(table, name) for name in names}
        orders = {order for order in shown.values() if order}
        common = min(orders) if len(orders) == 1 else None
        found = {name: self.stated or shown[name] or trained.get(name) or common for name in names}
        for name, order in found.items():
            doubtful = None if order else table.column(name).dates.doubtful
            if doubtful is not None:
                raise InputError(
                    f"in the column {name:.80}, {_cell(table, name, doubtful)} may have the day or the month first;"
                    f" set {self.key} to dmy or mdy"
                )
        return found

    def _shown(self, table: Table, name: str) -> Order | None:
        dates = table.column(name).dates
        doubtful = None if self.stated else dates.year_may_be_first
        if doubtful is not None:
            raise InputError(
                f"in the column {name:.80}, {_cell(table, name, doubtful)} may have the year first; write its years"
                f" with four digits, or set {self.key} to dmy or mdy"
            )
        codes = {order: dates.showing(order) for order in _FIRST}
        cells = {order: _cell(table, name, code) for order, code in codes.items() if code is not None}
        if len(cells) > 1:
            raise InputError(
                f"in the column {name:.80}, {cells['dmy']} has the day first, but {cells['mdy']} has the month first;"
                " write all its dates in one way"
            )
        for order, cell in cells.items():
            if self.stated not in (None, order):
                raise InputError(
                    f"in the column {name:.80}, {cell} has the {_FIRST[order]} first, but {self.key} is"
                    f" {self.stated}; correct one of them"
                )
        return next(iter(cells), None)


def _cell(table: Table, name: str, code: int) -> str:
    column = table.column(name)
    return table.cell(column, column.first_row(code))

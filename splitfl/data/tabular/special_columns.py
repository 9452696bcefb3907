"""The columns that are neither features nor labels: each row's weight, and the date by which rows are held out."""

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files.record import column_name
from splitfl.data.tabular import preprocessing
from splitfl.data.tabular.date_order import DateOrder
from splitfl.data.tabular.table import Table
from splitfl.job.resolved import ResolvedJob


def weights(job: ResolvedJob, table: Table, rows: np.ndarray) -> np.ndarray:
    column, key = table.column(column_name(str(job.data.weight))), job.key("data.weight")
    found = column.numbers[column.codes[rows]]
    odd = rows[~(np.isfinite(found) & (found >= 0))]
    if len(odd):
        raise InputError(f"{key}: {table.cell(column, odd.min())} is no weight; give each row a number from 0 on")
    if not found.any():
        raise InputError(f"{key}: every row of {table.files[0].path} has the weight 0")
    return found


def latest(job: ResolvedJob, table: Table, rows: np.ndarray) -> np.ndarray:
    """Which of `rows` are the latest `data.eval_fraction`. Rows of one date stay together."""
    name, key = column_name(str(job.data.split_by)), job.key("data.split_by")
    column = table.column(name)
    if preprocessing.kind_of(column, rows, "number") == "date":
        order = DateOrder.of_job(job).of(table, [name], {})[name]
        times = column.dates.days(order or "dmy", column.dates.first_year)[column.codes[rows]]
    else:
        times = column.numbers[column.codes[rows]]
    odd = rows[np.isnan(times)]
    if len(odd):
        raise InputError(f"{key}: {table.cell(column, odd.min())} is no date; give each row one, or remove the row")
    moments, counts = np.unique(times, return_counts=True)
    if len(moments) < 2:
        raise InputError(f"{key}: all rows have the same {column.name:.80}, so none are later than the others")
    from_each = 1 - np.cumsum(counts)[:-1] / len(rows)
    return times >= moments[1 + np.abs(from_each - (job.data.eval_fraction or 0)).argmin()]

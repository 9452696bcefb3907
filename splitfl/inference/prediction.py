"""`splitfl predict`: an evaluation without labels, whose scores the head writes to a CSV file."""

import csv
import functools
import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splitfl.core import outputs, urls
from splitfl.core.errors import InputError
from splitfl.core.tensors import Tensors
from splitfl.data.examples import Examples
from splitfl.data.files import discovery
from splitfl.data.labelled import Labelled
from splitfl.data.tabular.dataset import Tabular
from splitfl.job.load import Settings
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.tasks.metrics import Column, Metrics
from splitfl.tasks.table_metrics import TableMetrics
from splitfl.tasks.task import Task

_HEADER = re.compile(rb"(id,)?prediction(,score)?(\r\n|,\"?score_|,reason_1,)")
_KIND = outputs.Kind(
    "a file that splitfl predict wrote", lambda path: bool(_HEADER.match(outputs.start_of(path))), "choose another --to"
)

# A text, or one or several numbers.
Cell = str | np.ndarray

log = logging.getLogger(__name__)


class Predicted(NamedTuple):
    """What a model has predicted for some files."""

    ids: Sequence[str] | None
    columns: Mapping[str, Column]
    # The rows, in the order of the files.
    order: Sequence[int]

    def write(self, path: Path) -> None:
        columns, text = self._with_ids(), io.StringIO(newline="")
        writer = csv.writer(text)
        writer.writerow(columns)
        writer.writerows([_written(cells[row]) for cells in columns.values()] for row in self.order)
        outputs.write(path, _KIND, text.getvalue())

    def as_json(self) -> list[dict[str, Any]]:
        """For each row, with the digits that a file would have."""
        columns = self._with_ids()
        return [{name: _json_value(cells[row]) for name, cells in columns.items()} for row in self.order]

    def _with_ids(self) -> Mapping[str, Column]:
        return {"id": self.ids, **self.columns} if self.ids and any(self.ids) else self.columns


class Predictions(Metrics):
    """Takes the place of a head's `Metrics`, so that no figure leaves the head."""

    def __init__(self, reasons: int = 0) -> None:
        """A row that comes with its variants gets that many `reasons`."""
        self.reasons = reasons
        self._batches: list[Mapping[str, Column]] = []

    def of(self, task: Task) -> "Predictions":
        """`task` is the head's."""
        self._task = task
        return self

    def clear(self) -> None:
        self._batches = []
        self.metrics.clear()
        if isinstance(self.metrics, TableMetrics):
            self.metrics.reasons = self.reasons

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        if found := self.metrics.predictions(outputs, targets):
            self._batches.append(found)

    @functools.cached_property
    def metrics(self) -> Metrics:
        return self._task.metrics()

    def columns(self) -> dict[str, Column]:
        names = self._batches[0] if self._batches else ()
        return {name: _joined([batch[name] for batch in self._batches]) for name in names}

    def as_json(self) -> list[dict[str, Any]]:
        """For each row, with the digits that a file would have."""
        columns = self.columns()
        return [dict(zip(columns, map(_json_value, row), strict=True)) for row in zip(*columns.values(), strict=True)]

    def figures(self) -> dict[str, float]:
        return {}

    def of_files(self) -> Predicted:
        """In the order of the head's own files."""
        task = self._task
        assert isinstance(task.dataset, Examples | Tabular | Labelled)
        places, ids = task.dataset.examples()
        left_out = len(task.ids["data.eval"]) - len(places) if task.ids else 0
        if left_out:
            log.warning("%s rows have no prediction, because another owner lacks their ids.", f"{left_out:,}")
        return Predicted(ids, self.columns(), np.argsort(places).tolist())


def data_settings(job: Config, given: Sequence[str]) -> tuple[Settings, list[str]]:
    """What makes the `[OWNER=]FILE` in `given` a job's held-out data, and the owners that they name."""
    owners = topology_of(job).owners
    paths: dict[str, list[str]] = {}
    for owner, path in _with_owners(given, owners):
        paths.setdefault(owner, []).append(path)
    settings: Settings = {"data.eval": paths.get(""), "data.eval_fraction": None}
    settings |= {f"owners.{owner}.eval": paths.get(owner) for owner in owners}
    return settings, [owner for owner in paths if owner]


def check_destination(path: Path, given: Sequence[str]) -> None:
    patterns = [part for one in given for part in (one, one.partition("=")[2]) if part]
    outputs.guard(path, _KIND, (file for pattern in patterns for file in discovery.matches(pattern)))


def _with_owners(given: Sequence[str], owners: Sequence[str]) -> Iterator[tuple[str, str]]:
    for one in given:
        owner, _, path = one.partition("=")
        if path and owner.lower() in owners:
            yield owner.lower(), path
        elif len(owners) > 1:
            raise InputError(
                f"say whose file {urls.shown(one):.200} is, as in --data {owners[0]}=FILE;"
                f" the owners are {', '.join(owners)}"
            )
        else:
            yield owners[0] if owners else "", one


def _joined(parts: list[Column]) -> Column:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [cell for part in parts for cell in part]


def _json_value(cell: Cell) -> Any:
    if isinstance(cell, str):
        return cell
    numbers = [float(f"{value:.7g}") if np.isfinite(value) else None for value in cell.flat]
    return numbers if numbers[1:] else numbers[0]


def _written(cell: Cell) -> str:
    """A spreadsheet would run a text that begins like a formula. An id or a class such as -1 is none."""
    if not isinstance(cell, str):
        return " ".join(f"{value:.7g}" for value in cell.flat)
    is_number = re.fullmatch(r"[-+]?\d+\.?\d*(e[-+]?\d+)?", cell)
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell

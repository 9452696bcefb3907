"""`splitfl predict`: an evaluation without labels, whose scores the head writes to a CSV file."""

import csv
import functools
import io
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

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
from splitfl.tasks.task import Task

_HEADER = re.compile(rb"(id,)?prediction(,score)?(\r\n|,\"?score_)")
_KIND = outputs.Kind(
    "a file that splitfl predict wrote", lambda path: bool(_HEADER.match(outputs.start_of(path))), "choose another --to"
)

# A text, or one or several numbers.
Cell = str | np.ndarray

log = logging.getLogger(__name__)


class Predictions(Metrics):
    """Takes the place of a head's `Metrics`, so that no figure leaves the head."""

    def of(self, task: Task) -> "Predictions":
        """`task` is the head's."""
        self._task = task
        return self

    def clear(self) -> None:
        self._batches: list[Mapping[str, Column]] = []

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        self._batches.append(self._metrics.predictions(outputs, targets))

    @functools.cached_property
    def _metrics(self) -> Metrics:
        return self._task.metrics()

    def figures(self) -> dict[str, float]:
        return {}

    def write(self, path: Path) -> int:
        """In the order of the head's own file. Returns the number of rows."""
        task = self._task
        assert isinstance(task.dataset, Examples | Tabular | Labelled)
        places, ids = task.dataset.examples()
        names = self._batches[0] if self._batches else ()
        columns = {name: _joined([batch[name] for batch in self._batches]) for name in names}
        write_csv(path, ids, columns, np.argsort(places))
        left_out = len(task.ids["data.eval"]) - len(places) if task.ids else 0
        if left_out:
            log.warning("%s rows have no prediction, because another owner lacks their ids.", f"{left_out:,}")
        return len(places)


def write_csv(path: Path, ids: Sequence[str] | None, columns: Mapping[str, Column], order: Iterable[int]) -> None:
    if ids and any(ids):
        columns = {"id": ids, **columns}
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_written(cells[row]) for cells in columns.values()] for row in order)
    outputs.write(path, _KIND, text.getvalue())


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


def _written(cell: Cell) -> str:
    """A spreadsheet would run a text that begins like a formula. An id or a class such as -1 is none."""
    if not isinstance(cell, str):
        return " ".join(f"{value:.7g}" for value in cell.flat)
    is_number = re.fullmatch(r"[-+]?\d+\.?\d*(e[-+]?\d+)?", cell)
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell

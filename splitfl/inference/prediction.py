"""`splitfl predict`: an evaluation without labels, whose scores the head writes to a CSV file."""

import csv
import functools
import io
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from splitfl.core import outputs
from splitfl.core.errors import InputError
from splitfl.core.tensors import Tensors
from splitfl.data.examples import Examples
from splitfl.data.files import discovery
from splitfl.data.labelled.dataset import Labelled
from splitfl.data.tabular.dataset import Tabular
from splitfl.job.load import Settings
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import topology_of
from splitfl.tasks.metrics import Quality
from splitfl.tasks.registry import task_of
from splitfl.tasks.task import Task

_HEADER = re.compile(rb"(id,)?prediction(,score)?\r\n")
_KIND = outputs.Kind(
    "a file that splitfl predict wrote", lambda path: bool(_HEADER.match(outputs.start_of(path))), "choose another --to"
)

log = logging.getLogger(__name__)


class Predictions(Quality):
    """Takes the place of a head's `Quality`, so that no figure leaves the head."""

    def of(self, task: Task) -> "Predictions":
        """`task` is the head's."""
        self._task = task
        return self

    def clear(self) -> None:
        self._columns: dict[str, list[str]] = defaultdict(list)

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        for name, cells in self._quality.predictions(outputs, targets).items():
            self._columns[name] += cells

    @functools.cached_property
    def _quality(self) -> Quality:
        return self._task.quality()

    def figures(self) -> dict[str, float]:
        return {}

    def write(self, path: Path) -> int:
        """In the order of the head's own file. Returns the number of rows."""
        task = self._task
        assert isinstance(task.dataset, Examples | Tabular | Labelled)
        places, ids = task.dataset.examples()
        write_csv(path, ({"id": ids} if ids else {}) | self._columns, np.argsort(places))
        if left_out := task.ids and len(task.ids["data.eval"]) - len(places):
            log.warning("%s rows have no prediction, because another owner lacks their ids.", f"{left_out:,}")
        return len(places)


def write_csv(path: Path, columns: dict[str, list[str]], order: Iterable[int]) -> None:
    text = io.StringIO(newline="")
    csv.writer(text).writerow(columns)
    csv.writer(text).writerows([_as_text(one[row]) for one in columns.values()] for row in order)
    outputs.write(path, _KIND, text.getvalue())


def continues_texts(job: Config) -> bool:
    return task_of(job).name == CAUSAL_LM


def data_settings(job: Config, given: Sequence[str]) -> tuple[Settings, list[str]]:
    """What makes the `[OWNER=]FILE` in `given` a job's held-out data, and the owners that they name."""
    owners, paths = topology_of(job).owners, dict[str, list[str]]()
    for owner, path in _with_owners(given, owners):
        paths.setdefault(owner, []).append(path)
    settings: Settings = {"data.eval": paths.get(""), "data.eval_fraction": None}
    return settings | {f"owners.{owner}.eval": paths.get(owner) for owner in owners}, [*filter(None, paths)]


def check_destination(path: Path, given: Sequence[str]) -> None:
    patterns = [part for one in given for part in (one, one.partition("=")[2]) if part]
    outputs.guard(path, _KIND, (file for pattern in patterns for file in discovery.matches(pattern)))


def _with_owners(given: Sequence[str], owners: Sequence[str]) -> Iterator[tuple[str, str]]:
    for one in given:
        owner, _, path = one.partition("=")
        if path and owner.lower() in owners:
            yield owner.lower(), path
        elif owners[1:]:
            raise InputError(
                f"say whose file {one:.200} is, as in --data {owners[0]}=FILE; the owners are {', '.join(owners)}"
            )
        else:
            yield "".join(owners), one


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    is_number = re.fullmatch(r"[-+]?\d+\.?\d*(e[-+]?\d+)?", cell)
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell

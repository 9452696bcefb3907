"""The model that an owner of a table would have alone: the same family, on its own columns or its own rows.

It shows what the others add. By columns it is also kept, and scores a customer for whom a partner cannot.
"""

import json
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from splitfl.core import files
from splitfl.core.tensor_file import read_tensors, write_tensors
from splitfl.core.tensors import BINS, Lazy
from splitfl.data.files.record import Record
from splitfl.data.tabular.dataset import Tabular
from splitfl.data.tabular.view import Variants
from splitfl.job.load import build, settings_of, with_owners
from splitfl.job.resolved import Mode
from splitfl.job.schema import Config
from splitfl.job.tabular import VALIDATE_EVERY
from splitfl.job.topology import topology_of
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.runs.checkpoints.store import writing
from splitfl.runtime import unsplit
from splitfl.runtime.scheduler.decisions import has_converged, is_best, is_due, total_steps
from splitfl.tasks.calibration import Scored, alone
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.scorecard import ScorecardTask
from splitfl.tasks.table_metrics import TableMetrics
from splitfl.tasks.tabular import TabularTask

# In the head's folder. Beside the weights it has the joint model's step, and the parties' data states as JSON.
FILE = "own-model.safetensors"
_STEP, _STATES = "step", "data_states"
# Nothing leaves the site, so no defence applies.
_PLAIN = {"privacy.secret_init": False, "privacy.narrow": None, "privacy.warmup_steps": 0, "provider": None}


class OwnModel:
    def __init__(
        self,
        config: Config,
        head: str,
        run: Path,
        data_states: Mapping[str, DataState | None],
        shared: unsplit.Shared | None = None,
        mode: Mode | None = None,
    ) -> None:
        """`config` is the joint job. By columns, the model has the `shared` rows alone."""
        owner = str(topology_of(config).parties[head].owner)
        self._config = unsplit.in_fp32(build(with_owners(settings_of(config), [owner]), _PLAIN), head)
        self._tasks = unsplit.load_tasks(self._config, run, data_states, shared, mode)
        task = self._tasks[head]
        assert isinstance(task, TabularTask) and task.dataset
        (first,) = task.topology.routes[0].firsts
        inputs = self._tasks[first].dataset
        assert isinstance(inputs, Tabular)
        self._head, self._inputs, self._labels = task, inputs, task.dataset
        self._model = unsplit.Unsplit(self._tasks, head)

    @classmethod
    def kept_in(cls, folder: Path, config: Config, head: str, run: Path) -> "OwnModel":
        """For requests. `config` names no file."""
        tensors = read_tensors(folder / FILE)
        states = json.loads(tensors[_STATES].tobytes())
        found = cls(config, head, run, states, mode=Mode.PREDICT)
        found._model.stage.load(tensors.only(tensors.keys() - {_STEP, _STATES}), Lazy.of({}))
        found._head.resume(states[head])
        return found

    def train(self, joint_updates: int, stop: threading.Event) -> None:
        """A network trains for as long as the joint one did, unless it can stop by itself."""
        if isinstance(self._head, ScorecardTask):
            self._fit_scorecard(self._head)
            return
        validates, train, losses = bool(self._labels.validation_rows), self._config.train, list[float]()
        stops_itself = not train.has_length and (validates or train.validation_fraction)
        total = total_steps(self._config, self._labels.rows("data.train"), validates) if stops_itself else joint_updates
        for step in range(1, total + 1):
            if stop.is_set() or (stops_itself and has_converged(losses)):
                return
            self._model.train(step)
            if validates and (is_due(step, VALIDATE_EVERY) or step == total):
                self._validate(losses)

    def evaluate(self) -> TableMetrics:
        metrics = self.metrics()
        self._model.evaluate(metrics)
        return metrics

    def metrics(self) -> TableMetrics:
        metrics = self._head.metrics()
        assert isinstance(metrics, TableMetrics)
        return metrics

    def score(self, records: Sequence[Record], explains: bool, observer: Metrics) -> None:
        rows = self._inputs.parse(records)
        names = tuple(self._inputs.blocks().names) if explains else ()
        for dataset in (self._inputs, self._labels):
            dataset.use(rows)
            dataset.variants = Variants(len(names), 0, names)
        observer.clear()
        self._model.evaluate(observer)

    @property
    def head(self) -> TabularTask:
        return self._head

    def save(self, folder: Path, step: int) -> None:
        stage = self._model.stage
        states = {
            name: task.dataset.data_state() | task.data_state for name, task in self._tasks.items() if task.dataset
        }
        notes = {_STEP: np.array([step]), _STATES: np.frombuffer(json.dumps(states).encode(), np.uint8)}
        weights = Lazy.of({})
        for task in self._tasks.values():
            weights |= task.first_weights()
        stage.swap_averages()
        with writing(folder / FILE), files.replacing(folder / FILE) as draft:
            write_tensors(draft, weights | stage.state()[0] | Lazy.of(notes))
        stage.swap_averages()

    def _validate(self, losses: list[float]) -> None:
        metrics = self.metrics()
        self._inputs.is_validating = self._labels.is_validating = True
        self._model.evaluate(metrics, latest=True)
        self._inputs.is_validating = self._labels.is_validating = False
        loss = self._head.calibrate(metrics, alone) / metrics.count
        if is_best(loss, losses):
            self._head.keep_best(self._model.stage, metrics, alone)
        if math.isfinite(loss):
            losses.append(loss)

    def _fit_scorecard(self, head: ScorecardTask) -> None:
        from splitfl.engines.scorecard.additive import Design
        from splitfl.engines.scorecard.owner import PointsStage, logits, outcomes_in

        stage, outcomes = self._model.stage, outcomes_in(self._labels.sample())
        assert isinstance(stage, PointsStage)
        design = Design(stage.spec.layout, self._inputs.sample()[BINS])
        stage.refit(design, outcomes)
        head.learn_threshold(Scored(logits(stage.training_parts(design)[0], outcomes.labels), *outcomes))


def stored_step(folder: Path) -> int | None:
    """That of the joint model, when the own model in a head's folder was trained. None if it has no sound one."""
    try:
        return int(read_tensors(folder / FILE)[_STEP][0])
    except (OSError, SafetensorError, KeyError, IndexError):
        return None

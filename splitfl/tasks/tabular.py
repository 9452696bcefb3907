"""`model.family: tabular`: a small network on a table's columns.

Each embedding is one layer with a tanh, over its inputs and a short vector for each embedded category. A backbone joins
what they give, and has `model.num_layers` layers with a ReLU. The head is one layer, with a cross-entropy or a squared
error. All are `model.hidden_size` wide, but for the embeddings under `privacy.narrow`.
"""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.tensors import CATEGORIES, FEATURES, Lazy
from splitfl.data.tabular.dataset import Tabular
from splitfl.data.tabular.pooled import Pool
from splitfl.engines.stage import Replicable, Stage
from splitfl.job.schema import TABULAR, Config
from splitfl.job.topology import Party
from splitfl.models.custom import refuse_other_keys
from splitfl.models.export import Destination, as_json, write_weights
from splitfl.privacy.secret import Secret
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.calibration import Calibration, Scored, Threshold, Total
from splitfl.tasks.custom import CustomTask, open_dataset
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.spec import TaskSpec
from splitfl.tasks.table_metrics import TableMetrics

PREPROCESSING_FILE = "preprocessing.json"
# What goes into the tanh of an embedding that is never trained has this standard deviation, over this many rows.
_FROZEN_SPREAD, _SAMPLE_ROWS = 0.4, 4096
# A category's vector has this many numbers. They start small if they are trained, and must tell it apart if not.
_CATEGORY_WIDTH, _TRAINED_CATEGORY_SPREAD, _FROZEN_CATEGORY_SPREAD = 16, 0.02, 0.25


class TabularTask(CustomTask):
    dataset: Tabular | None
    _threshold = Threshold()
    # Of the last validation.
    _calibration = Calibration()

    @property
    def _starts_from_secret(self) -> bool:
        return super()._starts_from_secret or bool(self.party.reads and self.config.privacy.secret_init)

    def keep_rows(self, shared: dict[str, np.ndarray] | None) -> None:
        super().keep_rows(shared)
        self._note_columns()

    @property
    def is_pooled(self) -> bool:
        return bool(self.dataset and self.dataset.is_pooled and self.job.trains)

    def agree(self, pool: Pool, agreed: DataState | None) -> None:
        """With the other owners' ends. `agreed` is the data state of one that has their preprocessing already."""
        dataset = self.dataset
        assert dataset
        if not dataset.is_agreed:
            if agreed:
                dataset.adopt(agreed)
            else:
                dataset.fit_together(pool)
            self.keep_rows(None)
        if self.party.reads == "labels" and self.topology.ends == "shared":
            dataset.weigh_against_owners(pool)

    def metrics(self) -> Metrics:
        if not (self.dataset and self.party.reads == "labels"):
            return Metrics()
        metrics = TableMetrics(self.dataset, lambda: self._threshold)
        metrics.choose_positive(self.job.data.positive)
        if self.job.data.threshold and not metrics.has_two_classes:
            raise InputError("data.threshold is for labels with two classes; remove it")
        return metrics

    def resume(self, data_state: DataState) -> None:
        self._set_threshold(Threshold.kept_in(data_state) or Threshold())

    def calibrate(self, validated: TableMetrics, total: Total) -> float:
        """At the head, after a validation. Returns the sum of the losses that calibrated scores would have had."""
        if validated.labels.is_regression or not (validated.keeps_rows and self._trains_head):
            return validated.loss_sum
        rows = validated.rows()
        self._calibration = Calibration.fit(rows, total)
        return float(self._calibrated(rows).losses().sum()) if validated.count else 0.0

    def keep_best(self, stage: Stage, validated: Metrics, total: Total) -> None:
        """The weights that were just validated become the model's. The calibration goes into the head's."""
        stage.keep_best()
        if not isinstance(validated, TableMetrics):
            return
        if self._trains_head and stage.state()[1]:
            assert isinstance(stage, Replicable)
            weight, bias = (f"{self.party.module}.dense.{name}" for name in ("weight", "bias"))
            stage.swap_averages()
            best, scale = stage.state()[0], np.float32(self._calibration.scale)
            stage.assign({weight: best[weight] * scale, bias: self._calibration.applied(best[bias])})
            stage.swap_averages()
        if validated.has_two_classes:
            self._set_threshold(Threshold.fit(self._calibrated(validated.rows()), total))

    def _calibrated(self, rows: Scored) -> Scored:
        return rows._replace(scores=self._calibration.applied(rows.scores))

    @property
    def _trains_head(self) -> bool:
        return self.spec.parameters[f"{self.party.module}.dense.weight"].trained

    def _set_threshold(self, threshold: Threshold) -> None:
        self._threshold, stored = threshold, threshold.stored()
        self.data_state = {key: value for key, value in self.data_state.items() if key not in stored}
        if threshold != Threshold():
            self.data_state |= stored

    def _note_columns(self) -> None:
        if self.dataset:
            self.notes = ["\n  ".join([f"The {self.party.name} reads:", *(self.dataset.columns() or ["no column"])])]

    def _factory(self, party: Party) -> Callable[[], Any]:
        config = self.config
        refuse_other_keys(config, {"hidden_size", "num_layers"}, "a tabular model")
        if party.reads and not self.dataset:
            raise InputError("a tabular model has no text to generate; use splitfl predict")
        width, route = config.model.hidden_size or 0, next(iter(self.topology.routes_through(party.name).values()))
        sent = config.privacy.narrow.width if config.privacy.narrow else width
        arriving = sum(sent if edge.source in route.firsts else width for edge in route.into(party.name))
        sizes = [arriving, *[width] * (config.model.num_layers or 0)]
        options = {}
        if self.dataset and party.reads == "labels":
            sizes = [width, self.dataset.width]
        elif self.dataset and party.reads:
            fitted = self.dataset.preprocessing
            sizes = [fitted.width + _CATEGORY_WIDTH * len(fitted.embedded), sent]
            if fitted.embedded:
                options["table"] = int(fitted.bin_counts[fitted.embedded].sum()), _CATEGORY_WIDTH
        modules = f"splitfl.engines.{config.party(party.name).engine}.tabular"
        return lambda: getattr(importlib.import_module(modules), party.role.capitalize())(sizes, **options)

    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        """The same on every engine. The head starts at 0, so a short run does not have to unlearn noise."""
        parameter = self.spec.parameters[name]
        part = next(part for part in self.spec.modules if name.startswith(f"{part.module}."))
        if len(parameter.shape) == 1 or part.reads == "labels":
            return np.zeros(parameter.shape, np.float32)
        draws: seeds.Draws = secret if secret and self._starts_from_secret else seeds.Seeded(self.spec.seed)
        if name.endswith(".table"):
            spread = _TRAINED_CATEGORY_SPREAD if parameter.trained else _FROZEN_CATEGORY_SPREAD
            return draws.normal(parameter.shape, "init", name) * np.float32(spread)
        weight = draws.normal(parameter.shape, "init", name) / np.float32(parameter.shape[1] ** 0.5)
        if parameter.trained or not part.reads or not self.dataset:
            return weight
        mixing = draws.normal((len(weight), len(weight)), "mixing", name)
        sample = self.dataset.sample(_SAMPLE_ROWS)
        inputs = sample[FEATURES]
        if CATEGORIES in sample:
            vectors = self._initial(f"{part.module}.table", secret)[sample[CATEGORIES]]
            inputs = np.concatenate([inputs, vectors.reshape(len(inputs), -1)], 1)
        return _along_principal_components(weight, mixing, inputs)


def _along_principal_components(weight: np.ndarray, mixing: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """For an embedding that is never trained: random directions within those in which its own inputs vary the most."""
    spreads = np.sqrt(np.maximum(inputs.std(0), 0.05))
    scaled, basis = inputs / spreads, weight.T
    for _ in range(3):
        basis = np.linalg.qr(scaled.T @ (scaled @ basis))[0]
    weight = np.linalg.qr(mixing)[0][:, : basis.shape[1]] @ basis.T / spreads
    return (weight * _FROZEN_SPREAD / max((inputs @ weight.T).std(), 1e-6)).astype(np.float32)


def export(
    destination: Destination, config: Config, weights: Lazy, adapter: bool, states: Mapping[str, DataState]
) -> Path:
    if adapter:
        raise InputError("a tabular model has no adapter; export without --adapter")
    found = {name: Tabular.kept_in(state) for name, state in states.items()}
    kept = {name: one.model_dump(mode="json") for name, one in found.items() if one}
    for name, state in states.items():
        if threshold := Threshold.kept_in(state):
            kept[name]["threshold"] = threshold.probability
    return write_weights(destination, weights, {PREPROCESSING_FILE: as_json(kept)})


TASK = TaskSpec(
    name=TABULAR,
    unit="rows",
    reads="rows",
    load=TabularTask,
    open_dataset=open_dataset,
    export=export,
    can_be_narrow=True,
)

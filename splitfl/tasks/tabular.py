"""`model.family: tabular`: a small network on a table's columns.

Each embedding is one layer with a tanh. A backbone joins what they give, and has `model.num_layers` layers with a ReLU.
The head is one layer, with a cross-entropy or a squared error. All are `model.hidden_size` wide, but for
the embeddings under `privacy.narrow`.
"""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.tensors import LABEL_PREFIX, Lazy
from splitfl.data.tabular.dataset import LABELS, Tabular
from splitfl.job.schema import TABULAR, Config
from splitfl.job.topology import Party
from splitfl.models.custom import refuse_other_keys
from splitfl.models.export import Destination, as_json, write_weights
from splitfl.privacy.secret import Secret
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.custom import CustomTask, open_dataset
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.spec import TaskSpec

PREPROCESSING_FILE = "preprocessing.json"
# What goes into the tanh of an embedding that is never trained has this standard deviation, over this many rows.
_FROZEN_SPREAD, _SAMPLE_ROWS = 0.4, 4096


class TabularTask(CustomTask):
    dataset: Tabular | None

    @property
    def _starts_from_secret(self) -> bool:
        return super()._starts_from_secret or bool(self.party.reads and self.config.privacy.secret_init)

    def keep_rows(self, shared: dict[str, np.ndarray] | None) -> None:
        super().keep_rows(shared)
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
        if self.dataset and party.reads:
            sizes = [self.dataset.width, sent] if party.reads == "inputs" else [width, self.dataset.width]
        modules = f"splitfl.engines.{config.party(party.name).engine}.tabular"
        return lambda: getattr(importlib.import_module(modules), party.role.capitalize())(sizes)

    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        """The same on every engine. The head starts at 0, so a short run does not have to unlearn noise."""
        parameter = self.spec.parameters[name]
        part = next(part for part in self.spec.modules if name.startswith(f"{part.module}."))
        if len(parameter.shape) == 1 or part.reads == "labels":
            return np.zeros(parameter.shape, np.float32)
        draws: seeds.Draws = secret if secret and self._starts_from_secret else seeds.Seeded(self.spec.seed)
        weight = draws.normal(parameter.shape, "init", name) / np.float32(parameter.shape[1] ** 0.5)
        if parameter.trained or not part.reads or not self.dataset:
            return weight
        mixing = draws.normal((len(weight), len(weight)), "mixing", name)
        return _along_principal_components(weight, mixing, self.dataset.sample(_SAMPLE_ROWS))


def _along_principal_components(weight: np.ndarray, mixing: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """For an embedding that is never trained: random directions within those in which its own inputs vary the most."""
    spreads = np.sqrt(np.maximum(inputs.std(0), 0.05))
    scaled, basis = inputs / spreads, weight.T
    for _ in range(3):
        basis = np.linalg.qr(scaled.T @ (scaled @ basis))[0]
    weight = np.linalg.qr(mixing)[0][:, : basis.shape[1]] @ basis.T / spreads
    return (weight * _FROZEN_SPREAD / max((inputs @ weight.T).std(), 1e-6)).astype(np.float32)


def _export(
    destination: Destination, config: Config, weights: Lazy, adapter: bool, states: Mapping[str, DataState]
) -> Path:
    if adapter:
        raise InputError("a tabular model has no adapter; export without --adapter")
    found = {name: Tabular.kept_in(state) for name, state in states.items()}
    kept = {name: one.model_dump(mode="json") for name, one in found.items() if one}
    return write_weights(destination, weights, {PREPROCESSING_FILE: as_json(kept)})


TASK = TaskSpec(
    name=TABULAR,
    unit="rows",
    reads="rows",
    load=TabularTask,
    open_dataset=open_dataset,
    export=_export,
    metrics=lambda _, dataset: Metrics(LABEL_PREFIX + LABELS, dataset.labels),
    can_be_narrow=True,
)

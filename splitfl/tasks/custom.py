"""A model of the user's own, whose modules a factory builds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.tensors import LABEL_PREFIX, Lazy, Tensors
from splitfl.data.dataset import HELD_OUT
from splitfl.data.examples import Examples
from splitfl.data.tabular.dataset import Tabular
from splitfl.engines.stage import CustomStageSpec, StageSpec, build_module
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config
from splitfl.job.topology import Edge, Party
from splitfl.models.custom import factory_for
from splitfl.models.export import Destination, write_weights
from splitfl.models.first_weights import check_left_out
from splitfl.models.resolve import open_pretrained
from splitfl.models.spec import Parameter
from splitfl.privacy.secret import Secret
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.registry import CUSTOM, task_of
from splitfl.tasks.spec import TaskSpec
from splitfl.tasks.task import Task


class CustomTask(Task):
    spec: CustomStageSpec
    dataset: Examples | Tabular | None
    _built: Tensors
    _drawn: Tensors | None = None

    def __init__(self, job: ResolvedJob, run: Path | None, data_state: DataState | None) -> None:
        config, name = job.config, job.party.name
        files = open_pretrained(config, [], described=False)
        dataset = _reader(config)(job, run, data_state) if run and job.party.reads else None
        super().__init__(task_of(config), job, files, dataset)
        is_partner = name in self.topology.partners
        self._keeps_weights_secret = is_partner and not migrations.started_from_seed(data_state, config, name)
        if not self.ids:
            self.keep_rows(None)

    @property
    def ids(self) -> Mapping[str, Sequence[str]]:
        return self.dataset.ids if self.dataset and self.config.by_columns else {}

    def chosen_hold_out(self, shared: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """At the head: what every owner must add to `shared`, if the rows are not held out by their places."""
        chosen = self.dataset.chosen_hold_out(shared) if self.dataset else None
        return {} if chosen is None else {HELD_OUT: chosen}

    def keep_rows(self, shared: dict[str, np.ndarray] | None) -> None:
        config, party, parties = self.config, self.party, self.topology.parties.values()
        if self.dataset:
            self.dataset.keep(shared)
            self.data_state = self.dataset.kept_data_state()
        if isinstance(self.dataset, Examples) and self.dataset.forms:
            self.notes = [f"The {party.name} reads {self.dataset.forms}."]
        if self._keeps_weights_secret:
            self.data_state = self.data_state | migrations.SECRET_START
        fields = self._spec_fields([other for other in parties if not self._is_frozen(other)])
        modules, self._built, trained, buffers = {}, {}, set[str](), set[str]()
        for part in self.topology.parts_of(party.name):
            seed = int.from_bytes(seeds.digest(fields["seed"], "init", part.module)[:4], "little") >> 1
            contents = build_module(part, fields["local"], self._factory(part), seed)
            modules[part] = contents.module
            self._built |= contents.values
            trained |= contents.trained
            buffers |= contents.buffers
        everywhere = {part.module for other in parties for part in self.topology.parts_of(other.name)}
        elsewhere = ("*", *everywhere - {part.module for part in modules})
        check_left_out((p for p in config.model.leave_out or () if not p.startswith(elsewhere)), self._built)
        trained = set() if self._is_frozen(party) else trained
        parameters = {
            key: Parameter(array.shape, "zeros", array.ndim > 1, party.clip_group, key in trained, key in buffers)
            for key, array in self._built.items()
        }
        self.spec = CustomStageSpec(**fields, parameters=parameters, modules=modules)
        self._start_from(self._files, parameters)

    @property
    def needs_secret(self) -> bool:
        return super().needs_secret or self._keeps_weights_secret

    @property
    def _starts_from_secret(self) -> bool:
        """Whoever knew a partner's weights could work its inputs out from its activations.

        A seed under the partner's own name is a secret of its choice. One for the role is the labels' owner's too.
        """
        own = self.config.parties.named.get(self.party.name) or {}
        return self._keeps_weights_secret and own.get("seed") is None

    def warnings(self, partner_has_seed: bool) -> list[str]:
        if self.config.privacy.labels and self.config.model.is_custom and self.party.name in self.topology.partners:
            return [f"Under privacy.labels, the {self.party.name} is sent no gradients, and keeps its first weights."]
        return []

    def cut(self, edge: Edge, rows: int) -> int:
        return self.spec.local.max_cut_bytes

    @property
    def is_sent_gradients(self) -> bool:
        """The next party cannot see into this one's module, and goes by `train.frozen`."""
        return self.spec.input_gradients or not self._is_frozen(self.party)

    def unsplit(self, spec: StageSpec, parts: Sequence[StageSpec]) -> StageSpec:
        if len({part.local.engine for part in parts}) > 1:
            raise InputError("modules of two frameworks make no unsplit model to compare with")
        assert isinstance(spec, CustomStageSpec)
        held = [part.modules for part in parts if isinstance(part, CustomStageSpec)]
        return replace(spec, modules={party: module for modules in held for party, module in modules.items()})

    def _factory(self, party: Party) -> Callable[[], Any]:
        return factory_for(self.config, party)

    def _is_frozen(self, party: Party) -> bool:
        edges = (edge for route in self.topology.routes for edge in route.edges)
        unserved = any(edge.source == party.name and edge.withholds_gradients for edge in edges)
        return unserved or party.is_among(self.config.train.frozen)

    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        if not (secret and self._starts_from_secret):
            return self._built[name]
        return self._secret_weights(secret)[name]

    def _secret_weights(self, secret: Secret) -> Tensors:
        """Those of a second module, built from a secret seed.

        A framework's seed is short enough to be found by trying, so the values that it drew are also shuffled.
        """
        if self._drawn is None:
            seed = int(secret.uniform((1,), "init seed")[0] * 2**31)
            self._drawn = build_module(self.party, self.spec.local, self._factory(self.party), seed).values
            for name, values in self._drawn.items():
                is_random = values != self._built[name]
                order = np.argsort(secret.uniform((int(is_random.sum()),), "init order", name))
                values[is_random] = values[is_random][order]
        return self._drawn

    def _dtype(self, name: str) -> str:
        return self._built[name].dtype.name


def _reader(config: Config) -> type[Examples | Tabular]:
    return Tabular if config.model.is_tabular else Examples


def open_dataset(job: ResolvedJob, run: Path, data_state: DataState | None) -> Examples | Tabular:
    dataset = _reader(job.config)(job, run, data_state)
    dataset.keep()
    return dataset


def _export(destination: Destination, config: Config, weights: Lazy, adapter: bool, _: Mapping[str, DataState]) -> Path:
    if adapter:
        raise InputError("a model of your own has no adapter; export without --adapter")
    return write_weights(destination, weights)


TASK = TaskSpec(
    name=CUSTOM,
    unit="rows",
    reads="rows",
    load=CustomTask,
    open_dataset=open_dataset,
    export=_export,
    metrics=lambda job, dataset: Metrics(LABEL_PREFIX + job.data.labels[0], dataset.labels),
)

"""Any model that transformers has, split by `splitfl.engines.torch.splitter`. Its subclasses bring the data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splitfl.core import seeds
from splitfl.core.tensors import EXTENTS, IDS, NARROWING, ROWS, STARTS, Layout, Lazy, Tensors, TensorType
from splitfl.engines import torch as engine
from splitfl.engines.stage import HubPlan, Plan, Stage
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config
from splitfl.job.terms import Terms
from splitfl.job.topology import Edge
from splitfl.models import export
from splitfl.models.auto import Recipe
from splitfl.models.custom import refuse_other_keys
from splitfl.models.hub_model import HubModel
from splitfl.models.spec import Part
from splitfl.privacy import narrow
from splitfl.privacy.secret import Secret
from splitfl.tasks import hub_export, hub_slices
from splitfl.tasks.lookup import Lookup
from splitfl.tasks.task import Task, check_left_out

if TYPE_CHECKING:
    from splitfl.engines.torch.splitter.analysis import Analysis

_OWN_KEYS = {"task", "classes", "options", "hub_config", "dropout", "embedding_blocks", "head_blocks"}
_FIRST_DEVIATION = 0.02


class HubTask(Task):
    rows_are_vectors = False

    plan: HubPlan

    def __init__(self, job: ResolvedJob, companions: list[str]) -> None:
        """The job is as `auto.described` gives it. `companions` are the files that a party which reads data needs."""
        config = job.config
        refuse_other_keys(config, _OWN_KEYS, "a model that transformers builds", adapts=True)
        narrow.check(config)
        self._files = open_files(config, companions if job.party.reads else [])
        engine.require(f"{Recipe.of(config).architecture} runs on the torch engine, which")
        super().__init__(job.with_settings({f"parties.{job.party.name}.engine": "torch"}), None)

    def _make_plan(self, keeps_head: bool = True, generation: dict[str, Any] | None = None) -> None:
        """Once the data has settled the classes. Without `keeps_head`, what depends on their number starts afresh."""
        from splitfl.engines.torch.splitter.analysis import analyse
        from splitfl.engines.torch.splitter.checkpoints import Converted

        config, route = self.config, next(iter(self.topology.routes_through(self.party.name).values()))
        self.analysis: Analysis = (analysis := analyse(Recipe.of(config)))
        parts = hub_slices.parts(config, analysis.blocks, [self.topology.parties[name] for name in route.names])
        abilities = analysis.check(tuple(parts.values()))
        check_left_out(config.model.leave_out or (), analysis.weights)
        held = {party: hub_slices.parameters(config, analysis, party, part) for party, part in parts.items()}
        fields = self._plan_fields([party for party in held if any(one.trained for one in held[party].values())])
        self.lends = analysis.cuts.lent is not None
        self.returns_rows = any(
            own[analysis.table].trained for own in held.values() if self.lends and analysis.table in own
        )
        fields["input_gradients"] |= self.returns_rows
        self.plan = HubPlan(
            **fields,
            parameters=held[self.party],
            analysis=analysis,
            part=parts[self.party],
            abilities=abilities,
            lora_scale=config.lora.scale,
            generation=generation,
            narrow=(cut.width, config.model.embedding_blocks) if (cut := config.privacy.narrow) else None,
        )
        if self._files:
            self._pretrained = stored = Converted(self._files, analysis.recipe)
            new = {
                name
                for name in self.plan.parameters
                if name not in stored and hub_slices.may_be_new(config, analysis, name)
            }
            self._check_pretrained(new | {NARROWING} | (set() if keeps_head else analysis.by_class()))

    def cut(self, edge: Edge, rows: int) -> int:
        return self.plan.local.max_cut_bytes

    @property
    def is_sent_gradients(self) -> bool:
        return self.plan.output_gradients

    def context(self, inputs: Tensors) -> Tensors:
        if self.plan.narrow and IDS in inputs:  # Not even the texts' lengths.
            return {EXTENTS: np.ones_like(inputs[EXTENTS])}
        return {name: inputs[name] for name in (STARTS, EXTENTS) if name in inputs}

    def loan(self, batch: Any, stage: Stage) -> Tensors:
        return {ROWS: stage.read_rows(batch.ids)} if self.lends else {}

    def loan_layout(self, batch: Any) -> Layout:
        return {ROWS: TensorType("float32", (len(batch.ids), self._table_width))} if self.lends else {}

    def inputs(self, batch: Any, loan: Tensors, stage: Stage) -> Lookup:
        return Lookup(batch, loan.get(ROWS), self.analysis.pad_id, self.returns_rows)

    def table_gradients(self, batch: Any, gradients: Tensors) -> tuple[np.ndarray, np.ndarray]:
        return batch.ids, gradients[ROWS]

    def data_warnings(self) -> list[str]:
        """Both ends read the same data, so one speaks for both."""
        return super().data_warnings() if self.party.reads == "labels" else []

    @staticmethod
    def unsplit(plan: Plan, parts: Sequence[Plan]) -> Plan:
        last = parts[-1]
        assert isinstance(plan, HubPlan) and isinstance(last, HubPlan)
        return replace(plan, analysis=last.analysis, part=Part(True, range(last.analysis.blocks), True))

    @staticmethod
    def export(
        destination: export.Destination, config: Config, weights: Lazy, adapter: bool, fitted: Mapping[str, Terms]
    ) -> Path:
        if config.privacy.narrow:
            return hub_export.write_narrow(destination, config, weights, adapter)
        engine.require("exporting this model needs the torch engine, which")
        return (hub_export.write_adapter if adapter else hub_export.write_model)(destination, config, weights)

    @property
    def _table_width(self) -> int:
        return self.analysis.weights[str(self.analysis.table)].shape[1]

    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        draws: seeds.Draws = secret if secret and self.config.privacy.secret_init else seeds.Seeded(self.plan.seed)
        if (parameter := self.plan.parameters[name]).init == "normal":
            return draws.normal(parameter.shape, "init", name) * np.float32(_FIRST_DEVIATION)
        return parameter.initial(name, draws, 0)


def open_files(config: Config, companions: list[str]) -> HubModel | None:
    name = config.model.pretrained
    return HubModel(name, config.model.revision, companions, described=True, built_in=False) if name else None

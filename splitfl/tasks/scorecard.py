"""`model.family: scorecard`: points for each bin of each owner's columns. Its stages are in `engines.scorecard`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import Lazy
from splitfl.data.tabular.scorecard import ColumnPoints, Leakage, Points
from splitfl.engines import scorecard
from splitfl.engines.scorecard import (
    INTERCEPT,
    POINTS,
    Layout,
    ScorecardStageSpec,
    mask_name,
    rounds_name,
    share_name,
    unit_name,
)
from splitfl.engines.stage import StageSpec
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import SCORECARD, Config
from splitfl.models.custom import refuse_other_keys
from splitfl.models.export import Destination
from splitfl.models.spec import Parameter
from splitfl.privacy.secret import Secret
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks import tabular
from splitfl.tasks.calibration import Scored, Threshold, alone
from splitfl.tasks.custom import open_dataset
from splitfl.tasks.spec import TaskSpec

# A partner inverts a matrix of this size.
MAX_PARTNER_BINS = 8192


class ScorecardTask(tabular.TabularTask):
    spec: ScorecardStageSpec  # type: ignore[assignment]

    def __init__(self, job: ResolvedJob, run: Path | None, data_state: DataState | None) -> None:
        refuse_other_keys(job.config, set(), "a scorecard")
        scorecard.require()
        self.is_partner = job.party.name in job.topology.partners
        self.leakage = Leakage.kept_in(data_state)
        super().__init__(job, run, data_state)

    def keep_rows(self, shared: dict[str, np.ndarray] | None) -> None:
        if not self.dataset:
            self.fit_to(Layout(), {})
            return
        self.dataset.keep(shared)
        self.data_state = self.dataset.kept_data_state()
        self._note_columns()
        if self.party.reads == "labels":
            if self.dataset.width > 2:
                raise InputError(
                    "a scorecard predicts one of two classes, or a number; for more classes use model.family: tabular",
                    public=True,
                )
            self._describe("loss", {})
        elif self.is_partner:
            self._describe_partner()
        else:
            self._describe("bins", {}, layout=self._layout())

    def fit_to(self, layout: Layout, partners: dict[str, int]) -> None:
        """The backbone's shape follows from its owner's `layout`, and from how many bins each partner has."""
        tensors = {POINTS: np.zeros(layout.size), INTERCEPT: np.zeros(1)}
        for partner, size in partners.items():
            tensors |= {share_name(partner): np.zeros(size, np.int64), unit_name(partner): np.zeros(1)}
        self._describe("points", tensors, layout=layout, partners=partners)

    def shown_columns(self) -> dict[int, ColumnPoints]:
        """At an embedding: those whose points the labels' owner may see, by the numbers of their first bins."""
        assert self.dataset
        blocks, found = self.dataset.blocks(), {}
        features = [feature for _, feature in self.dataset.preprocessing.encoded]
        for at, (feature, first) in enumerate(zip(features, self.spec.layout.firsts.tolist(), strict=True)):
            if not (self.is_partner and self.spec.hidden[at]):
                name = blocks.names[blocks.of_places[at]] + (f" ({feature.part})" if feature.part else "")
                found[first] = ColumnPoints(name=name, bins=tuple(feature.bin_names()))
        return found

    def learn_threshold(self, training: Scored) -> None:
        if training.scores.shape[1] == 2:
            self._set_threshold(Threshold.fit(training, alone))

    def own_secret(self, kept: Secret | None) -> Secret:
        """A seed under the partner's own name takes the place of the secret in its folder."""
        return kept if kept and self._starts_from_secret else Secret.of_seed(self.spec.seed)

    def resume(self, data_state: DataState) -> None:
        super().resume(data_state)
        if points := Points.kept_in(data_state):
            self.data_state |= points.stored()

    @property
    def is_sent_gradients(self) -> bool:
        return False

    def unsplit(self, spec: StageSpec, parts: Sequence[StageSpec]) -> StageSpec:
        assert isinstance(spec, ScorecardStageSpec)
        return replace(spec, part="whole")

    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        return self._built[name]

    def _layout(self) -> Layout:
        assert self.dataset
        fitted = self.dataset.preprocessing
        return Layout(tuple(fitted.bin_counts.tolist()), tuple(feature.is_number for _, feature in fitted.encoded))

    def _describe_partner(self) -> None:
        assert self.dataset
        layout, blocks, module = self._layout(), self.dataset.blocks(), self.party.module
        if not 0 < layout.size <= MAX_PARTNER_BINS:
            raise InputError(
                f"{self.party.owner}'s columns have {layout.size:,} bins, and a scorecard takes from 1 to"
                f" {MAX_PARTNER_BINS:,} of a partner; check {self.job.key('data.features')}"
            )
        hidden = (blocks.of_places == len(blocks.names) - 1) & blocks.hides_last
        tensors = {mask_name(module): np.zeros(layout.size, np.int64), rounds_name(module): np.zeros(1, np.int64)}
        self._describe("partner", tensors, layout=layout, hidden=tuple(hidden.tolist()))
        self.data_state |= migrations.SECRET_START

    def _describe(self, part: Any, tensors: dict[str, np.ndarray], **fields: Any) -> None:
        """Only the points count as parameters. The other tensors are buffers."""
        self._built, group = tensors, self.party.clip_group
        parameters = {}
        for name, array in tensors.items():
            are_points = name == POINTS or name.endswith(".share")
            parameters[name] = Parameter(array.shape, "zeros", False, group, are_points, not are_points)
        self.spec = ScorecardStageSpec(**self._spec_fields([self.party]), parameters=parameters, part=part, **fields)


def _export(
    destination: Destination, config: Config, weights: Lazy, adapter: bool, states: Mapping[str, DataState]
) -> Path:
    """With every owner's folder at hand, a partner's points are its share without its mask."""
    scorecard.require()
    from splitfl.engines.scorecard.encrypted import signed

    points = {"intercept": weights[INTERCEPT]}
    for name in (name for name, state in states.items() if "preprocessing" in state):
        owner = name.rpartition("-")[0]
        if share_name(owner) in weights:
            points[f"{name}.points"] = (
                signed(weights[share_name(owner)] - weights[mask_name(name)]) * weights[unit_name(owner)]
            )
        else:
            points[f"{name}.points"] = weights[POINTS]
    return tabular.export(destination, config, Lazy.of(points), adapter, states)


TASK = TaskSpec(
    name=SCORECARD, unit="rows", reads="rows", load=ScorecardTask, open_dataset=open_dataset, export=_export
)

"""One party's part of a model that has a `ModelSpec`, on splitfl's own kernels or on transformers'."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.tensors import EXTENTS, HIDDEN, IDS, NARROWING, ROWS, STARTS, Layout, Tensors, TensorType
from splitfl.engines import torch as engine
from splitfl.engines.stage import LanguageStageSpec, Stage, StageSpec, TransformersStageSpec, tied_rows
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import TRANSFORMERS
from splitfl.job.topology import Edge
from splitfl.models import built_in, config_json, first_weights, partition
from splitfl.models.adapted import BaseWeights
from splitfl.models.custom import refuse_other_keys
from splitfl.models.model_files import ModelFiles
from splitfl.models.spec import ModelSpec, Part, Pretrained
from splitfl.privacy.secret import Secret
from splitfl.tasks.description import analysis_of, describe
from splitfl.tasks.lookup import Lookup, TiedTable
from splitfl.tasks.registry import auto_models, task_of, tasks
from splitfl.tasks.spec import TaskSpec
from splitfl.tasks.task import Dataset, Task

_TRANSFORMERS_KEYS = {"task", "options", "hub_config", "dropout", "embedding_blocks", "head_blocks"}
# Buffers that older checkpoints hold, and that follow from the settings.
_DERIVED = re.compile(r"\.(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias|num_batches_tracked)$")


def checked(job: ResolvedJob, *keys: str) -> ResolvedJob:
    """Before any data is read. `keys` are the task's own under `model`. What transformers builds runs on torch."""
    config, kind = job.config, task_of(job.config)
    if config.privacy.narrow and not kind.can_be_narrow:
        names = ", ".join(name for name in auto_models() if tasks()[name].can_be_narrow)
        raise InputError(f"privacy.narrow is only for {names} and tables", public=True)
    if config.privacy.mask and kind.reads == "images":
        raise InputError("privacy.mask is for text, and this model reads images")
    if config.model.family != TRANSFORMERS:
        return job
    refuse_other_keys(config, _TRANSFORMERS_KEYS | set(keys), "a model that transformers builds", adapts=True)
    engine.require(f"{config.model.transformers_settings.get('model_type')!s:.80} runs on the torch engine, which")
    return job.with_settings({f"parties.{job.party.name}.engine": "torch"})


class DescribedTask(Task):
    model: ModelSpec
    spec: LanguageStageSpec | TransformersStageSpec

    def __init__(
        self,
        kind: TaskSpec,
        job: ResolvedJob,
        files: Pretrained | None,
        dataset: Dataset | None,
        keeps_head: bool = True,
        generation: dict[str, Any] | None = None,
    ) -> None:
        """Once the data has settled `job`. Without `keeps_head`, what depends on the classes starts afresh."""
        super().__init__(kind, job, files, dataset)
        config = self.config
        self.model = model = describe(config)
        route, *_ = self.topology.routes_through(self.party.name).values()
        parties = [self.topology.parties[name] for name in route.names]
        held = {party: partition.parameters(model, party, config) for party in parties}
        everything = {name: one for parameters in held.values() for name, one in parameters.items()}
        first_weights.check_left_out(config.model.leave_out, everything)

        # splitfl's own kernels, and a tied table, leave looking the tokens up to the task.
        table = everything[str(model.embedding_table)] if model.architecture or model.is_tied else None
        self._trains_rows = bool(table and table.trained)
        self.tied_table = TiedTable(model.table_width, self._trains_rows) if model.is_tied else None
        self.asks_for_gradients = any(one.rows for name, one in everything.items() if name == model.embedding_table)
        fields = self._spec_fields([party for party in parties if any(one.trained for one in held[party].values())])
        fields["input_gradients"] |= self._trains_rows
        parts = {party: partition.part_of(model, party, config) for party in parties}
        fields |= {"parameters": held[self.party], "part": parts[self.party]}
        fields |= {"lora_scale": config.lora.scale, "lora_dropout": config.lora.dropout}
        if model.architecture:
            row_length = config.data.seq_length if config.train.is_supervised else None
            self.spec = LanguageStageSpec(**fields, model=model.architecture, row_length=row_length)
            self._use_own_kernels()
        else:
            self._use_transformers(fields, tuple(parts.values()), keeps_head, generation)
        if self.party.reads == "labels":
            kernels = "splitfl's own" if model.architecture else "transformers'"
            self.notes.append(f"{model.name} runs on {kernels} kernels.")

    def cut(self, edge: Edge, rows: int) -> Layout | int:
        if not self.model.architecture:
            return self.spec.local.max_cut_bytes
        shape = rows, self.config.data.seq_length
        context = {} if self.party.reads else {STARTS: TensorType("uint8", shape)}
        return {HIDDEN: TensorType("float32", (*shape, self.model.width))} | context

    @property
    def is_sent_gradients(self) -> bool:
        return self.spec.output_gradients

    def context(self, inputs: Tensors) -> Tensors:
        if self.config.privacy.narrow and IDS in inputs:  # Not even the texts' lengths.
            return {EXTENTS: np.ones_like(inputs[EXTENTS])}
        return {name: inputs[name] for name in (STARTS, EXTENTS) if name in inputs}

    def inputs(self, batch: Any, tied: Tensors, stage: Stage) -> Lookup:
        rows = tied.get(ROWS)
        if rows is None and self.model.architecture:
            rows = tied_rows(stage).read_rows(batch.ids)
        return Lookup(batch, rows, self.model.pad_id, self._trains_rows)

    def data_warnings(self) -> list[str]:
        """Both ends read the same data, so one speaks for both."""
        return super().data_warnings() if self.party.reads == "labels" else []

    def warnings(self, partner_has_seed: bool) -> list[str]:
        """Only the party that holds the embedding table knows where it comes from, so only that one warns."""
        model, name, found = self.model, self.party.name, list[str]()
        if model.embedding_table not in self.spec.parameters:
            return found
        if model.is_tied and partner_has_seed and self.spec.local.seed is None:
            found.append(f"The {name} holds the embedding table. Set parties.{name}.seed, or the provider knows it.")
        if model.added_tokens and not self.spec.parameters[model.embedding_table].trained:
            found.append(
                f"The tokenizer has {len(model.added_tokens)} added tokens, whose rows are not trained because of"
                " train.frozen; take the embedding and the head out of it."
            )
        return found

    def unsplit(self, spec: StageSpec, parts: Sequence[StageSpec]) -> StageSpec:
        """Only the head has been built with the task's classes."""
        last = parts[-1]
        assert isinstance(last, LanguageStageSpec | TransformersStageSpec)
        own = {key: getattr(spec, key) for key in ("party", "parameters", "local", "input_gradients", "seed")}
        return replace(last, part=self.model.whole, **own)

    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        draws: seeds.Draws = secret if secret and self.config.privacy.secret_init else seeds.Seeded(self.spec.seed)
        return first_weights.drawn(name, self.spec.parameters[name], draws, self.model.deviation)

    def _use_own_kernels(self) -> None:
        files, model = self._files, self.model
        if not isinstance(files, ModelFiles):
            self._start_from(files, self.spec.parameters)
            return
        self._start_from(files.adapted(files, model, built_in.paths(model)), self.spec.parameters)
        self._note_start(files, files.unread(model))

    def _note_start(self, files: ModelFiles, unread: list[str]) -> None:
        if self.party.reads != "labels":
            return
        if files.adapter:
            self.notes.append(f"The adapter in {files.adapter.name} is merged into the weights of {files.name}.")
        if unread := sorted(name for name in unread if not _DERIVED.search(name)):
            more = f" and {len(unread) - 3:,} more" if unread[3:] else ""
            self.notes.append(
                f"The model that {config_json.FILE} and the task describe has no place for these tensors of"
                f" {files.name}, which are not loaded: {', '.join(unread[:3]):.400}{more}."
            )

    def _use_transformers(
        self, fields: dict[str, Any], parts: tuple[Part, ...], keeps_head: bool, generation: dict[str, Any] | None
    ) -> None:
        from splitfl.engines.torch.splitter.checkpoints import Converted, paths_in

        config, analysis = self.config, analysis_of(self.config)
        cut = (config.privacy.narrow.width, config.model.embedding_blocks) if config.privacy.narrow else None
        abilities = analysis.check(parts)
        self.spec = TransformersStageSpec(
            **fields, analysis=analysis, abilities=abilities, generation=generation, narrow=cut
        )
        if not isinstance(self._files, ModelFiles):
            return
        converted = Converted(self._files, analysis.recipe)
        stored: BaseWeights = converted
        if self._files.adapter:
            stored = self._files.adapted(converted, self.model, paths_in(analysis.recipe))
        self._note_start(self._files, converted.unread)
        new = {name for name, weight in self.model.weights.items() if weight.may_be_new and name not in stored}
        if not keeps_head:
            new |= analysis.by_class()
        self._start_from(stored, self.spec.parameters.keys() - new - {NARROWING})

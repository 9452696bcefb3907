"""The built-in causal language models."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from splitfl.core import seeds
from splitfl.core.tensors import HIDDEN, ROWS, STARTS, Layout, Lazy, Tensors, TensorType
from splitfl.data.batches import Batch
from splitfl.data.text import tokenizer
from splitfl.data.text.dataset import Base, Feed
from splitfl.engines.stage import LanguagePlan, Plan, Stage
from splitfl.job.load import Settings, override
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config
from splitfl.job.terms import Terms
from splitfl.job.topology import Edge, Party
from splitfl.models import export, slices
from splitfl.models.families import family_of, output_table
from splitfl.models.resolve import architecture, open_pretrained, with_sizes
from splitfl.models.spec import Part, Pretrained
from splitfl.privacy import narrow
from splitfl.privacy.secret import Secret
from splitfl.tasks.lookup import Lookup
from splitfl.tasks.task import Task, TextModel, check_left_out, open_masker


class LanguageTask(Task):
    rows_are_vectors = False
    has_demo = True

    plan: LanguagePlan

    def __init__(self, job: ResolvedJob, run: Path | None, history: Terms | None = None) -> None:
        config, name, reads = job.config, job.party.name, job.party.reads
        narrow.check(config)
        pretrained = open_pretrained(config, tokenizer.FILES if reads else [], described=True)
        super().__init__(job, pretrained)
        self.dataset = self._feed = feed = open_feed(job, run, pretrained, history) if run and reads else None
        config = with_sizes(config, pretrained, feed.vocab_size if feed else None)
        if feed:
            found: Settings = {"data.eod_id": feed.eod_id, "data.tokenizer": feed.tokenizer_name}
            if pretrained and config.model.added_tokens is None:
                found["model.added_tokens"] = feed.added_tokens(config.model.vocab_size or 0) or None
            config = override(config, found)
        self.config, self.model = config, (model := architecture(config))
        self.text_model = TextModel(model.vocab_size, model.max_positions, model.hidden_size, model.tie_embeddings)
        if feed:
            feed.check_vocabulary(model.vocab_size)

        on_its_route = next(iter(self.topology.routes_through(name).values())).names
        held = {
            party: slices.parameters(model, party, config)
            for party in map(self.topology.parties.__getitem__, on_its_route)
        }
        check_left_out(config.model.leave_out or (), [name for parameters in held.values() for name in parameters])
        fields = self._plan_fields([party for party in held if any(p.trained for p in held[party].values())])
        self._trains_table = slices.embedding_table(model, config).trained
        self.asks_for_gradients = self._trains_table and not slices.trains_table(model, config)
        self.returns_rows = self._trains_table and model.tie_embeddings
        # A trained embedding table is the embedding's to find gradients for, wherever it is held.
        fields["input_gradients"] |= self._trains_table
        part, scale = slices.part_of(model, self.party), config.lora.scale
        self.plan = LanguagePlan(**fields, parameters=held[self.party], model=model, part=part, lora_scale=scale)
        self._check_pretrained()

    @classmethod
    def open_dataset(cls, job: ResolvedJob, run: Path, history: Terms | None) -> Feed:
        return open_feed(job, run, open_pretrained(job.config, tokenizer.FILES, described=True), history)

    def cut(self, edge: Edge, rows: int) -> Layout:
        shape = rows, self.config.data.seq_length
        context = {} if self.party.reads else {STARTS: TensorType("uint8", shape)}
        return {HIDDEN: TensorType("float32", (*shape, self.model.hidden_size))} | context

    @property
    def is_sent_gradients(self) -> bool:
        return self.plan.output_gradients

    def context(self, inputs: Tensors) -> Tensors:
        return {STARTS: inputs[STARTS]}

    def loan(self, batch: Batch, stage: Stage) -> Tensors:
        return {ROWS: stage.read_rows(batch.ids)} if self.model.tie_embeddings else {}

    def loan_layout(self, batch: Batch) -> Layout:
        shape = len(batch.ids), self.model.hidden_size
        return {ROWS: TensorType("float32", shape)} if self.model.tie_embeddings else {}

    def inputs(self, batch: Batch, loan: Tensors, stage: Stage) -> Lookup:
        return Lookup(batch, loan[ROWS] if loan else stage.read_rows(batch.ids), self.model.pad_id, self._trains_table)

    def table_gradients(self, batch: Batch, gradients: Tensors) -> tuple[np.ndarray, np.ndarray]:
        return batch.ids, gradients[ROWS]

    def cost(self, party: Party) -> float:
        """Multiplications a token: the blocks' matrices, and the table by which the head scores."""
        model, part = self.model, slices.part_of(self.model, party)
        block = sum(map(math.prod, slices.matrices(model).values()))
        scoring = (model.num_layers - slices.block_count(model)) * block + model.vocab_size * model.hidden_size
        return len(part.blocks) * block + part.scores * scoring

    def data_warnings(self) -> list[str]:
        """Both ends read the same text, so one speaks for both."""
        return super().data_warnings() if self.party.reads == "labels" else []

    def warnings(self, partner_has_seed: bool) -> list[str]:
        """Only the party that holds the embedding table knows where it comes from, so only that one warns."""
        if family_of(self.model).embedding_table not in self.plan.parameters:
            return []
        name, own_seed = self.party.name, self.plan.local.seed is not None
        found = []
        if self.model.tie_embeddings and partner_has_seed and not own_seed:
            found.append(f"The {name} holds the embedding table. Set parties.{name}.seed, or the provider knows it.")
        if self.model.added_tokens and not self._trains_table:
            found.append(
                f"The tokenizer has {len(self.model.added_tokens)} added tokens, whose rows are not trained because of"
                " train.frozen; take the embedding and the head out of it."
            )
        return found

    @staticmethod
    def unsplit(plan: Plan, parts: Sequence[Plan]) -> Plan:
        assert isinstance(plan, LanguagePlan)
        return replace(plan, part=Part(True, range(slices.block_count(plan.model)), True))

    @staticmethod
    def export(
        destination: export.Destination, config: Config, weights: Lazy, adapter: bool, fitted: Mapping[str, Terms]
    ) -> Path:
        return (export.write_adapter if adapter else export.write_model)(destination, config, weights)

    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        draws: seeds.Draws = secret if secret and self.config.privacy.secret_init else seeds.Seeded(self.plan.seed)
        return self.plan.parameters[name].initial(name, draws, self.model.hidden_size)

    def _save_preprocessing(self, folder: Path) -> None:
        if self._feed and self._feed.tokenizer_name:
            self._feed.save_tokenizer(folder)

    def _pretrained_shape(self, name: str) -> tuple[int, ...]:
        shape = self.plan.parameters[name].shape
        is_table = name in (family_of(self.model).embedding_table, output_table(self.model))
        return (self.config.model.vocab_size or 0, *shape[1:]) if is_table else shape

    def _from_pretrained(self, name: str, value: np.ndarray) -> np.ndarray:
        """An added token starts from the mean of the others' rows, which hardly disturbs what the model predicts."""
        if missing := self.plan.parameters[name].shape[0] - len(value):
            mean = value.astype(np.float32, copy=False).mean(0, dtype=np.float64).astype(value.dtype)
            return np.concatenate([value, np.tile(mean, (missing, 1))])
        return value


def open_feed(job: ResolvedJob, run: Path, pretrained: Pretrained | None, history: Terms | None) -> Feed:
    base = None
    if pretrained:
        own = pretrained.folder / tokenizer.FILE
        base = Base(str(own) if own.exists() else None, pretrained.eod_id, pretrained.stated.get("vocab_size"))
    return Feed(job, run, base, history, masker=open_masker(job, run, history))

"""One party's part of a language model that trains with an objective."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import HIDDEN, REFERENCE, STARTS, Layout, Lazy, Tensors, TensorType, layout_of
from splitfl.data.text.answers import Answers
from splitfl.data.text.sequences import Example, RowLimits, Tokens
from splitfl.engines.sequence import LONG_ROW
from splitfl.engines.stage import MicroBatch
from splitfl.job.resolved import ResolvedJob
from splitfl.job.topology import Edge
from splitfl.models import export_text
from splitfl.models.spec import Pretrained
from splitfl.tasks.described import DescribedTask
from splitfl.tasks.objectives.batches import Judged, Means, Reference, Scored
from splitfl.tasks.objectives.objective import Model, Objective
from splitfl.tasks.registry import task_of
from splitfl.tasks.task import BASE, Dataset


class ObjectiveTask(DescribedTask):
    """A batch counts examples. A micro-batch's rows have whichever shape holds its sequences with the least padding."""

    dataset: Answers | None

    def __init__(
        self,
        objective: Objective,
        job: ResolvedJob,
        files: Pretrained | None,
        dataset: Dataset | None,
        run: Path | None,
    ) -> None:
        super().__init__(task_of(job.config), job, files, dataset)
        self.objective, self._run = objective, run
        # Short sequences pack better in rows that hold several.
        longest = max(job.data.seq_length, min(LONG_ROW, self.model.positions or LONG_ROW))
        # A prompt is computed once for all its answers. transformers' masks have no way to say so.
        self.shares_prompts = bool(self.model.architecture)
        self._limits = RowLimits(longest, self.shares_prompts)
        if dataset and self.party.reads == "labels":
            objective.open(self.spec.local.engine)

    @functools.cached_property
    def ends(self) -> list[int]:
        """The tokens at which an answer ends."""
        assert self.dataset and self._run
        folder = self._files.folder if self._files else self._run / self.party.name / BASE
        return export_text.end_ids(folder, self.dataset.eod_id, self.dataset.encoder.template.end_of_turn)

    def text_of(self, answer: np.ndarray) -> str:
        """With the values in place of any stand-ins."""
        assert self.dataset
        text = self.dataset.tokenizer.decode([id_ for id_ in answer.tolist() if id_ not in self.ends])
        return self.dataset.masker.restore(text) if self.dataset.masker else text

    def prepare(self, model: Model, examples: Sequence[Example]) -> tuple[Sequence[Example], list[Reference]]:
        """All that comes before the pass that takes the loss."""
        examples = self.objective.prepare(model, examples)
        if not self.objective.beta:
            return examples, []
        found = iter(model.log_probabilities(examples, of_reference=True))
        return examples, [list(itertools.islice(found, len(example.sequences))) for example in examples]

    def scored(self, examples: Sequence[Example]) -> Scored:
        """One micro-batch. Sequences that an objective has put together are cut to length."""
        width = self.config.data.seq_length + 1
        cut = [Example([Tokens(ids[:width], on[:width]) for ids, on in one.sequences], {}) for one in examples]
        return Scored(cut, self._limits, self.config.train.evaluation_size)

    def judged(
        self, examples: Sequence[Example], references: Sequence[Reference], means: Means, training: bool
    ) -> Judged:
        """A step's batch, or an evaluation's micro-batch."""
        size = self.config.train.batch_size if training else self.config.train.evaluation_size
        return Judged(self.objective, examples, references, self._limits, size, means, training)

    def metrics(self) -> Means:
        return Means(hides_own=bool(self.topology.row_owners))

    def first_optimizer_state(self, first_weights: Lazy) -> Lazy:
        """The reference model shares every frozen weight, so under LoRA it takes no more room than the adapters."""
        trained = [name for name, one in self.spec.parameters.items() if one.trained and self.objective.beta]
        layout = {f"{REFERENCE}.{name}": first_weights.layout[name] for name in trained}
        return Lazy(layout, lambda key: first_weights[key.removeprefix(f"{REFERENCE}.")])

    def cut(self, edge: Edge, rows: int) -> Layout | int:
        if not self.model.architecture:
            return super().cut(edge, rows)
        tokens = rows * self.objective.sequences * self._limits.longest
        return TensorType("float32", (tokens, self.model.width + 1)).size

    def micro_batch(self, micro: MicroBatch, inputs: Tensors) -> MicroBatch:
        if self.model.architecture:
            self._check_cut(inputs)
        first = micro.rows.start * self.objective.sequences
        return replace(micro, rows=range(first, first + len(inputs.get(STARTS, ()))))

    def noise_key(self, micro: MicroBatch) -> str:
        """Where the reference's activations are the model's, they get the same noise, which so cannot be averaged."""
        return f"objective at step {micro.step}"

    def with_loss(self, micro: MicroBatch, batch: Any, rows: range, share: float) -> MicroBatch:
        return replace(micro, loss=batch.loss(rows, share))

    def _check_cut(self, inputs: Tensors) -> None:
        layout = layout_of(inputs)
        shape = layout[STARTS].shape if STARTS in layout else ()
        is_rows = len(shape) == 2 and shape[0] > 0 and 0 < shape[1] <= self._limits.longest
        if not is_rows or layout.get(HIDDEN) != TensorType("float32", (*shape, self.model.width)):
            raise ProtocolError(f"party before the {self.party.name}", "activations that are not rows of this model")

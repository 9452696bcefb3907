"""An objective's `Model` for the unsplit model, whose one stage needs no link."""

from collections.abc import Sequence

import numpy as np

from splitfl.core.tensors import HIDDEN, IDS, PREDICTED
from splitfl.data.text.sequences import Example
from splitfl.engines.picking import Choice, choices
from splitfl.engines.sequence import Run, picks_of
from splitfl.engines.stage import Decoding, HasReference, MicroBatch, Stage, tied_rows
from splitfl.runtime.party.decoding import CACHE_BUDGET, MAX_RUN
from splitfl.tasks.objectives import sampling
from splitfl.tasks.objectives.task import ObjectiveTask


class WholeModel:
    training = is_head = True

    def __init__(self, head: ObjectiveTask, stage: Stage, step: int) -> None:
        self._head, self._stage, self.step, self.text_of = head, stage, step, head.text_of

    def log_probabilities(self, examples: Sequence[Example], of_reference: bool) -> list[np.ndarray]:
        head, stage, rows, found = self._head, self._stage, range(1), []
        assert isinstance(stage, HasReference)
        if of_reference:
            stage.swap_reference()
        for example in examples:
            batch = head.scored([example])
            inputs = head.inputs(batch, {}, stage).inputs(rows) | batch.targets(rows, 1)
            micro = head.micro_batch(MicroBatch(self.step, 0, rows, False), inputs)
            stage.forward(head.with_loss(micro, batch, rows, 1), inputs)
            found += batch.log_probabilities
        if of_reference:
            stage.swap_reference()
        return found

    def complete(self, prompts: Sequence[Example], count: int) -> list[Example]:
        sampler = sampling.Sampler(self._head, self._extend, MAX_RUN, CACHE_BUDGET)
        return sampling.completed(prompts, sampler.answers(prompts, count, self.step), count)

    def _extend(self, runs: Sequence[Run], ids: list[int]) -> list[Choice]:
        assert isinstance(self._stage, Decoding)
        wanted, model = np.array(ids, np.int32), self._head.model
        inputs = {HIDDEN: tied_rows(self._stage).read_rows(wanted)[None]} if model.architecture else {IDS: wanted[None]}
        outputs = self._stage.extend(inputs, runs, fresh=False)
        return choices(picks_of(runs), outputs[HIDDEN], outputs.get(PREDICTED))

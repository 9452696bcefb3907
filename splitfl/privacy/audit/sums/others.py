"""The other owners, played with this owner's rows: the whole model as one stage, and what their shares add up to."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splitfl.core.tensors import EXTENTS, HIDDEN, IDS, ROWS, SEGMENTS, STARTS, WEIGHTS, Lazy, Tensors
from splitfl.data.batches import micro_batches
from splitfl.engines.clipping import OneRecordAtATime
from splitfl.engines.stage import MicroBatch, Replicable, Stage, Update, build_stage, tied_rows
from splitfl.job.resolved import Mode, resolve
from splitfl.job.topology import topology_of
from splitfl.models.partition import LORA_B
from splitfl.models.spec import ModelSpec, Part
from splitfl.privacy.audit.model import EVALUATION
from splitfl.privacy.audit.subject import Subject, on_this_cpu
from splitfl.privacy.dp import accounting, mechanism
from splitfl.privacy.dp.ledger import Ledger
from splitfl.privacy.secret import Secret
from splitfl.runtime.scheduler.decisions import decide
from splitfl.tasks.lookup import Lookup
from splitfl.tasks.registry import load_task
from splitfl.transport.wire import splitfl_pb2 as pb

# One owner's batch, as its micro-batches' inputs and targets.
Step = list[Tensors]
_TOKENS_AT_ONCE = 2048


class _Read(NamedTuple):
    """A micro-batch as a `TokenBatch`."""

    tensors: Tensors

    @property
    def ids(self) -> np.ndarray:
        return np.unique(self.tensors[IDS])

    def read(self, rows: range) -> Tensors:
        return self.tensors


class FirstBlocks(NamedTuple):
    """The model up to some block, as every owner has it."""

    stage: Stage
    table: np.ndarray
    # Of the tensors that a batch has.
    names: Collection[str]

    def states(self, ids: np.ndarray, place: int) -> np.ndarray:
        """What the next block gets at that place of each row."""
        found = []
        for part in np.array_split(ids.astype(np.int32), min(len(ids), -(-ids.size // _TOKENS_AT_ONCE))):
            starts = np.zeros(part.shape, np.uint8)
            starts[:, 0] = 1
            extents = np.full((len(part), 2), part.shape[1], np.int32)
            context: Tensors = {STARTS: starts, EXTENTS: extents, SEGMENTS: np.zeros_like(part)}
            inputs = {name: array for name, array in context.items() if name in self.names}
            outputs = self.stage.forward(EVALUATION, inputs | {IDS: part, HIDDEN: self.table[part]})
            found.append(outputs[HIDDEN][:, place].copy())
        return np.concatenate(found)


class Others:
    def __init__(self, subject: Subject) -> None:
        self.config = config = on_this_cpu(subject.config, engine="torch")
        self.dp = config.privacy.dp
        (route,) = topology_of(config).routes
        states = dict.fromkeys((route.names[0], route.last), subject.data_state)
        tasks = [load_task(resolve(config, name, Mode.TRAIN), subject.run, states.get(name)) for name in route.names]
        self._first, self._last = tasks[0], tasks[-1]
        assert self._last.model and self._last.dataset
        self.model: ModelSpec = self._last.model
        self.dataset = self._last.dataset
        specs = [task.spec for task in tasks]
        parameters = {name: one for spec in specs for name, one in spec.parameters.items()}
        self._spec = self._last.unsplit(replace(specs[0], parameters=parameters), specs)
        # What the owners add up. A backbone's gradients stay at the provider.
        self.summed = {name: one for spec in (specs[0], specs[-1]) for name, one in spec.parameters.items()}
        self.summed = {name: one for name, one in self.summed.items() if one.trained}
        self.weights = Lazy.of({})
        for task in tasks:
            self.weights |= task.first_weights()
        self.weights |= subject.weights
        stage = build_stage(self._spec)
        assert isinstance(stage, Replicable)
        self._stage, self._updates = stage, 0
        self._noise = self._noise_multiplier(subject.run / route.last)
        self.rewind()

    def step(self, number: int) -> Step:
        """The training batch of that step, with a weight of 1 for each loss that counts."""
        batch, train = self.dataset.training_batch(number), self.config.train
        parts = micro_batches(len(batch.counted), min(len(batch.counted), train.micro_batches))
        return [batch.read(rows) | batch.targets(rows, 1) for rows in parts]

    def rewind(self) -> None:
        """To the audited weights, with a new optimizer."""
        self._stage.load(self.weights, Lazy.of({}))
        self._updates = 0

    def leave_zero(self, step: Step) -> None:
        """LoRA's B starts at zero, and until it has moved, A has no gradient. That hides only a run's first step."""
        if any(name.endswith(LORA_B) and not self.weights[name].any() for name in self.summed):
            self.train(step)
            self.keep()

    def keep(self) -> None:
        """Makes the present weights those that are audited."""
        trained, _ = self._stage.state()
        self.weights |= Lazy.of({name: trained[name].copy() for name in trained.layout})

    def gradients(self, step: Step) -> Tensors:
        """Of the sum of its losses."""
        self._differentiate(step)
        found = {name: array.copy() for name, array in self._stage.gradients().items() if name in self.summed}
        self._stage.discard()
        return found

    def train(self, step: Step) -> None:
        count = max(1.0, sum(float(micro[WEIGHTS].sum()) for micro in step))
        self._differentiate([micro | {WEIGHTS: micro[WEIGHTS] / np.float32(count)} for micro in step])
        vote = pb.Vote(squared_norms=self._stage.squared_norms(1.0))
        decision, _ = decide([vote], self._last.topology.clip_groups, self.config.optimizer, self._updates)
        if decision.apply:
            self._updates += 1
            self._stage.apply(Update(self._updates, self.config.optimizer.lr, decision.clip_factors))
        self._stage.discard()

    def descent(self, steps: Sequence[Step]) -> Tensors:
        """How far one owner's weights fall in those steps of its own, apart from their decay."""
        for step in steps:
            self.train(step)
        optimizer, (after, _) = self.config.optimizer, self._stage.state()
        left = np.float32((1 - optimizer.lr * optimizer.decay) ** self._updates)
        found = {
            name: self.weights[name] * (left if one.decay else 1) - after[name] for name, one in self.summed.items()
        }
        self.rewind()
        return found

    def first_blocks(self, count: int) -> "FirstBlocks":
        part = Part(True, range(count), False)
        modules = {name.removesuffix(".weight") for name in self.model.held_by(part)}
        held = {
            name: one._replace(trained=False)
            for name, one in self._spec.parameters.items()
            if name.removesuffix(".weight").partition(".lora_")[0] in modules
        }
        stage = build_stage(replace(self._first.spec, part=part, parameters=held))  # type: ignore[call-arg]
        stage.load(self.weights, Lazy.of({}))
        return FirstBlocks(stage, self.table(), self.step(1)[0].keys())

    def table(self) -> np.ndarray:
        return self.weights[str(self.model.embedding_table)].astype(np.float32)

    def _noise_multiplier(self, head: Path) -> float:
        """The run's own. The others' noise adds up to all of it, since an owner can subtract its own."""
        if not self.dp:
            return 0.0
        train, records = self.config.train, self.dataset.rows("data.train")
        plan = Ledger(head).plan or accounting.plan(self.dp, records, train.batch_size, train.steps or 1)
        return plan.noise

    def _differentiate(self, step: Step) -> None:
        """Leaves the step's gradient in the stage. Under DP-SGD, each row is a record."""
        if not self.dp:
            self._accumulate(step)
            return
        records, secret = OneRecordAtATime(self._stage), Secret()
        for micro in step:
            for row in range(len(micro[IDS])):
                record = {name: array[row : row + 1] for name, array in micro.items()}
                self._accumulate([record | {WEIGHTS: (record[WEIGHTS] > 0).astype(np.float32)}])
                records.add(mechanism.clip_factors(records.squared_norms(1), self.dp.clip))
        total, deviation = records.take_sum(), self._noise * self.dp.clip
        for name, one in self._spec.parameters.items():
            if one.trained:
                total[name] = total.get(name, 0) + mechanism.noise(secret, name, one.shape, deviation)
        self._stage.replace_gradients(total)

    def _accumulate(self, step: Step) -> None:
        first = 0
        for micro in step:
            batch, rows = _Read(micro), range(first, first + len(micro[IDS]))
            lookup: Lookup = self._first.inputs(batch, {}, self._stage)
            self._stage.forward(MicroBatch(1, 0, rows, True), lookup.inputs(rows))
            lookup.add(rows, self._stage.backward(0, {}))
            self._stage.backward_weights()
            if gradients := lookup.row_gradients():
                tied_rows(self._stage).add_row_gradients(batch.ids, gradients[ROWS])
            first = rows.stop

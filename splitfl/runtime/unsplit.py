"""A job's whole model as one stage, trained without any link. `verify` compares with it, and so does a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import LOSSES, ROWS, Lazy, Tensors
from splitfl.data.batches import batches_in, micro_batches
from splitfl.data.tabular.local_pool import in_one_process
from splitfl.engines import custom
from splitfl.engines.stage import MicroBatch, Update, build_stage, tied_rows
from splitfl.job.load import override
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.job.topology import Route, topology_of
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.runtime.scheduler.decisions import decide
from splitfl.runtime.whole_model import WholeModel
from splitfl.tasks.custom import CustomTask
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.objectives.batches import Judged
from splitfl.tasks.objectives.task import ObjectiveTask
from splitfl.tasks.registry import load_task
from splitfl.tasks.tabular import TabularTask
from splitfl.tasks.task import Batch, Task
from splitfl.transport.wire import splitfl_pb2 as pb

# For "data.train" and "data.eval": which of a party's rows all owners have.
Shared = dict[str, np.ndarray]


def load_tasks(
    config: Config,
    run: Path,
    data_states: Mapping[str, DataState | None] | None = None,
    shared: Shared | None = None,
    mode: Mode | None = None,
) -> dict[str, Task]:
    """Every party's, in one process. By columns, they keep the rows that they all have, or those in `shared`."""
    tasks = {
        name: load_task(resolve(config, name, mode), run, (data_states or {}).get(name))
        for name in topology_of(config).parties
    }
    aligned = {name: task for name, task in tasks.items() if isinstance(task, CustomTask) and task.ids}
    if aligned:
        ids = {name: task.ids for name, task in aligned.items()}
        found = dict.fromkeys(ids, shared) if shared else _intersected(ids)
        head = topology_of(config).routes[0].last
        held_out = aligned[head].chosen_hold_out(found[head])
        for name, rows in found.items():
            aligned[name].keep_rows(rows | held_out)
    _fit_together([task for task in tasks.values() if isinstance(task, TabularTask) and task.is_pooled])
    return tasks


def _fit_together(tasks: Sequence[TabularTask]) -> None:
    """Each owner's end takes a thread, as it would a process."""
    for reads in ("inputs", "labels"):
        ends = [task for task in tasks if task.party.reads == reads]
        in_one_process(ends, lambda task, pool: task.agree(pool, None))


def _intersected(ids_by_party: Mapping[str, Mapping[str, Sequence[str]]]) -> dict[str, Shared]:
    """In the clear, since this process holds every owner's files."""
    found: dict[str, Shared] = {name: {} for name in ids_by_party}
    for key in set.intersection(*map(set, ids_by_party.values())):
        shared = set.intersection(*(set(ids[key]) for ids in ids_by_party.values()))
        for name, ids in ids_by_party.items():
            found[name][key] = np.array([id_ in shared for id_ in ids[key]], bool)
    return found


def in_fp32(config: Config, engine_of: str) -> Config:
    """A tabular model is the same on every engine, so all its parts can take that of one party."""
    local = {"precision": "fp32"} | ({"engine": config.party(engine_of).engine} if config.model.is_tabular else {})
    names = topology_of(config).parties
    return override(config, {f"parties.{name}.{key}": value for name in names for key, value in local.items()})


class Unsplit:
    def __init__(self, tasks: Mapping[str, Task], host: str) -> None:
        """On the device of the party `host`."""
        self._tasks, self._routes, self._train = tasks, tasks[host].topology.routes, tasks[host].config.train
        parts = [tasks[name] for name in self._routes[0].names]
        specs = [task.spec for task in parts]
        parameters = {name: parameter for spec in specs for name, parameter in spec.parameters.items()}
        whole = replace(specs[0], party=tasks[host].party, parameters=parameters, local=tasks[host].spec.local)
        self.stage, weights = build_stage(tasks[host].unsplit(whole, specs)), Lazy.of({})
        for task in parts:
            weights |= task.first_weights()
        first_state = Lazy.of({})
        for task in parts:
            first_state |= task.first_optimizer_state(weights)
        self.stage.load(weights, first_state)
        self._host, self._updates = tasks[host], 0

    def train(self, step: int, skip: bool = False) -> tuple[float, float]:
        """Returns that step's loss and gradient norm. The owners' batches are one batch, with one count."""
        if self._host.config.privacy.dp:
            raise InputError("the unsplit model trains without clipping and noise; remove privacy.dp")
        batches = [self._labelled(route, step) for route in self._routes]
        share = 1 / max(1, sum(int(batch.counted.sum()) for batch in batches))
        loss = sum(self._accumulate(*pair, step, share) for pair in zip(self._routes, batches, strict=True))
        vote = pb.Vote(squared_norms=self.stage.squared_norms(1.0))
        decision, norm = decide([vote], self._host.topology.clip_groups, self._host.config.optimizer, self._updates)
        if decision.apply and not skip:
            self._updates += 1
            self.stage.apply(Update(self._updates, decision.lr, decision.clip_factors))
        self.stage.discard()
        return loss, norm

    def evaluate(self, metrics: Metrics, latest: bool = False) -> tuple[float, int]:
        """The mean loss on the first route's held-out rows, and how many losses it counts. See `Stage` for `latest`."""
        route, size, total, count = self._routes[0], self._train.evaluation_size, 0.0, 0
        dataset = self._tasks[route.last].dataset
        assert dataset
        self.stage.swap_averages(latest)
        for index in range(batches_in(dataset.rows("data.eval"), size)):
            inputs = {
                name: self._tasks[name].inputs(self._batch(name, index, size), {}, self.stage) for name in route.firsts
            }
            batch = dataset.evaluation_batch(index, size)
            given = self._joined({name: one.inputs(range(size)) for name, one in inputs.items()})
            targets = batch.targets(range(size), 1)
            outputs = self.stage.forward(MicroBatch(0, 0, range(size), False), given | targets)
            metrics.observe(outputs, targets)
            total += float(outputs[LOSSES].sum(dtype=np.float64, where=batch.counted))
            count += int(batch.counted.sum())
        self.stage.swap_averages(latest)
        return total / max(1, count), count

    def _labelled(self, route: Route, step: int) -> Batch:
        """The head's batch for that step."""
        head, batch = self._tasks[route.last], self._batch(route.last, step)
        if not isinstance(head, ObjectiveTask):
            return batch
        examples, references = head.prepare(WholeModel(head, self.stage, step), batch)
        return head.judged(examples, references, head.metrics(), training=True)

    def _accumulate(self, route: Route, batch: Batch, step: int, share: float) -> float:
        stage, loss, head = self.stage, 0.0, self._tasks[route.last]
        given = {name: batch if isinstance(batch, Judged) else self._batch(name, step) for name in route.firsts}
        inputs = {name: self._tasks[name].inputs(one, {}, stage) for name, one in given.items()}
        for rows in micro_batches(self._train.batch_size, self._train.micro_batches):
            tensors = self._joined({name: one.inputs(rows) for name, one in inputs.items()})
            micro = head.with_loss(head.micro_batch(MicroBatch(step, 0, rows, True), tensors), batch, rows, share)
            losses = stage.forward(micro, tensors | batch.targets(rows, share))[LOSSES]
            loss += share * losses.sum(dtype=np.float64, where=batch.counted[rows])
            gradients = stage.backward(0, {})
            stage.backward_weights()
            for one in inputs.values():
                one.add(rows, gradients)
        for name, one in inputs.items():
            if gradients := one.row_gradients():
                tied_rows(stage).add_row_gradients(given[name].ids, gradients[ROWS])
        return loss

    def _joined(self, inputs: Mapping[str, Tensors]) -> Tensors:
        if len(inputs) == 1:
            return next(iter(inputs.values()))
        return {custom.input_name(name, key): array for name, arrays in inputs.items() for key, array in arrays.items()}

    def _batch(self, name: str, number: int, evaluation_size: int = 0) -> Any:
        dataset = self._tasks[name].dataset
        assert dataset
        return dataset.evaluation_batch(number, evaluation_size) if evaluation_size else dataset.training_batch(number)

"""A causal language model of any architecture, as the audit runs it: a micro-batch at a time, through its stages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import HIDDEN, IDS, LABELS, STARTS, WEIGHTS, Lazy, Tensors
from splitfl.engines.stage import MicroBatch, Predicting, Stage, build_stage
from splitfl.job.load import override
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.models.spec import BEFORE, ModelSpec
from splitfl.privacy.audit.subject import NoAttack
from splitfl.tasks.registry import load_task
from splitfl.tasks.task import Task

EVALUATION, _TRAINING = MicroBatch(0, 0, range(0), False), MicroBatch(0, 0, range(0), True)


class Model:
    def __init__(self, tasks: Sequence[Task], weights: Lazy) -> None:
        """`tasks` are the parties', in the order of the flow."""
        self._tasks, self._weights = tasks, weights
        description = tasks[-1].model
        assert description and description.embedding_table and description.output_table
        self.sends_gradients = tasks[-1].spec.input_gradients
        self.embedding_blocks = tasks[0].config.model.embedding_blocks
        # A table may have rows that the other lacks. No text has their ids.
        names = description.embedding_table, description.output_table
        size = min(weights.layout[name].shape[0] for name in names)
        tables = {name: weights[name][:size].astype(np.float32) for name in set(names)}
        self.input_table, self.output_table = (tables[name] for name in names)
        self.position_table = _position_table(description, weights)
        self._embedding, self._head = self.stage(0), self.stage(-1)
        probe = np.zeros((2, tasks[0].config.data.seq_length), np.uint8)
        sent = self.embed(probe.astype(np.int32), probe)
        self._by_token = [name for name, array in sent.items() if array.shape[:2] == probe.shape]
        if HIDDEN not in self._by_token:
            raise NoAttack("a model that does not send one vector for each token")
        # A defence clips and blurs each of them on its own.
        self.vectors_a_token = sum(math.prod(sent[name].shape[2:-1]) for name in self._by_token)

    @classmethod
    def public(cls, config: Config) -> "Model":
        """As the provider can build it, from the public weights and the shared seed."""
        names = topology_of(config).routes[0].names
        config = override(
            config, {"model.dropout": 0, "lora.dropout": 0} | {f"parties.{name}.seed": None for name in names}
        )
        tasks, weights = [load_task(resolve(config, name, Mode.TRAIN), None) for name in names], Lazy.of({})
        for task in tasks:
            weights |= task.first_weights()
        return cls(tasks, weights)

    def with_weights(self, weights: Lazy) -> "Model":
        for name, kind in weights.layout.items():
            if name not in self._weights or self._weights.layout[name].shape != kind.shape:
                raise InputError(f"the public model is not of this run's shape, at {name}; check --public-model")
        return Model(self._tasks, self._weights | weights)

    def stage(self, index: int) -> Stage:
        """With nothing trained, so that a backward finds the input's gradient alone."""
        spec = self._tasks[index].spec
        frozen = {name: parameter._replace(trained=False) for name, parameter in spec.parameters.items()}
        stage = build_stage(replace(spec, parameters=frozen, input_gradients=True))
        stage.load(self._weights, Lazy.of({}))
        return stage

    def embed(self, ids: np.ndarray, starts: np.ndarray) -> Tensors:
        """All that crosses the first cut."""
        return self._embedding.forward(EVALUATION, {IDS: ids, STARTS: starts, HIDDEN: self.input_table[ids]})

    def vectors(self, sent: Tensors) -> np.ndarray:
        """(rows, length, width): all that the first cut carries for each token, beginning with its hidden state."""
        return np.concatenate([sent[name].reshape(*sent[name].shape[:2], -1) for name in self._by_token], 2)

    def logits(self, arrived: Tensors) -> Callable[[slice], np.ndarray]:
        assert isinstance(self._head, Predicting)
        logits = self._head.logits(arrived)
        return lambda run: logits(run)[:, : len(self.output_table)]

    def gradient(self, arrived: Tensors, labels: np.ndarray, counted: np.ndarray) -> Tensors:
        """Of the sum of the head's losses."""
        self._head.forward(_TRAINING, arrived | {LABELS: labels, WEIGHTS: counted.astype(np.float32)})
        return self._head.backward(0, {})


def _position_table(model: ModelSpec, weights: Lazy) -> np.ndarray | None:
    """Learnt vectors that are added to the tokens'. OPT and its kin leave the first two rows unused."""
    shapes = (model.positions, model.width), (model.positions + 2, model.width)
    for name, weight in model.weights.items():
        if weight.place == BEFORE and weight.shape in shapes and name != model.embedding_table:
            return weights[name][-model.positions :].astype(np.float32)
    return None

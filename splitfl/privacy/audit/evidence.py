"""The two sides of an audit: what the backbone is sent, and what its provider can know without the owner."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from splitfl.core.tensors import Lazy
from splitfl.data.batches import Batch
from splitfl.data.text.dataset import Feed
from splitfl.engines.stage import LanguagePlan
from splitfl.job.load import override
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.models.families import family_of, output_table
from splitfl.privacy.audit.channel import Channel
from splitfl.privacy.audit.parts import Slice
from splitfl.tasks.registry import load_task


class Seen(NamedTuple):
    """All of it is in the provider's hands. The last two are of the first few rows only."""

    activations: np.ndarray
    starts: np.ndarray
    # The backbone's own output, as the head gets it.
    outputs: np.ndarray
    # None if the head sends none.
    gradients: np.ndarray | None


@dataclass
class Model:
    """The parties' slices, in the order of the flow, and the tables, at some weights."""

    plans: dict[str, LanguagePlan]
    weights: Lazy

    def __post_init__(self) -> None:
        self.first, *_, self.last = self.plans.values()
        model, family = self.last.model, family_of(self.last.model)
        self.words = self.weights[family.embedding_table].astype(np.float32)
        self.scoring = self.words if model.tie_embeddings else self.weights[output_table(model)].astype(np.float32)
        self.places = self.weights[family.position_table].astype(np.float32) if family.position_table else None
        self.embedding, self.head = self.slice(self.first), self.slice(self.last)

    def slice(self, plan: LanguagePlan) -> Slice:
        """With nothing trained, so that a backward finds the input's gradient alone."""
        parameters = {name: parameter._replace(trained=False) for name, parameter in plan.parameters.items()}
        return Slice(
            replace(plan, parameters=parameters, input_gradients=True, model=replace(plan.model, dropout=0)),
            self.weights,
        )

    def embed(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self.embedding.output(self.words[ids], starts)


class Knowledge(NamedTuple):
    """The model as the provider can build it, from the public weights and the shared seed. And public text."""

    model: Model
    text: Batch
    channel: Channel


def public_model(config: Config, names: Iterable[str]) -> Model:
    config = override(config, {f"parties.{name}.seed": None for name in names})
    tasks, weights = {name: load_task(resolve(config, name, Mode.TRAIN), None) for name in names}, Lazy.of({})
    for task in tasks.values():
        weights |= task.first_weights()
    return Model({name: task.plan for name, task in tasks.items() if isinstance(task.plan, LanguagePlan)}, weights)


def sample(feed: Feed, tokens: int, length: int) -> Batch:
    """Rows from all over the training data, in an order that has nothing to do with their place."""
    count = feed.rows("data.train")
    rows = np.random.default_rng(0).choice(count, min(count, -(-tokens // length)), replace=False)
    return feed.batch("data.train", rows.tolist(), len(rows))


def observe(model: Model, batch: Batch, rows: int, channel: Channel) -> Seen:
    starts = batch.starts[:rows]
    outputs = activations = channel.forward(channel.edges[0], model.embed(batch.inputs, batch.starts))
    for edge in channel.edges[1:]:
        outputs = channel.forward(edge, model.slice(model.plans[edge.source]).output(outputs[:rows], starts))
    if not model.last.input_gradients:
        return Seen(activations, batch.starts, outputs, None)
    gradients = model.head.gradient(outputs, starts, batch.labels[:rows], batch.counted[:rows])
    return Seen(activations, batch.starts, outputs, channel.backward(channel.edges[-1], gradients))

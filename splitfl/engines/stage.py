"""The interface between the party loop and an engine. NumPy crosses it; weights and gradients stay on the device."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from splitfl.config.schema import Optimizer, PartySite
from splitfl.models.spec import Architecture, Parameter
from splitfl.roles import Role
from splitfl.tensors import Tensors

# The names of the tensors that a language model's stages take and give.
HIDDEN = "hidden"  # (rows, length, width): word vectors into the embedding, and the activations at both cuts
STARTS = "starts"  # (rows, length): 1 where a document starts
LABELS = "labels"  # (rows, length), into the head
LOSSES = "losses"  # (rows, length), out of the head


@dataclass(frozen=True)
class Plan:
    role: Role
    model: Architecture
    parameters: dict[str, Parameter]
    site: PartySite
    optimizer: Optimizer
    seed: int


@dataclass(frozen=True)
class MicroBatch:
    step: int
    index: int
    # Its rows' places in the batch. Dropout is keyed by row, so the number of micro-batches does not change it.
    rows: range
    training: bool


class Update(NamedTuple):
    number: int
    lr: float
    # By clipping group: what turns the accumulated gradient into the one to apply.
    factors: Mapping[str, float]


class Stage(Protocol):
    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        """In training, keeps what `backward` needs under `micro.index`."""

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        """From the gradients of the outputs, accumulates the weights' and returns the floating inputs'."""

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        """Rows of the tied word table, at the stage that holds it."""

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        """`ids` are distinct."""

    def squared_norms(self, scale: float) -> dict[str, float]:
        """Of the accumulated gradient divided by `scale`, by clipping group."""

    def apply(self, update: Update) -> None:
        """Updates the weights and clears the gradients."""

    def discard(self) -> None:
        """Clears the gradients, and any forward that still waits for its backward."""

    def state(self) -> tuple[Tensors, Tensors]:
        """The weights and the optimizer's state, in FP32. They are valid until the next update."""

    def load(self, weights: Tensors, optimizer: Tensors) -> None:
        """Takes the arrays over. An empty `optimizer` is that of a stage which has made no update."""


def build_stage(plan: Plan) -> Stage:
    """The only place where the core reaches a framework."""
    return importlib.import_module(f"splitfl.engines.{plan.site.engine}").build(plan)

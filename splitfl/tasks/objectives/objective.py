"""What an objective is. It knows nothing of parties, links or engines."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from splitfl.data.text.answers import Reader
from splitfl.data.text.sequences import Example
from splitfl.job.schema import Train


class Model(Protocol):
    """The whole model, wherever its parts are. Every party makes the same calls, a backbone with no examples."""

    training: bool
    step: int
    # Only there are the log-probabilities known, and the user's functions called.
    is_head: bool

    def log_probabilities(self, examples: Sequence[Example], of_reference: bool) -> list[np.ndarray]:
        """For each of their sequences: those of its answer's tokens."""

    def complete(self, prompts: Sequence[Example], count: int) -> list[Example]:
        """Each with that many answers. They are sampled in training, and otherwise the likeliest."""

    def text_of(self, answer: np.ndarray) -> str: ...


class Batch(NamedTuple):
    """A micro-batch. An array has a row for each sequence, and a column for each token of an answer."""

    examples: Sequence[Example]
    mask: np.ndarray
    # The reference model's log-probabilities, or zeros if there is none.
    reference: np.ndarray
    training: bool


class Result(NamedTuple):
    # One for each example.
    losses: np.ndarray
    # Of their sum.
    gradient: np.ndarray
    # By name: values whose mean over the step is reported.
    figures: Mapping[str, np.ndarray]


class Objective(ABC):
    reader: Reader
    # What the loss is a mean over.
    unit: Literal["tokens", "rows"] = "rows"
    # For an unset `optimizer.lr`: with LoRA, and without.
    learning_rates = 5e-5, 1e-6
    # The most sequences of one example, and the most tokens that the model adds to a prompt.
    sequences, new_tokens = 1, 0
    # The passes over a step's sequences that `prepare` makes.
    own_passes = 0
    # `loss` is given logits in place of log-probabilities.
    takes_logits = False

    def __init__(self, train: Train) -> None:
        self.settings = train
        # Above 0, there is a reference model.
        self.beta = train.usual_beta if train.beta is None else train.beta

    @property
    def forwards(self) -> int:
        """How often a step sends each sequence forward."""
        return self.own_passes + (2 if self.beta else 1)

    def open(self, engine: str) -> None:
        """At the head, before the first batch."""
        return

    def prepare(self, model: Model, examples: Sequence[Example]) -> Sequence[Example]:
        """Works out what depends on the whole batch."""
        return examples

    def count(self, example: Example, training: bool) -> int:
        """How many of `unit` it has."""
        return 1

    @abstractmethod
    def loss(self, batch: Batch, logprobs: np.ndarray) -> Result:
        """`logprobs` are 0 outside the mask."""


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))

"""The interface between the party loop and an engine. NumPy crosses it; weights and gradients stay on the device."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from splitfl.core.tensors import Lazy, Tensors
from splitfl.engines.group import Group
from splitfl.engines.sequence import Run
from splitfl.job.schema import Optimizer, PartyConfig
from splitfl.job.topology import Party
from splitfl.models.spec import Architecture, Parameter, Part
from splitfl.transport.wire.chunks import Coding, Pending

LOSS_TOKENS = {"cpu": 256, "gpu": 4096, "ascend": 4096}
# For each number, with its share of the scales.
QUANTISED_BITS = {"int8": 8.0, "nf4": 4.5}


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    party: Party
    parameters: dict[str, Parameter]
    # Something before this stage is trained.
    input_gradients: bool
    local: PartyConfig
    optimizer: Optimizer
    seed: int
    # The ranks that hold this stage together. Each is given rows of its own, and their gradients are added.
    group: Group | None = None

    @property
    def engine(self) -> str:
        """The package of `splitfl.engines` that builds it."""
        return self.local.engine

    @property
    def output_gradients(self) -> bool:
        """Whether the stage has any use for them."""
        return self.input_gradients or any(parameter.trained for parameter in self.parameters.values())


@dataclass(frozen=True, kw_only=True)
class LanguageStageSpec(StageSpec):
    model: Architecture
    part: Part
    lora_scale: float
    lora_dropout: float
    # That of every training row, if they are all alike.
    row_length: int | None = None


@dataclass(frozen=True, kw_only=True)
class TransformersStageSpec(StageSpec):
    """Of a model that transformers builds. `splitfl.engines.torch.splitter` has the types of the first two."""

    analysis: Any
    abilities: Any
    part: Part
    lora_scale: float
    lora_dropout: float
    # At a head that writes texts in place of scoring them: the arguments of transformers' `generate`.
    generation: dict[str, Any] | None = None
    # Under `privacy.narrow`: the width of the first cut, and the block that follows it.
    narrow: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class CustomStageSpec(StageSpec):
    # What the user's factory gave, in the order in which they run.
    modules: dict[Party, Any]

    @property
    def scores(self) -> bool:
        """Whether the last module gives the loss."""
        return any(party.reads == "labels" for party in self.modules)


class Contents(NamedTuple):
    """Of a module of the user's own, by name: its values as it was built, and what becomes of them."""

    module: Any
    values: Tensors
    trained: set[str]
    buffers: set[str]


class AnswerLoss(NamedTuple):
    """What a language model's head minimises in place of the cross-entropy."""

    # Takes the log-probabilities of the tokens that have a weight, in order. Gives the head's losses, and the gradient.
    function: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    # It takes those tokens' logits instead.
    takes_logits: bool = False

    def weigh(self, cross_entropies: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The head's losses, and the weights under which the cross-entropy has their gradient."""
        losses, gradient = self.function(-cross_entropies[weights != 0])
        found = np.zeros_like(weights)
        found[weights != 0] = -gradient
        return losses, found


@dataclass(frozen=True)
class MicroBatch:
    step: int
    index: int
    # Its rows' places in the batch. Dropout is keyed by row, so the number of micro-batches does not change it.
    rows: range
    training: bool
    # No other follows it in this step.
    last: bool = True
    # An earlier party has asked for the inputs' gradients, whatever the spec says.
    input_gradients: bool = False
    loss: AnswerLoss | None = None

    @property
    def noise_key(self) -> str:
        """Privacy noise is keyed on this text, so it must stay as it is for stored runs to replay."""
        place = f"step={self.step}, index={self.index}, rows={self.rows}"
        return f"MicroBatch({place}, training={self.training}, last={self.last})"


class Graph(NamedTuple):
    """The ends of what a forward has recorded for its backward, by name."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    # At the head: the gradients of those outputs.
    seeds: dict[str, Any]


class Update(NamedTuple):
    number: int
    lr: float
    # By clipping group: what turns the accumulated gradient into the one to apply.
    factors: Mapping[str, float]


class Stage(Protocol):
    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        """In training, keeps what `backward` needs under `micro.index`."""

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        """From the gradients of the outputs, accumulates the weights' and returns the floating inputs'.

        A head is given none: it starts from its weighted losses. It returns none unless they are wanted.
        """

    def backward_weights(self) -> None:
        """Finishes the weights' gradients, which `backward` may put off so that the inputs' are sent sooner."""

    def squared_norms(self, scale: float) -> dict[str, float]:
        """Of the accumulated gradient divided by `scale`, by clipping group. Those of several ranks add up.

        It first clears the gradients of a table's rows that are not trained.
        """

    def apply(self, update: Update) -> None:
        """Updates the weights and clears the gradients."""

    def swap_averages(self, latest: bool = False) -> None:
        """Exchanges the weights and those that were kept as the best, or else their moving averages, if there are any.

        With `latest`, it passes over the best.
        """

    def keep_best(self) -> None:
        """Copies the moving averages, or else the weights, into the optimizer's state."""

    def discard(self) -> None:
        """Clears the gradients and any forward that waits for its backward, and puts the buffers back."""

    def state(self) -> tuple[Lazy, Lazy]:
        """The trained weights with the buffers, and the optimizer's state. They are valid until the next update."""

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        """`weights` are all of them, the frozen ones too. An empty `optimizer` has made no update.

        A weight that is mapped from a file is used where it lies, if the device can do so.
        """


class Started(NamedTuple):
    """A forward or a backward that a device is working on."""

    tensors: dict[str, Pending]
    # Waits for it. Tells whether all the tensors are finite, and how many seconds the device took.
    outcome: Callable[[], tuple[bool, float]]


@runtime_checkable
class Streaming(Protocol):
    """A stage on an accelerator, for which the party need not wait. What it is given may still be `Coded`."""

    # False on a CPU.
    streams: bool

    def start_forward(self, micro: MicroBatch, inputs: Tensors, coding: Coding) -> Started:
        """As `forward`, for outputs that go on in that coding."""

    def start_backward(self, index: int, gradients: Tensors, coding: Coding) -> Started: ...


@runtime_checkable
class Decoding(Protocol):
    """A stage that can generate text."""

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Tensors:
        """Continues some texts, whose earlier keys and values the stage has kept. With `fresh`, it first drops all.

        Takes and gives (1, tokens, ...), with the runs' tokens in order. A head gives each run's `scored` logits.
        For the runs that have `picks`, it may give the tokens instead, as `PREDICTED`.
        """


@runtime_checkable
class Predicting(Protocol):
    """A causal language model's head that can show what it predicts."""

    def logits(self, inputs: Tensors) -> Callable[[slice], np.ndarray]:
        """Takes a micro-batch without its labels. All its logits may not fit, so they are read a run at a time."""


@runtime_checkable
class TiedRows(Protocol):
    """A stage that may hold an embedding table, whose rows are looked up outside it."""

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        """Only at the stage that holds the table."""

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        """`ids` are distinct."""


@runtime_checkable
class HasReference(Protocol):
    """A stage whose optimizer's state may hold the first values of its trained weights, under `REFERENCE`."""

    def swap_reference(self) -> None:
        """Exchanges the weights and those."""


@runtime_checkable
class Replicable(Stage, Protocol):
    """A stage that can be kept in step with its copies at other owners. One on several ranks cannot."""

    def gradients(self) -> Tensors:
        """Those that have accumulated, by their weights' names. They are valid until the next call."""

    def replace_gradients(self, gradients: Tensors) -> None:
        """A weight that is not among them has none."""

    def assign(self, values: Tensors) -> None:
        """Sets some weights and buffers between two steps, and leaves the optimizer's state."""


def tied_rows(stage: Stage) -> TiedRows:
    assert isinstance(stage, TiedRows)
    return stage


def loss_chunks(tokens: int, spec: StageSpec) -> list[slice]:
    """The head takes its tokens a few at a time, so that it never holds all their logits."""
    size = LOSS_TOKENS[spec.local.device]
    return [slice(start, min(tokens, start + size)) for start in range(0, tokens, size)]


def frozen_type(local: PartyConfig, rank: int) -> str:
    """That in which a described model's stage holds a frozen weight with that many axes.

    On torch, only a vector stays in FP32. A matrix, a table or a mixture's stacked experts need no FP32 copy.
    """
    if local.engine != "torch" or rank < 2:
        return "float32"
    if local.precision == "fp16":
        return "float16"
    return "bfloat16" if "bf16" in (local.precision, local.frozen_precision) else "float32"


def quantised_as(local: PartyConfig, parameter: Parameter) -> str | None:
    """The type that a party holds a weight in, if that is int8 or nf4."""
    is_quantised = parameter.can_be_quantised and local.frozen_precision in QUANTISED_BITS
    return local.frozen_precision if is_quantised else None


def build_stage(spec: StageSpec) -> Stage:
    return importlib.import_module(f"splitfl.engines.{spec.engine}").build(spec)


def differentiate(
    engine: str, function: Callable[[Any, dict[str, Any]], Any], values: np.ndarray, constants: Tensors
) -> tuple[np.ndarray, np.ndarray]:
    """Calls `function` with the two as the engine's tensors. Returns its result, and the gradient of that one's sum."""
    return importlib.import_module(f"splitfl.engines.{engine}.derivative").differentiate(function, values, constants)


def build_module(party: Party, local: PartyConfig, factory: Callable[[], Any], seed: int) -> Contents:
    """Calls `factory` with the framework's random numbers seeded."""
    return importlib.import_module(f"splitfl.engines.{local.engine}").build_module(party, local, factory, seed)

"""The description of a model, without any framework. Partition, LoRA, sizes, audit and export all go by it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

# The place of what comes before the first block. That of what follows the last is the number of blocks.
BEFORE = -1
Init = Literal["normal", "uniform", "zeros", "ones"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What splitfl's own kernels build a family from. The defaults are for the families that have no such choice."""

    family: str
    # Zero at a backbone that was not told: it has no use for either.
    vocab_size: int = 0
    max_positions: int = 0
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    ffn_hidden_size: int
    activation: str
    tie_embeddings: bool = True
    norm_eps: float = 1e-5
    rope_theta: float = 0.0
    rope_scaling: Mapping[str, Any] = field(default_factory=dict)
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int = 0
    full_attention_layers: Sequence[int] = ()
    pad_id: int | None = None
    # The rows of the tables that the pretrained model has not learnt. `vocab_size` includes them.
    added_tokens: Sequence[int] = ()
    dropout: float

    def window(self, block: int) -> int:
        """How many tokens a query of that block sees, itself included. Zero: all."""
        return 0 if block in self.full_attention_layers else self.sliding_window


class Part(NamedTuple):
    """A slice of a model. It starts from the embeddings if it `embeds`, and ends in a loss if it `scores`."""

    embeds: bool
    blocks: range
    scores: bool

    def holds(self, place: int, count: int) -> bool:
        """Whether it has the weights of that place, in a model of `count` blocks."""
        if place == BEFORE:
            return self.embeds
        return self.scores if place == count else place in self.blocks


class Weight(NamedTuple):
    """A weight or a stored buffer of the whole model."""

    shape: tuple[int, ...]
    # The block that needs it, or `BEFORE`, or the number of blocks.
    place: int
    init: Init
    decay: bool
    # The multiplications that it takes for each token. A table that is only looked up takes none.
    work: float = 0
    is_buffer: bool = False
    # The model itself may freeze it.
    is_trainable: bool = True
    # It belongs to a head for the task's labels. A pretrained model may lack it, and LoRA trains it in full.
    may_be_new: bool = False
    # Its learning rate, as a multiple of the job's.
    lr_factor: float = 1.0


class Matrix(NamedTuple):
    """A linear layer within a block, be that one of the stack's or a decoder's."""

    outputs: int
    inputs: int
    # Its weight is stored as (in, out).
    is_transposed: bool
    # LoRA adapts it unless it is told otherwise.
    is_adapted: bool = True


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """`models.built_in` describes the built-in families, and `engines.torch.splitter.description` any other model."""

    # The family, or transformers' `model_type`.
    name: str
    # Those of the stack, between which the model can be cut.
    blocks: int
    # Those after the stack, which the head always holds: PanGu's query layer, or a decoder.
    last_layers: int
    # By name. A tied table is listed once, with the head's weights.
    weights: Mapping[str, Weight]
    # By module.
    matrices: Mapping[str, Matrix]
    # The standard deviation of the first values that are drawn from a normal distribution.
    deviation: float

    # The names of the tables that embed tokens and that score them, where the model has such.
    embedding_table: str | None
    output_table: str | None
    # Both ends use the embedding table. The head then holds it, and sends the embedding each batch's rows.
    is_tied: bool
    # Looking it up does not train its row.
    pad_id: int | None
    # The most tokens that it takes, or 0.
    positions: int
    # The ids that the pretrained model has not learnt, and the weights that have a row for each id.
    added_tokens: tuple[int, ...] = ()
    token_tables: tuple[str, ...] = ()
    # How many more rows those weights have than the pretrained ones.
    added_rows: int = 0

    # In a row of this job: `data.seq_length`, or an image's patches.
    tokens: int
    # In numbers for each token: the first block's input, and a block's keys and values.
    width: int
    cache_width: int
    # In numbers for each of `tokens`: all that crosses a cut before each block, and after the last.
    cut_widths: tuple[int, ...]

    # Set if splitfl's own kernels run the model. Otherwise transformers' do.
    architecture: Architecture | None = None

    @property
    def vocab_size(self) -> int:
        return self.weights[self.embedding_table].shape[0] if self.embedding_table else 0

    @property
    def table_width(self) -> int:
        return self.weights[self.embedding_table].shape[1] if self.embedding_table else 0

    @property
    def whole(self) -> Part:
        return Part(True, range(self.blocks), True)

    def held_by(self, part: Part) -> dict[str, Weight]:
        return {name: weight for name, weight in self.weights.items() if part.holds(weight.place, self.blocks)}

    def work(self, part: Part) -> float:
        """The multiplications by weights, for each token in a forward."""
        return sum(weight.work for weight in self.held_by(part).values())


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    init: Init
    decay: bool
    # Whose norm it counts towards when each party clips on its own.
    group: str
    trained: bool = True
    # The forward changes it, as it does a batch norm's statistics.
    buffer: bool = False
    # If any, the only rows of a table that are trained.
    rows: tuple[int, ...] = ()
    # Its learning rate, as a multiple of the job's.
    lr_factor: float = 1.0
    # It is the weight of a linear layer within a block, or of a mixture's experts.
    is_matrix: bool = False

    @property
    def frozen(self) -> bool:
        return not (self.trained or self.buffer)

    @property
    def can_be_quantised(self) -> bool:
        return self.frozen and self.is_matrix


class StoredWeights(Protocol):
    """Starting weights, of which a party reads its own slice."""

    def check(self, name: str, shape: tuple[int, ...]) -> str:
        """Returns the type that `read` gives. Raises `InputError` if the parameter is missing or has another shape."""

    def read(self, name: str) -> np.ndarray: ...


class Pretrained(StoredWeights, Protocol):
    # Its config.json, and the `model` keys that it or the weights settle.
    settings: dict[str, Any]
    stated: dict[str, Any]
    eod_id: int | None
    # Where its settings are, and its tokenizer if it has one.
    folder: Path

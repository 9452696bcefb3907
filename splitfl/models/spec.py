"""The description of a model that engines build from."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from splitfl import seeds
from splitfl.roles import Role

INIT_STD = 0.02


@dataclass(frozen=True)
class Architecture:
    family: str
    # Zero at a backbone that was not told: it has no use for either.
    vocab_size: int
    max_positions: int
    hidden_size: int
    num_layers: int
    num_heads: int
    ffn_hidden_size: int
    activation: str
    dropout: float
    embedding_blocks: int
    head_blocks: int


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    init: Literal["normal", "zeros", "ones"]
    decay: bool
    # Whose norm it counts towards when each party clips on its own.
    group: Role

    def initial(self, name: str, seed: int) -> np.ndarray:
        if self.init == "normal":
            return seeds.generator(seed, "init", name).standard_normal(self.shape, np.float32) * np.float32(INIT_STD)
        return np.full(self.shape, self.init == "ones", np.float32)


class Pretrained(Protocol):
    """Starting weights, of which a party reads its own slice."""

    # The `model` keys that the weights settle.
    stated: dict[str, Any]
    eod_id: int | None

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises `InputError` if the parameter is missing or has another shape."""

    def read(self, name: str) -> np.ndarray: ...

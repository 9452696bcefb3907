"""The description of a model that engines build from."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from splitfl import seeds
from splitfl.roles import Role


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

    def initial(self, name: str, seed: int, hidden_size: int) -> np.ndarray:
        if self.init == "normal":
            # 0.018 at a width of 1280. Narrow models stall at letter frequencies if they start that small.
            deviation = np.float32((2 / (5 * hidden_size)) ** 0.5)
            return seeds.generator(seed, "init", name).standard_normal(self.shape, np.float32) * deviation
        return np.full(self.shape, self.init == "ones", np.float32)


class Pretrained(Protocol):
    """Starting weights, of which a party reads its own slice."""

    # The `model` keys that the weights settle.
    stated: dict[str, Any]
    eod_id: int | None

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises `InputError` if the parameter is missing or has another shape."""

    def read(self, name: str) -> np.ndarray: ...

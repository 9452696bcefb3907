"""Which of an adapter's inputs LoRA's dropout keeps. Each row of a batch has its own draw, on every engine."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splitfl.core import seeds
from splitfl.engines.stage import LanguageStageSpec, MicroBatch, TransformersStageSpec


class LoraDropout(NamedTuple):
    rate: float
    seed: int
    step: int
    # What tells the rows of the adapters' inputs apart: their places in the batch.
    rows: Sequence[object]

    @classmethod
    def of(cls, spec: LanguageStageSpec | TransformersStageSpec, micro: MicroBatch | None) -> "LoraDropout | None":
        """None where nothing is dropped."""
        if not (spec.lora_dropout and micro and micro.training and micro.rows):
            return None
        return cls(spec.lora_dropout, spec.seed, micro.step, micro.rows)

    def keys(self, module: str, shape: Sequence[int]) -> list[tuple[object, ...]]:
        """One for each row of that module's input. An input that does not have the rows first is drawn as a whole."""
        rows = self.rows if shape[0] % len(self.rows) == 0 else self.rows[:1]
        return [(self.seed, "lora dropout", self.step, module, row) for row in rows]

    def keep_mask(self, module: str, shape: Sequence[int]) -> np.ndarray:
        """Padding at a row's end does not change what is kept before it."""
        keys = self.keys(module, shape)
        size = int(np.prod(shape)) // len(keys)
        return np.stack([seeds.keep_mask((size,), self.rate, *key) for key in keys]).reshape(shape)

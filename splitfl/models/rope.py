"""The scaling of rotary positions, for the engines and for a GGUF file."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def factors(speeds: np.ndarray, scaling: Mapping[str, Any]) -> np.ndarray:
    """What linear scaling or Llama 3's multiplies each frequency by."""
    unscaled = np.zeros_like(speeds)
    if scaling["rope_type"] == "llama3":
        # Those that turn often within the original context stay as they are, and the slow ones are scaled in full.
        turns = speeds * scaling["original_max_position_embeddings"] / (2 * np.pi)
        unscaled = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return unscaled + (1 - unscaled) / scaling["factor"]

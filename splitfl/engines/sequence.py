"""What every engine derives from the places of tokens in their documents."""

import numpy as np

from splitfl.models.spec import Architecture


def positions(starts: np.ndarray) -> np.ndarray:
    """Each token's distance from the start of its document."""
    columns = np.arange(starts.shape[1], dtype=np.int32)
    return columns - np.maximum.accumulate(np.where(starts, columns, 0), axis=1)


def continuing(past: int, count: int) -> np.ndarray:
    """The positions of `count` tokens that follow `past` others."""
    return np.arange(past, past + count, dtype=np.int32)[None]


def visible(places: np.ndarray, window: int = 0) -> np.ndarray:
    """(rows, 1, query, key): whether the key is in the query's document and window, and not after it.

    The keys include those of earlier tokens, if the first query is not at the start of its document.
    """
    keys = np.arange(places[0, 0] + places.shape[1], dtype=np.int32)
    distances = keys[places[0, 0] :, None] - keys
    reach = np.minimum(places, window - 1) if window else places
    return ((distances >= 0) & (distances <= reach[:, :, None]))[:, None]


def rotation(places: np.ndarray, model: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines of rotary positions, as (rows, length, head size)."""
    speeds = (model.rope_theta ** -(np.arange(0, model.head_size, 2) / model.head_size)).astype(np.float32)
    if scaling := model.rope_scaling:
        unscaled = np.zeros_like(speeds)
        if scaling["rope_type"] == "llama3":
            # Those that turn often within the original context stay as they are, and the slow ones are scaled in full.
            turns = speeds * scaling["original_max_position_embeddings"] / (2 * np.pi)
            unscaled = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        speeds = (speeds * (unscaled + (1 - unscaled) / scaling["factor"])).astype(np.float32)
    angles = np.arange(places.max() + 1, dtype=np.float32)[:, None] * np.tile(speeds, 2)
    return np.cos(angles)[places], np.sin(angles)[places]

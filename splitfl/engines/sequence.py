"""What every engine derives from document starts."""

import numpy as np


def positions(starts: np.ndarray) -> np.ndarray:
    """Each token's distance from the start of its document."""
    columns = np.arange(starts.shape[1], dtype=np.int32)
    return columns - np.maximum.accumulate(np.where(starts, columns, 0), axis=1)


def visible(starts: np.ndarray) -> np.ndarray:
    """(rows, 1, query, key): whether the key is in the query's document, and not after it."""
    columns = np.arange(starts.shape[1], dtype=np.int32)
    first = columns - positions(starts)
    return ((columns <= columns[:, None]) & (columns >= first[:, :, None]))[:, None]

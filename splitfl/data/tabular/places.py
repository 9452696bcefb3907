"""What the embedding keeps of its rows: for each feature, a row's place among the bins or the categories."""

from collections.abc import Iterable, Iterator

import numpy as np

# A feature that fills less than this share of the rows is held as those rows alone.
_SPARSE_SHARE = 0.1


class Places:
    def __init__(self, features: Iterable[tuple[np.ndarray, float]], rows: int, is_dense: bool) -> None:
        """Each feature gives its rows' places, and that of an empty cell."""
        dense: dict[int, np.ndarray] = {}
        self._sparse: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        empties = []
        for at, (places, empty) in enumerate(features):
            filled = np.flatnonzero(~np.isnan(places) if np.isnan(empty) else places != empty)
            if is_dense or len(filled) >= _SPARSE_SHARE * rows:
                dense[at] = places
            elif len(filled):
                self._sparse[at] = filled, places[filled]
            empties.append(empty)
        self._empties, self._dense_at = np.array(empties, np.float32), list(dense)
        self._dense = np.empty((rows, len(dense)), np.float32)
        for column, at in enumerate(self._dense_at):
            self._dense[:, column] = dense.pop(at)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """(rows, features)."""
        if len(self._dense_at) == len(self._empties):
            return self._dense[rows]
        found = np.tile(self._empties, (len(rows), 1))
        found[:, self._dense_at] = self._dense[rows]
        for at, (filled, places) in self._sparse.items():
            nearest = np.searchsorted(filled, rows).clip(max=len(filled) - 1)
            is_filled = filled[nearest] == rows
            found[is_filled, at] = places[nearest[is_filled]]
        return found

    def buffers(self) -> Iterator[np.ndarray]:
        """For a digest."""
        yield self._dense.ravel()
        for at, (filled, places) in self._sparse.items():
            yield from (np.array([at]), filled, places)

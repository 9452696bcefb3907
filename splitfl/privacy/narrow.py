"""`privacy.narrow`: the first cut carries a few numbers for each example, which are trained to reveal little else."""

import numpy as np

from splitfl.core.tensors import IDS, PIXELS, Tensors, floating

# Of the codes' mean variance. Without it, a decoder with about as many weights as there are rows would fit anything.
_RIDGE = 0.5


def reconstruction_gradient(inputs: Tensors, codes: np.ndarray) -> np.ndarray:
    """With respect to the codes: of the share of the inputs' variance that their best linear decoder rebuilds.

    That share counts once for each row. The decoder is fitted to this micro-batch, so it has no state to keep.
    """
    wanted, given = (array - array.mean(0) for array in (_as_rows(inputs), codes.astype(np.float64)))
    total, energy = np.square(wanted).sum(), np.square(given).sum()
    if not (total and energy):
        return np.zeros_like(codes)
    ridge = _RIDGE / given.shape[1]
    decoder = np.linalg.solve(given.T @ given + ridge * energy * np.eye(given.shape[1]), given.T @ wanted)
    slope = (wanted - given @ decoder) @ decoder.T - ridge * np.square(decoder).sum() * given
    return (2 * len(codes) * slope / total).astype(codes.dtype)


def _as_rows(inputs: Tensors) -> np.ndarray:
    """A text is the set of its tokens."""
    if IDS not in inputs:
        values = inputs[PIXELS] if PIXELS in inputs else np.concatenate(list(floating(inputs).values()), 1)
        return values.reshape(len(values), -1).astype(np.float64)
    distinct, places = np.unique(inputs[IDS], return_inverse=True)
    bags = np.zeros((len(inputs[IDS]), len(distinct)))
    np.put_along_axis(bags, places.reshape(inputs[IDS].shape), 1, 1)
    return bags

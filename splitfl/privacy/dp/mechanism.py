"""The three operations of DP-SGD: Poisson sampling, clipping and Gaussian noise."""

import math

import numpy as np

from splitfl.privacy.secret import Secret

# Keeps a clipped gradient within its norm in spite of rounding.
_SLACK = 1e-6


def sample(secret: Secret, records: int, rate: float) -> np.ndarray:
    """The places of a batch's records. Each is in it with the chance `rate`, whatever the others do."""
    return np.flatnonzero(secret.uniform((records,), "sample") < rate)


def clip_factors(squared_norms: np.ndarray, clip: float) -> np.ndarray:
    """A record whose gradient is not finite adds nothing."""
    is_finite = np.isfinite(squared_norms)
    norms = np.sqrt(np.where(is_finite, squared_norms, 0).clip(min=0))
    return np.where(is_finite, np.minimum(1, clip / (norms + _SLACK * clip)), 0)


def noise(secret: Secret, name: str, shape: tuple[int, ...], deviation: float) -> np.ndarray:
    return secret.normal(shape, "noise", name) * np.float32(deviation)


def own_part(owners_in_sum: int) -> float:
    """Of the noise's deviation. Each owner can subtract its own noise from a sum, so the others' must be enough."""
    return 1 / math.sqrt(max(1, owners_in_sum - 1))

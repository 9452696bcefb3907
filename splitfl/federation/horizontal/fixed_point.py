"""Floating numbers as 32-bit words whose sum, modulo 2^32, stands for the sum of the numbers.

Each block of values has a scale of its own, so that small gradients keep their digits beside large ones. The owners
agree on the scales by first adding up their blocks' largest magnitudes, written out in full as wide integers.
"""

import numpy as np

WORD = np.dtype("<u4")
BLOCK = 512
# A sum has this many bits and a sign, which leaves room for every owner's rounding.
_BITS = 30
# Limbs of 22 bits can be added up for 1,024 owners. Eleven of them reach from 2^-100 to past the largest FP32 number.
_LIMB = 2.0**22
_LIMB_UNITS = 2.0**-100 * _LIMB ** np.arange(11)


def magnitudes(blocks: np.ndarray, factor: float) -> np.ndarray:
    """Of `factor` times `blocks`, which is (blocks, BLOCK) and finite."""
    largest = np.maximum(blocks.max(1), -blocks.min(1)).astype(np.float64) * factor
    return (np.floor(largest[:, None] / _LIMB_UNITS) % _LIMB).astype(WORD).reshape(-1)


def units(summed_magnitudes: np.ndarray) -> np.ndarray:
    """For each block, the value of one step of its words. It is a power of two, so that every owner gets the same."""
    bounds = np.full(len(summed_magnitudes) // len(_LIMB_UNITS), _LIMB_UNITS[0] * 1024)
    for limbs, unit in zip(summed_magnitudes.reshape(-1, len(_LIMB_UNITS)).T, _LIMB_UNITS, strict=True):
        bounds += limbs * unit
    return np.ldexp(1.0, np.frexp(bounds)[1] - _BITS)[:, None]


def encode(blocks: np.ndarray, factor: float, unit: np.ndarray) -> np.ndarray:
    return np.rint(blocks * (factor / unit)).astype("<i4").view(WORD).reshape(-1)


def decode(words: np.ndarray, unit: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return (words.view("<i4").reshape(-1, BLOCK) * unit).astype(np.float32)

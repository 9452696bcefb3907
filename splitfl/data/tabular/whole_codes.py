"""Whether whole numbers are codes, as a department's are, and not amounts. It goes by no label."""

import re

import numpy as np

# With no more values, each has a bin of its own.
_FEW_VALUES = 17
_CODE_WORDS = {"id", "code", "zip", "zipcode", "postcode", "plz", "sku", "naics", "sic", "mcc"}
# This share of the values must be more common than both their neighbours, by more than chance allows.
_UNEVEN_SHARE, _DEVIATIONS, _LEAST_UNEVEN = 0.02, 3.0, 5


def are_codes(name: str, values: np.ndarray, counts: np.ndarray) -> bool:
    """`values` are distinct and in order, and each occurs as often as `counts` says."""
    if len(values) <= _FEW_VALUES or (values % 1).any() or values[1] < 0:
        return False
    if 2 * counts[counts > 1].sum() < counts.sum():
        return False
    if _is_named_as_codes(name):
        return True
    # Amounts heap up at round numbers, and prices at a last digit.
    is_round = values % 5 == 0
    if np.bincount((values % 10).astype(int)).max() > 0.5 * len(values):
        return False
    return _are_uneven(counts[~is_round]) or _are_scattered(values, counts)


def _is_named_as_codes(name: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return bool(words) and words[-1].lower() in _CODE_WORDS


def _are_uneven(counts: np.ndarray) -> bool:
    """An amount is about as common as the next one. A code may be common beside a rare one, and on both sides."""
    middle = counts[1:-1]
    peaks = np.ones(len(middle), bool)
    for side in (counts[:-2], counts[2:]):
        peaks &= (middle > 3 * side) & (middle - side > _DEVIATIONS * np.sqrt(middle + side))
    return bool(peaks.sum() >= max(_LEAST_UNEVEN, _UNEVEN_SHARE * len(counts)))


def _are_scattered(values: np.ndarray, counts: np.ndarray) -> bool:
    """Each is repeated, yet most of the numbers between them never occur, and not for a fixed step's sake."""
    gaps = np.diff(values)
    low, median, high = np.quantile(gaps, [0.25, 0.5, 0.75])
    return bool(np.median(counts) >= 5 and median >= 5 and high > 3 * low)

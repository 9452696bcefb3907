"""A digest of each row's cells, which is the same in every format and for any order of the columns."""

import hashlib
from collections.abc import Iterable

import numpy as np

from splitfl.data.tabular.columns import Column, category


def of_column(name: str, column: Column) -> np.ndarray:
    """What the column adds to each row's digest. An empty cell adds nothing, as a key that is left out does."""
    values, words = column.numbers.copy(), column.is_word
    if words.any() and column.holds_dates(words.astype(int)):
        dates = column.dates
        days = dates.days("dmy" if dates.showing("mdy") is None else "mdy", dates.first_year)
        values[words] = days[words]
    else:
        # Parquet may hold a fraction in single precision.
        fractions = (values != np.rint(values)) & (np.abs(values) < np.finfo(np.float32).max)
        values[fractions] = values[fractions].astype(np.float32)
    found = (values + 0.0).view(np.uint64)
    texts, others = column.texts, np.flatnonzero(words & np.isnan(values))
    found[others] = of_texts(category(texts[code], np.nan) for code in others.tolist())
    found = _mixed(found ^ of_texts([name]))
    found[column.is_blank] = 0
    return found[column.codes]


def of_texts(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "V8").view(np.uint64)


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's last step, after which sums of values are unlikely to be equal."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))

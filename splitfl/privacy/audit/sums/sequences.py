"""DAGER's second stage: a causal model's texts grow a token at a time, while the second block's span holds them."""

import numpy as np

from splitfl.privacy.audit.sums.others import FirstBlocks
from splitfl.privacy.audit.sums.spans import Block, distances

Text = tuple[int, ...]
# The most tokens that are sent through the first block.
_BUDGET = 400_000
# A true input is at a distance of rounding from the span, and a false one at about the median.
_NEAR = 0.05


def grow(first_block: FirstBlocks, second: Block, tokens: np.ndarray, longest: int) -> set[Text]:
    """Every beginning of a text that is found, made of `tokens`."""
    span, found, spent = second.span(), set[Text](), 0
    beginnings = np.empty((1, 0), np.int32)
    while len(beginnings) and beginnings.shape[1] < longest:
        tried = np.column_stack([np.repeat(beginnings, len(tokens), 0), np.tile(tokens, len(beginnings))])
        spent += tried.size
        if spent > _BUDGET:
            break
        apart = distances(first_block.states(tried, -1), span)
        nearest = np.argsort(apart)[: len(span)]
        beginnings = tried[nearest[apart[nearest] < _NEAR * np.median(apart)]]
        found.update(map(tuple, beginnings.tolist()))
    return found

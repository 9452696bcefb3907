"""The attacks on weights that have a row for each token or class: the rows that were used stand out.

After Melis et al. (2019), and FILM (Gupta et al., 2022).
"""

from collections.abc import Iterator

import numpy as np

from splitfl.privacy.audit import scoring

# A row counts as zero below this share of the longest, which leaves room for rounding.
_ZERO = 1e-7
_SAMPLED_ROWS = 8192


def looked_up(gradient: np.ndarray) -> np.ndarray:
    """The rows that are not zero, from the longest down."""
    lengths = np.linalg.norm(gradient, axis=1)
    order = np.argsort(-lengths, kind="stable")
    return order[lengths[order] > _ZERO * lengths.max()]


def scored(gradient: np.ndarray) -> Iterator[np.ndarray]:
    """Rankings of the rows of a table that scores the tokens, where the softmax leaves no row at zero.

    The row of a token that did not occur is a mean of the last hidden states. That of a label points the other way.
    """
    yield looked_up(gradient)
    directions = scoring.unit(gradient)
    yield np.argsort(directions @ directions.mean(0), kind="stable")
    sample = directions[:: -(-len(directions) // _SAMPLED_ROWS)]
    yield np.argsort(-np.linalg.norm(directions @ scoring.whitening(sample), axis=1), kind="stable")


def classes(gradient: np.ndarray) -> np.ndarray:
    """From the gradient of a classifier's bias, which is negative where a class occurred more than was predicted."""
    return np.argsort(gradient, kind="stable")

"""The rows that a table's next evaluation goes through, and the variants of each that explain it."""

from typing import NamedTuple

import numpy as np


class Variants(NamedTuple):
    """A row is followed by that many `copies`. In each, one block of some owner's columns is blank."""

    copies: int = 0
    # The number, among the copies, of the one in which this party's first block is blank.
    first: int = 0
    # At the head: what each block is called.
    names: tuple[str, ...] = ()

    def blank_blocks(self, positions: np.ndarray) -> np.ndarray:
        """For each position in an evaluation: which of this party's blocks, if there is one of that number."""
        return positions % (1 + self.copies) - 1 - self.first


class Blocks(NamedTuple):
    """What an owner's columns are explained as."""

    names: list[str]
    # The block of each of a row's places.
    of_places: np.ndarray
    # Whether the last block is a partner's columns that it does not show.
    hides_last: bool = False

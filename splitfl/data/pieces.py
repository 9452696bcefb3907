"""What each of a custom model's files or folders holds."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.tensors import Tensors
from splitfl.data import archives
from splitfl.data.vision import copies, images


class Piece(NamedTuple):
    """One file or folder."""

    path: Path
    # Those for this party.
    arrays: dict[str, Any]
    ids: list[str]
    # The names of all that it holds, for either party.
    inputs: Sequence[str]
    labels: Sequence[str]
    classes: tuple[str, ...] = ()
    # The file gives the ids, as opposed to their being the rows' numbers.
    named: bool = False
    # Of a folder.
    images: Sequence[Path] = ()

    def input_arrays(self) -> Tensors:
        """Of a .npz file. The head reads them when it needs them, and does not keep them."""
        if self.inputs[0] in self.arrays:
            return self.arrays
        return archives.checked(self.path, archives.read(self.path, lambda _: self.inputs).arrays, len(self.ids))


@dataclass(frozen=True)
class Pieces:
    # Those that hold rows for this party.
    pieces: list[Piece]
    everything: list[Piece]

    def __len__(self) -> int:
        return sum(len(piece.ids) for piece in self.pieces)

    @property
    def ids(self) -> list[str]:
        return [id_ for piece in self.pieces for id_ in piece.ids]

    @property
    def with_inputs(self) -> list[Piece]:
        return [piece for piece in self.everything if piece.inputs and piece.ids]

    @property
    def has_inputs(self) -> bool:
        """For all its rows, and in their order. Empty image files only stand for their names."""
        if any(piece.images and not piece.images[0].stat().st_size for piece in self.with_inputs):
            return False
        return [id_ for piece in self.with_inputs for id_ in piece.ids] == self.ids

    @property
    def has_labels(self) -> bool:
        return any(piece.labels for piece in self.everything)

    def shown_inputs(self, rows: np.ndarray) -> dict[int, list[str]]:
        """By row: the lines that `splitfl data` prints, if the inputs are at hand."""
        shown, first = dict[int, list[str]](), 0
        for piece in self.with_inputs if self.has_inputs else ():
            own = rows[(first <= rows) & (rows < first + len(piece.ids))].tolist()
            if piece.images:
                paths = {row: piece.images[row - first] for row in own}
                shown |= {row: [f"{path} ({images.header_of(path)})"] for row, path in paths.items()}
            elif own:
                arrays = piece.input_arrays()
                shown |= {row: shown_row(arrays, row - first) for row in own}
            first += len(piece.ids)
        return shown


def shown_row(arrays: Tensors, row: int) -> list[str]:
    return [
        f"{name} {list(array.shape[1:])}: {np.array2string(array[row].ravel(), threshold=8)}"
        for name, array in arrays.items()
    ]


def rows_by_content(contents: Mapping[str, Pieces], whole: bool = False) -> dict[str, list[Hashable]]:
    """By key: each row's inputs and its id, in short. Ids count only if all rows have them, and images' names never."""
    pieces = [piece for own in contents.values() for piece in own.with_inputs]
    same_bytes = copies.identities((path for piece in pieces for path in piece.images), whole)
    have_ids = all(piece.named for piece in pieces)

    def rows_of(piece: Piece) -> Sequence[Hashable]:
        if piece.images:
            return [same_bytes[path] for path in piece.images]
        digests = archives.row_digests(piece.input_arrays())
        return list(zip(piece.ids, digests, strict=True)) if have_ids else digests

    return {key: [row for piece in own.with_inputs for row in rows_of(piece)] for key, own in contents.items()}

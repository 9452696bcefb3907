"""Parties of several owners that add up tensors, or pass bytes, through a relay that can read none of it."""

import functools
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import Tensors
from splitfl.federation.horizontal import fixed_point, relay
from splitfl.federation.horizontal.fixed_point import BLOCK, WORD
from splitfl.federation.horizontal.masks import Masks
from splitfl.job.names import SCHEDULER
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.signatures import Signer

# What one member may hand to all: a key with its certificates, or a list of tensors.
MAX_NOTE_BYTES = 1 << 20
_PIECE_BLOCKS = relay.PIECE_WORDS // BLOCK

_Sums = Callable[[Iterable[np.ndarray]], Iterator[np.ndarray]]


class SecureGroup:
    """It lasts for one quorum. Every member makes the same calls in the same order."""

    def __init__(self, mailbox: Mailbox, members: Sequence[str], signer: Signer) -> None:
        self._mailbox, self.members = mailbox, members
        in_the_open = functools.partial(self._all_gather, functools.partial(relay.sums, mailbox))
        self._masks = Masks(members, mailbox.name, mailbox.quorum_id, signer, in_the_open)

    def add_up(
        self,
        tensors: Tensors,
        shapes: dict[str, tuple[int, ...]],
        factor: float,
        reader: str | None = None,
        bound: float | None = None,
    ) -> Tensors:
        """The sum of each member's `tensors` times its `factor`. A tensor that no member has is left out.

        All of `shapes` is sent in full, so that the traffic does not show which rows of a table a member has touched.
        With a `reader`, that member alone gets the sum. It adds a one-time pad to its share, and takes it off again.
        With a `bound` on this member's values, the scales follow from that, and tell nothing of the values themselves.
        """
        sizes = [int(np.prod(shape)) for shape in shapes.values()]
        starts = list(itertools.accumulate((-(-size // BLOCK) * BLOCK for size in sizes), initial=0))
        values = np.zeros(starts[-1], np.float32)
        views = {
            name: values[start : start + size].reshape(shapes[name])
            for name, start, size in zip(shapes, starts, sizes, strict=False)
        }
        for name, array in tensors.items():
            views[name][...] = array
        blocks, present = values.reshape(-1, BLOCK), np.array([name in tensors for name in shapes], WORD)
        extremes = blocks if bound is None else np.full((len(blocks), 1), bound)
        opening = _whole(self._sums, np.concatenate([present, fixed_point.magnitudes(extremes, factor)]))
        units = fixed_point.units(opening[len(shapes) :])
        parts = list(zip(relay.pieces_of(blocks, _PIECE_BLOCKS), relay.pieces_of(units, _PIECE_BLOCKS), strict=True))
        is_reader = reader == self._mailbox.name
        pads = [
            np.frombuffer(secrets.token_bytes(part.nbytes), WORD) if is_reader else WORD.type(0) for part, _ in parts
        ]
        totals = self._sums(
            fixed_point.encode(part, factor, unit) + pad for (part, unit), pad in zip(parts, pads, strict=True)
        )
        for (part, unit), pad, total in zip(parts, pads, totals, strict=True):
            part[...] = fixed_point.decode(total - pad, unit)
        if reader and not is_reader:
            return {}
        return {name: views[name] for name, holders in zip(shapes, opening, strict=False) if holders}

    def add_words(self, words: np.ndarray) -> np.ndarray:
        """Modulo 2^32."""
        return _whole(self._sums, words)

    def all_gather(self, note: bytes) -> list[bytes]:
        return self._all_gather(self._sums, note)

    def broadcast(self, data: bytes, size: int) -> bytes:
        """One member gives its `size` bytes, and the others none."""
        return _overlaid(self._sums, data, 0, size)

    def _sums(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        def hidden(piece: np.ndarray) -> np.ndarray:
            with self._mailbox.stopwatch.span("codec", "mask"):
                return self._masks.hide(piece)

        return map(self._masks.reveal, relay.sums(self._mailbox, map(hidden, pieces)))

    def _all_gather(self, sums: _Sums, note: bytes) -> list[bytes]:
        index = self.members.index(self._mailbox.name)
        sizes = _whole(sums, (np.arange(len(self.members)) == index).astype(WORD) * np.uint32(len(note)))
        if sizes.max() > MAX_NOTE_BYTES or sizes[index] != len(note):
            raise ProtocolError(SCHEDULER, "a sum that cannot be right")
        edges = list(itertools.accumulate(sizes.tolist(), initial=0))
        joined = _overlaid(sums, note, edges[index], edges[-1])
        return [joined[start:stop] for start, stop in itertools.pairwise(edges)]


def _overlaid(sums: _Sums, data: bytes, start: int, size: int) -> bytes:
    """Each member puts its bytes in a place of its own among zeros, so that the sum holds them all."""
    own = np.zeros(-(-size // WORD.itemsize), WORD)
    own.view(np.uint8)[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return _whole(sums, own).tobytes()[:size]


def _whole(sums: _Sums, words: np.ndarray) -> np.ndarray:
    return np.concatenate([words[:0], *sums(relay.pieces_of(words))])

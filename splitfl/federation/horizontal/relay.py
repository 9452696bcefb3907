"""Adding up words through the scheduler. Each member sends it a piece, and it sends their sum back to all."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from splitfl.core.errors import ProtocolError
from splitfl.federation.horizontal.fixed_point import WORD
from splitfl.job.names import SCHEDULER
from splitfl.transport.mailbox import Mailbox

PIECE_WORDS = 1 << 15
# Pieces that a member sends ahead, so that its link carries both ways at once.
_WINDOW = 64


def add_up(mailbox: Mailbox, members: Sequence[str]) -> None:
    """The scheduler's part, for one piece."""
    total = _words(mailbox.receive(members[0], "share", 0), None, members[0]).copy()
    for name in members[1:]:
        total += _words(mailbox.receive(name, "share", 0), len(total), name)
    data = total.tobytes()
    for name in members:
        mailbox.send(name, share=data)


def sums(mailbox: Mailbox, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """A member's part: for each of its pieces, the sum of all the members'."""
    lengths = deque[int]()

    def receive() -> np.ndarray:
        data = mailbox.receive(SCHEDULER, "share", 0)
        mailbox.received_bytes[SCHEDULER] = mailbox.received_bytes.get(SCHEDULER, 0) + len(data)
        return _words(data, lengths.popleft(), SCHEDULER)

    for piece in pieces:
        mailbox.send(SCHEDULER, share=piece.tobytes())
        lengths.append(len(piece))
        if len(lengths) == _WINDOW:
            yield receive()
    while lengths:
        yield receive()


def pieces_of(array: np.ndarray, size: int = PIECE_WORDS) -> Iterator[np.ndarray]:
    return (array[start : start + size] for start in range(0, len(array), size))


def _words(data: bytes, expected: int | None, peer: str) -> np.ndarray:
    if len(data) % WORD.itemsize or expected not in (None, len(data) // WORD.itemsize):
        raise ProtocolError(
            peer, f"a share of {len(data):,} bytes, which does not fit the others'; do all run the same model?"
        )
    return np.frombuffer(data, WORD)

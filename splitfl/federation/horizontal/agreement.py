"""Owners with the same columns agree on their preprocessing, in each quorum, by secure sums."""

import hashlib
import itertools
import json
from collections.abc import Collection

import numpy as np

from splitfl.core.errors import InputError, ProtocolError
from splitfl.federation.horizontal.secure_group import SecureGroup
from splitfl.job.names import SCHEDULER
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.tasks.tabular import TabularTask
from splitfl.transport.signatures import Signer

# Limbs of 22 bits can be added up for 256 owners, with a sign. Seven of them reach from 2^-44 to 2^110.
_LIMB_UNITS = 2.0 ** np.arange(88, -45, -22)
# A text's bytes go three to a word, so that their sums cannot overflow. It ends with this many bytes of its hash.
_BYTES_A_WORD, _CHECK_BYTES = 3, 9
_CELLS_A_TEXT, _MAX_ATTEMPTS, _MAX_WORDS, _MAX_STATE_BYTES = 2, 100, 1 << 26, 1 << 28


class SecurePool:
    def __init__(self, group: SecureGroup) -> None:
        self._group = group

    def total(self, numbers: np.ndarray) -> np.ndarray:
        rest, limbs = np.clip(np.ravel(numbers).astype(np.float64), -(2.0**109), 2.0**109), []
        for unit in _LIMB_UNITS:
            limbs.append(np.trunc(rest / unit))
            rest -= limbs[-1] * unit
        sums = self._group.add_words(np.concatenate(limbs).astype("<i4").view("<u4")).view("<i4")
        return (sums.reshape(len(limbs), -1) * _LIMB_UNITS[:, None]).sum(0).reshape(np.shape(numbers))

    def union(self, texts: Collection[str]) -> list[str]:
        """Each owner adds its texts into a table, at cells that their hashes choose.

        A cell that holds one text, from however many owners, can be read. The others are tried again at other cells.
        """
        found: set[str] = set()
        for attempt in range(_MAX_ATTEMPTS):
            left = [text.encode() for text in set(texts) - found]
            lengths = np.bincount([(len(text) + _CHECK_BYTES).bit_length() for text in left], minlength=32)
            lengths = self.total(lengths)
            if not lengths.any():
                return sorted(found)
            width = -(-(1 << int(np.flatnonzero(lengths)[-1])) // _BYTES_A_WORD)
            cells = _CELLS_A_TEXT * int(lengths.sum())
            if not 0 < cells * width <= _MAX_WORDS:
                raise InputError("the owners have too many categories to agree on; leave such columns out", public=True)
            table = np.zeros((cells, 1 + width), "<u4")
            for text in left:
                table[int.from_bytes(_check(b"%d %s" % (attempt, text))) % cells] += _as_cell(text, width)
            sums = self._group.add_words(table.ravel()).reshape(table.shape)
            found |= {one for one in map(_text_in, sums[sums[:, 0] > 0]) if one is not None}
        raise ProtocolError(SCHEDULER, "sums that cannot be right")


class Agreement(PartyExtension):
    builds_stage = True

    def __init__(self, worker: Worker) -> None:
        task = worker.task
        assert isinstance(task, TabularTask)
        self._worker, self._task, self._is_built = worker, task, False
        self._signer = Signer(task.config, task.party.name)

    def before_load(self) -> None:
        mailbox = self._worker.mailbox
        self._group = SecureGroup(mailbox, mailbox.topology.copies_of(self._task.party.module), self._signer)
        self._task.agree(SecurePool(self._group), self._earlier_agreement())
        if not self._is_built:
            self._worker.build()
            self._is_built = True

    def total(self, numbers: np.ndarray) -> np.ndarray:
        return SecurePool(self._group).total(numbers)

    def _earlier_agreement(self) -> dict[str, str] | None:
        """An owner that comes later takes it from the first that has it."""
        group, dataset = self._group, self._task.dataset
        assert dataset
        own = json.dumps(dataset.kept_data_state()).encode() if dataset.is_agreed else b""
        notes = group.all_gather(len(own).to_bytes(4))
        sizes = [int.from_bytes(note) for note in notes]
        if all(sizes) or not any(sizes):
            return None
        donor, size = next(itertools.compress(zip(group.members, sizes, strict=True), sizes))
        try:
            if size > _MAX_STATE_BYTES:
                raise ValueError
            return dict(json.loads(group.broadcast(own if donor == self._task.party.name else b"", size)))
        except (ValueError, TypeError, RecursionError):
            raise ProtocolError(donor, "no preprocessing") from None


def _check(text: bytes) -> bytes:
    return hashlib.sha256(text).digest()[:_CHECK_BYTES]


def _as_cell(text: bytes, width: int) -> np.ndarray:
    """A count of 1, and then the text's hash, the text, a mark for its end, and zeros."""
    data = (_check(text) + text + b"\1").ljust(width * _BYTES_A_WORD, b"\0")
    words = [int.from_bytes(data[start : start + _BYTES_A_WORD]) for start in range(0, len(data), _BYTES_A_WORD)]
    return np.array([1, *words], "<u4")


def _text_in(cell: np.ndarray) -> str | None:
    """None if different texts have been added up in it."""
    words = (cell[1:] // cell[0]).tolist()
    data = b"".join((word % 256**_BYTES_A_WORD).to_bytes(_BYTES_A_WORD) for word in words).rstrip(b"\0")
    text = data[_CHECK_BYTES:-1]
    return text.decode(errors="replace") if data[:_CHECK_BYTES] == _check(text) else None

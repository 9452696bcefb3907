"""Keeps what is held out away from training, in a stream: documents and rows are known by short digests."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from splitfl.data.sampler import is_held_out, is_held_out_by_content
from splitfl.data.text.messages import plain_content
from splitfl.data.text.records import Chat, Pair
from splitfl.data.text.tool_calls import CallForm

_DIGEST_BYTES = 10


class Digests:
    """A set that takes about a tenth of the memory of Python's. A digest's first two bytes choose its bucket."""

    def __init__(self) -> None:
        self._buckets: dict[bytes, bytearray] = defaultdict(bytearray)

    def add(self, digest: bytes) -> None:
        if digest not in self:
            self._buckets[digest[:2]] += digest[2:]

    def __contains__(self, digest: bytes) -> bool:
        return digest[2:] in self._buckets.get(digest[:2], b"")


class Split:
    """Holds out a fraction of the distinct items. A copy goes where its first went."""

    def __init__(self, fraction: float, by_content: bool = False) -> None:
        """`by_content`, the first item is held out, and no other depends on the rest."""
        self._fraction, self._by_content, self._distinct = fraction, by_content, itertools.count()
        self._trained, self._held = Digests(), Digests()

    def holds_out(self, digest: bytes | None) -> bool:
        """An item without a digest is like no other."""
        if digest and digest in self._trained:
            return False
        if digest and digest in self._held:
            return True
        place = next(self._distinct)
        if self._by_content:
            is_held = place == 0 or is_held_out_by_content(digest, self._fraction)
        else:
            is_held = is_held_out(place, self._fraction)
        if digest:
            (self._held if is_held else self._trained).add(digest)
        return is_held


def digest_of(content: str | Pair | Chat) -> bytes | None:
    """The same for the same example, in whatever shape and format. A blank text has none.

    It covers the answers too: another answer to the same prompt, or a chat that only opens alike, is another example.
    """
    if isinstance(content, str):
        return digest_of_text([content])
    if isinstance(content, Pair):
        return digest_of_text([content.prompt, content.completion])
    chat = CallForm({}).applied_to(content)
    turns = []
    for message in chat.messages:
        text, calls = plain_content(message), message.get("tool_calls") or []
        functions = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
        turns.append([message["role"], text.strip() if isinstance(text, str) else text, functions])
    return _digest(json.dumps([turns, chat.keywords], sort_keys=True, default=str).encode())


def digest_of_text(parts: Iterable[str]) -> bytes | None:
    """Of the text that they make up, without the white space at its ends."""
    found, whole = None, hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for part in parts:
        text = part if found else part.lstrip()
        words = text.rstrip()
        if words:
            whole.update(words.encode())
            found = whole.digest()
        whole.update(text[len(words) :].encode())
    return found


def digests_of_rows(rows: np.ndarray) -> list[bytes]:
    return [_digest(row.tobytes()) for row in rows]


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()

"""The masks that hide a member's share from everyone, and the sum from the relay.

Two neighbours derive a mask from a secret of theirs. One adds it and the other subtracts it, so it cancels in the sum
(Bonawitz et al., 2017). The first member also adds a mask whose key it gives to the others, who take it off the sum.

Every key is new in each quorum, and each mask is the next stretch of an AES-CTR stream. So none is used twice, also
when a step is replayed.
"""

import json
import secrets
from collections.abc import Callable, Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes, keywrap
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from splitfl.core.errors import ProtocolError
from splitfl.federation.horizontal.fixed_point import WORD
from splitfl.job.names import SCHEDULER
from splitfl.transport.signatures import Signer

# The members stand in a ring, and each has at most this many neighbours, so its work does not grow with the ring.
MAX_NEIGHBOURS = 8
_KEY_BYTES, _WRAPPED_BYTES = 32, 40

# Gives each member's bytes to all of them, in their order.
AllGather = Callable[[bytes], list[bytes]]


def neighbours(index: int, count: int) -> list[int]:
    reach = MAX_NEIGHBOURS // 2
    return sorted({(index + offset) % count for offset in range(-reach, reach + 1)} - {index})


class Masks:
    def __init__(self, members: Sequence[str], name: str, quorum_id: int, signer: Signer, gather: AllGather) -> None:
        """Agrees on the keys. All the members do so together."""
        index, own = members.index(name), X25519PrivateKey.generate()
        context = json.dumps(["splitfl secure aggregation", quorum_id, members]).encode()
        public = own.public_key().public_bytes_raw()
        offers = gather(public + signer.sign(context + public))

        def shared_with(other: int, purpose: bytes) -> bytes:
            theirs, signature = offers[other][:_KEY_BYTES], offers[other][_KEY_BYTES:]
            signer.verify(members[other], context + theirs, signature)
            try:
                secret = own.exchange(X25519PublicKey.from_public_bytes(theirs))
            except ValueError:
                raise ProtocolError(members[other], "a key that is none") from None
            return HKDF(hashes.SHA256(), _KEY_BYTES, None, context + purpose).derive(secret)

        self._pairwise = [
            (Stream(shared_with(other, b"mask")), other > index) for other in neighbours(index, len(members))
        ]
        if index == 0:
            key = secrets.token_bytes(_KEY_BYTES)
            gather(b"".join(keywrap.aes_key_wrap(shared_with(other, b"wrap"), key) for other in range(1, len(members))))
            self._pairwise.append((Stream(key), True))
        else:
            wrapping_key = shared_with(0, b"wrap")
            wrapped = gather(b"")[0][(index - 1) * _WRAPPED_BYTES : index * _WRAPPED_BYTES]
            try:
                key = keywrap.aes_key_unwrap(wrapping_key, wrapped)
            except keywrap.InvalidUnwrap:
                raise ProtocolError(SCHEDULER, f"a key that the {members[0]} did not write") from None
        self._on_the_sum = Stream(key)

    def hide(self, share: np.ndarray) -> np.ndarray:
        hidden = share.copy()
        for stream, adds in self._pairwise:
            (np.add if adds else np.subtract)(hidden, stream.take(len(share)), out=hidden)
        return hidden

    def reveal(self, total: np.ndarray) -> np.ndarray:
        """Sums must come in the order of their shares."""
        return total - self._on_the_sum.take(len(total))


class Stream:
    def __init__(self, key: bytes) -> None:
        self._encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def take(self, words: int) -> np.ndarray:
        return np.frombuffer(self._encryptor.update(bytes(words * WORD.itemsize)), WORD)

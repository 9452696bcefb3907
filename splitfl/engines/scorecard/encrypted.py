"""The product of one site's matrix and another site's vector, in which neither learns the other's part.

The arithmetic is exact, modulo `MODULUS`, in Microsoft SEAL's BFV scheme with its parameters for 128 bits of security.
A ciphertext's slots are a tile of the matrix. The vector's owner repeats a stretch of it in each of the tile's rows,
and in the end adds up each row of what comes back. So no rotation is needed, and no key but the public one is sent.

What comes back shows only those sums. Random numbers that add up to 0 hide each row's terms. A fresh encryption makes
the ciphertext random, and switching it to the smallest modulus rounds away the noise, which could betray the matrix.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tenseal import sealapi

from splitfl.core.errors import ProtocolError, full_disk_as_error
from splitfl.privacy.secret import Secret
from splitfl.transport.wire import splitfl_pb2 as pb

_SLOTS = 8192
# The noise of a product stays under 2^70, and the switch divides it by 2^120. The last prime serves only the keys.
_PRIME_BITS = [60, 60, 60, 38]
_PLAIN_MODULUS = sealapi.PlainModulus.Batching(_SLOTS, 50)
MODULUS: int = _PLAIN_MODULUS.value()
# To send a ciphertext costs about as much as this many tiles' products.
_TILES_A_CIPHERTEXT = 5

# Gives those rows of a matrix of whole numbers.
Rows = Callable[[slice], np.ndarray]


class KeyHolder:
    """The vector's owner. Its keys last no longer than its process."""

    def __init__(self) -> None:
        keys, public_key = sealapi.KeyGenerator(_context()), sealapi.PublicKey()
        keys.create_public_key(public_key)
        self.public_key = _saved(public_key)
        self._encryptor = sealapi.Encryptor(_context(), keys.secret_key())
        self._decryptor = sealapi.Decryptor(_context(), keys.secret_key())

    def encrypt(self, vector: np.ndarray, rows: int) -> pb.Ciphertexts:
        """For matrices of about that many rows."""
        width = _tile_width(rows, len(vector))
        stretches = np.pad(vector, (0, -len(vector) % width)).reshape(-1, width)
        plain = (_encoded(np.tile(stretch, _SLOTS // width)) for stretch in stretches)
        parts = [_saved(self._encryptor.encrypt_symmetric(one)) for one in plain]
        return pb.Ciphertexts(length=len(vector), tile_width=width, parts=parts)

    def decrypt(self, product: pb.Ciphertexts, rows: int, peer: str) -> np.ndarray:
        """From 0 up to the modulus."""
        if not _is_width(product.tile_width) or len(product.parts) != -(-rows * product.tile_width // _SLOTS):
            raise ProtocolError(peer, "a product of another size than was asked for")
        sums = [np.empty(0, np.uint64)]
        for part in product.parts:
            plain = sealapi.Plaintext()
            self._decryptor.decrypt(_loaded(sealapi.Ciphertext(), part, peer), plain)
            slots = np.array(_encoder().decode_uint64(plain), np.uint64)
            sums.append(slots.reshape(-1, product.tile_width).sum(1) % np.uint64(MODULUS))
        return np.concatenate(sums)[:rows].astype(np.int64)


class EncryptedVector:
    """At the matrix's owner."""

    def __init__(self, public_key: "PublicKey", sent: pb.Ciphertexts, length: int, peer: str) -> None:
        self._key, self._width = public_key, sent.tile_width
        if sent.length != length or not _is_width(self._width) or len(sent.parts) != -(-length // self._width):
            raise ProtocolError(peer, "a vector of another size than this party's")
        self._stretches = [_loaded(sealapi.Ciphertext(), part, peer) for part in sent.parts]
        for stretch in self._stretches:
            if stretch.parms_id() != _context().first_parms_id() or stretch.is_ntt_form():
                raise ProtocolError(peer, "a ciphertext that is not a fresh one")
            _evaluator().transform_to_ntt_inplace(stretch)

    def multiplied(self, matrix: Rows, offsets: np.ndarray) -> pb.Ciphertexts:
        """The matrix times the vector, plus `offsets`, which have one number for each of its rows."""
        height, parts = _SLOTS // self._width, []
        for start in range(0, len(offsets), height):
            rows = slice(start, min(start + height, len(offsets)))
            total = self._key.encrypt(self._masks(offsets[rows]))
            if (product := self._product(matrix(rows))) is not None:
                _evaluator().add_inplace(total, product)
            _evaluator().mod_switch_to_inplace(total, _context().last_parms_id())
            parts.append(_saved(total))
        return pb.Ciphertexts(length=len(offsets), tile_width=self._width, parts=parts)

    def _masks(self, offsets: np.ndarray) -> np.ndarray:
        """Random, but for each row's sum."""
        masks = Secret().integers((_SLOTS // self._width, self._width), MODULUS)
        masks[:, 0] = -(masks[:, 1:].sum(1) % MODULUS)
        masks[: len(offsets), 0] += offsets % MODULUS
        return masks.ravel()

    def _product(self, band: np.ndarray) -> Any:
        evaluator, width, total = _evaluator(), self._width, None
        for number, stretch in enumerate(self._stretches):
            own = band[:, number * width : (number + 1) * width]
            if not own.any():  # SEAL refuses to multiply by 0.
                continue
            tile = np.zeros((_SLOTS // width, width), np.int64)
            tile[: len(own), : own.shape[1]] = own
            plain, term = _encoded(tile.ravel()), sealapi.Ciphertext()
            evaluator.transform_to_ntt_inplace(plain, _context().first_parms_id())
            evaluator.multiply_plain(stretch, plain, term)
            if total is None:
                total = term
            else:
                evaluator.add_inplace(total, term)
        if total is not None:
            evaluator.transform_from_ntt_inplace(total)
        return total


class PublicKey:
    def __init__(self, data: bytes, peer: str) -> None:
        self._encryptor = sealapi.Encryptor(_context(), _loaded(sealapi.PublicKey(), data, peer))

    def encrypt(self, slots: np.ndarray) -> Any:
        found = sealapi.Ciphertext()
        self._encryptor.encrypt(_encoded(slots), found)
        return found


def signed(residues: np.ndarray) -> np.ndarray:
    """The whole numbers nearest to 0 that have them."""
    return (residues + MODULUS // 2) % MODULUS - MODULUS // 2


def _tile_width(rows: int, columns: int) -> int:
    def cost(width: int) -> int:
        stretches, bands = -(-columns // width), -(-rows * width // _SLOTS)
        return stretches * bands + _TILES_A_CIPHERTEXT * (stretches + bands)

    return min((1 << power for power in range(_SLOTS.bit_length())), key=cost)


def _is_width(width: int) -> bool:
    return width > 0 and _SLOTS % width == 0


@functools.cache
def _context() -> Any:
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.BFV)
    parameters.set_poly_modulus_degree(_SLOTS)
    parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(_SLOTS, _PRIME_BITS))
    parameters.set_plain_modulus(_PLAIN_MODULUS)
    return sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)


@functools.cache
def _encoder() -> Any:
    return sealapi.BatchEncoder(_context())


@functools.cache
def _evaluator() -> Any:
    return sealapi.Evaluator(_context())


def _encoded(slots: np.ndarray) -> Any:
    plain = sealapi.Plaintext()
    _encoder().encode((slots % MODULUS).tolist(), plain)
    return plain


def _saved(value: Any) -> bytes:
    """SEAL's Python binding serialises only to a file. No secret key is ever among what it is given."""
    with full_disk_as_error(), tempfile.NamedTemporaryFile() as file:
        value.save(file.name)
        return Path(file.name).read_bytes()


def _loaded(target: Any, data: bytes, peer: str) -> Any:
    with full_disk_as_error(), tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        try:
            target.load(_context(), file.name)
        except (RuntimeError, ValueError):
            raise ProtocolError(peer, "bytes that are no ciphertext or key") from None
    return target

"""A partner's matrix times the labels' owner's encrypted vector."""

import numpy as np
import pytest

from splitfl.core.errors import ProtocolError
from splitfl.engines.scorecard import encrypted
from splitfl.engines.scorecard.encrypted import MODULUS, EncryptedVector, KeyHolder, PublicKey


@pytest.fixture(scope="module")
def keys():
    return KeyHolder()


def multiplied(keys, matrix, vector, offsets):
    sent = EncryptedVector(PublicKey(keys.public_key, "bank"), keys.encrypt(vector, len(matrix)), len(vector), "bank")
    return sent.multiplied(matrix.__getitem__, offsets)


@pytest.mark.parametrize("shape", [(1, 1), (3, 9000), (700, 37), (9000, 2)])
def test_the_product_is_exact(keys, shape):
    rng = np.random.default_rng(0)
    matrix, vector, offsets = (rng.integers(-MODULUS, MODULUS, size) for size in (shape, shape[1], shape[0]))
    matrix[:, : shape[1] // 2] = 0
    expected = (matrix.astype(object) @ vector.astype(object) + offsets) % MODULUS
    assert keys.decrypt(multiplied(keys, matrix, vector, offsets), shape[0], "insurer").tolist() == expected.tolist()


def test_neither_the_terms_of_a_sum_nor_the_noise_show_the_matrix(keys):
    """An unswitched product by a full matrix would have some 50 bits more noise than one by zeros."""
    budgets = []
    for matrix in (np.zeros((4, 2048), int), np.random.default_rng(0).integers(0, 2, (4, 2048))):
        (part, *_) = multiplied(keys, matrix, np.ones(2048, int), np.zeros(4, int)).parts
        product, plain = encrypted._loaded(encrypted.sealapi.Ciphertext(), part, ""), encrypted.sealapi.Plaintext()
        keys._decryptor.decrypt(product, plain)
        slots = np.array(encrypted._encoder().decode_uint64(plain)) / MODULUS
        assert np.histogram(slots, 4, (0, 1))[0] == pytest.approx([2048] * 4, rel=0.15)
        budgets.append(keys._decryptor.invariant_noise_budget(product))
    assert min(budgets) > 0 and max(budgets) - min(budgets) <= 1


def test_what_is_no_vector_of_the_right_size_is_the_peers_fault(keys):
    key, sent = PublicKey(keys.public_key, "bank"), keys.encrypt(np.arange(5), 1)
    with pytest.raises(ProtocolError, match="a vector of another size"):
        EncryptedVector(key, sent, 6, "bank")
    with pytest.raises(ProtocolError, match="a product of another size"):
        keys.decrypt(sent, 10**6, "insurer")
    sent.parts[0] = sent.parts[0][:1000]
    with pytest.raises(ProtocolError, match="no ciphertext or key"):
        EncryptedVector(key, sent, 5, "bank")

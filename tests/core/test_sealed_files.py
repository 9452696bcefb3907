"""The files of an attested service."""

import os
import shutil
import tracemalloc

import numpy as np
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from safetensors.numpy import load

from splitfl.core import files, sealing, vault
from splitfl.core.sealing import CHUNK_BYTES
from splitfl.core.tensor_file import read_tensors, write_tensors
from splitfl.core.tensors import Lazy

KEY = bytes(range(32))
STORED = CHUNK_BYTES + 16


def seal(path, data, name="name"):
    with path.open("wb") as file:
        writer = sealing.Writer(file, KEY, name)
        writer.write(data[:7]), writer.write(data[7:]), writer.finish()
    return path


def opened(path, key=KEY, name="name"):
    with sealing.read(path, key, name) as file:
        return file.read()


@pytest.fixture
def mounted(tmp_path):
    one = vault.Vault(tmp_path / "memory" / "backbone", tmp_path / "disk", KEY.hex())
    one.restore(), vault.mount(one)
    yield one
    vault.unmount(tmp_path)


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES])
def test_a_sealed_file_reads_back_from_any_place(tmp_path, size):
    path = seal(tmp_path / "file", data := os.urandom(size))
    with sealing.read(path, KEY, "name") as file:
        file.seek(size // 2)
        assert file.read(CHUNK_BYTES) == data[size // 2 :][:CHUNK_BYTES]
    assert opened(path) == data


def test_the_format_is_as_the_protocol_page_gives_it(tmp_path):
    stored = seal(tmp_path / "file", b"a short text").read_bytes()
    key = HKDF(hashes.SHA256(), 32, stored[:32], b"splitfl sealed file name").derive(KEY)
    assert AESGCM(key).decrypt(bytes(11) + b"\1", stored[32:], None) == b"a short text"


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"",
        lambda data: data[:32],
        lambda data: data[: 32 + 2 * STORED],
        lambda data: data + data[32 : 32 + STORED],
        lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
        lambda data: data[:32] + data[32 + STORED :][:STORED] + data[32:][:STORED] + data[32 + 2 * STORED :],
    ],
    ids=["emptied", "only its salt", "cut at a chunk", "made longer", "one bit", "chunks swapped"],
)
def test_a_changed_file_is_not_read(tmp_path, change):
    path = seal(tmp_path / "file", os.urandom(3 * CHUNK_BYTES))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(OSError, match="not what was written"):
        opened(path)


@pytest.mark.parametrize("other", [{"key": bytes(32)}, {"name": "other"}])
def test_a_file_opens_under_no_other_key_or_name(tmp_path, other):
    with pytest.raises(OSError, match="not what was written"):
        opened(seal(tmp_path / "file", b"text"), **other)


def test_a_vault_comes_back_from_its_disk_alone(mounted):
    tensors = {"a": np.arange(200_000, dtype="float32").reshape(2, -1), "b": np.array(3), "c": np.zeros(0, "uint8")}
    write_tensors(mounted.folder / "weights", Lazy.of(tensors))
    files.replace_text(mounted.folder / "state", "step 1")
    shutil.rmtree(mounted.folder)
    mounted.restore()
    assert (mounted.folder / "state").read_text() == "step 1"
    with vault.open_to_read(mounted.folder / "weights") as file:
        by_the_library = load(file.read())
    for found in (by_the_library, read_tensors(mounted.folder / "weights")):
        np.testing.assert_equal(dict(found), tensors)


def test_a_deleted_file_leaves_the_disk_at_the_next_sync(mounted):
    with vault.create(mounted.folder / "large") as file:
        file.write(bytes(CHUNK_BYTES))
    files.sync(mounted.folder)
    (mounted.folder / "large").unlink()
    assert len(list(mounted.disk.iterdir())) == 2
    files.sync(mounted.folder)
    assert [path.name for path in mounted.disk.iterdir()] == ["folder"]


def test_a_large_file_passes_through_little_memory(mounted):
    data = memoryview(bytes(32 << 20))
    tracemalloc.start()
    with vault.create(mounted.folder / "large") as file:
        file.write(data)
    files.sha256(mounted.folder / "large")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20 and (mounted.folder / "large").stat().st_size < 100

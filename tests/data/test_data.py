import json
import tracemalloc

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.data.batches import Batch, micro_batches
from splitfl.data.sampler import LastBatch, Sampler
from splitfl.data.text.dataset import TextDataset
from splitfl.data.text.demo import DemoText
from splitfl.data.text.rows import flagged
from splitfl.data.text.tokenizer import open_tokenizer, pieces_of
from splitfl.engines import sequence
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from tests.support.jobs import REFERENCE


def dataset_of(tmp_path, files, **settings):
    for name, content in files.items():
        if isinstance(content, np.ndarray):
            np.save(tmp_path / name, content)
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    job = {"data.train": [str(tmp_path / name) for name in files], "data.seq_length": 4, "data.shuffle": False}
    config = build(job | {f"data.{key}": value for key, value in settings.items()})
    return TextDataset(resolve(config, "head"), tmp_path / "run")


def text_of(dataset, length):
    batch = dataset.training_batch(1)
    return bytes([batch.inputs[0, 0], *batch.labels.reshape(-1)[: length - 1]])


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "one\ntwo", "b.txt": "três"},
        {"a.TXT": b"\xef\xbb\xbfone\r\ntwo", "empty.txt": " \n", "b.txt": "três"},
        {"a.jsonl": '{"text": "one\\ntwo"}\n"três"\n'},
        {"a.jsonl": '\ufeff{"Text": "one\\ntwo", "id": 1}\r\n\r\n{"text": ""}\r\n{"text": "tr\\u00eas"}'},
        {"a.npy": np.frombuffer("one\ntwo\0três\0".encode(), np.uint8)},
    ],
)
def test_every_format_gives_the_same_documents(tmp_path, files):
    expected = "one\ntwo\0três\0".encode()
    dataset = dataset_of(tmp_path, files, eod_id=0)
    assert text_of(dataset, len(expected)) == expected
    assert dataset.training_batch(1).counted.sum() == len(expected) - 2, "all labels, but for the one after a document"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": ""}, "data.train is empty"),
        ({"a.txt": "text".encode("utf-16")}, "a.txt is not UTF-8"),
        ({"a.txt": "text".encode("utf-16-le")}, "a.txt holds NUL"),
        ({"a.docx": "text"}, "a.docx is in none of the formats"),
        ({"a.jsonl": '{"body": "x"}'}, 'line 1 should be a string, or an object with a "text"'),
        ({"a.npy": np.ones(9)}, "ids should be integers"),
        ({"a.npy": np.array([1, -2, 3])}, "the id -2"),
        ({"a.npy": np.array([1, 300, 3])}, "the id 300, which is outside the vocabulary"),
        ({"a.npy": np.ones((2, 9), int)}, "set data.seq_length to 8"),
        ({"a.npy": np.array([{}], object)}, "not a .npy array of ids"),
        ({"a.mindrecord": "junk"}, "needs its index"),
    ],
)
def test_bad_data_is_refused_with_its_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        dataset_of(tmp_path, files).check_vocabulary(256)


def test_own_training_data_is_never_evaluated_against_the_demo(tmp_path):
    assert dataset_of(tmp_path, {"a.txt": "some text"}).rows("data.eval") == 0


def test_the_demo_holds_out_text_that_it_does_not_train_on():
    trained, held_out = (
        {paragraph for document in DemoText(held).documents() for paragraph in document.split("\n\n")} - {""}
        for held in (False, True)
    )
    assert len(held_out) > 20 and not trained & held_out


def test_positions_and_mask_are_upstreams():
    reference = np.load(REFERENCE / "batch.npz")
    rows = flagged(reference["input_ids"], 6)
    positions = sequence.positions(Batch.from_rows(rows, eod_reset=True).starts)
    assert np.array_equal(positions, reference["position_id"])
    assert np.array_equal(sequence.visible(positions)[:, 0], reference["attention_mask"])
    assert not Batch.from_rows(rows, eod_reset=False).starts[:, 1:].any()


def test_text_is_tokenised_once_and_again_when_it_changes(tmp_path):
    dataset_of(tmp_path, {"a.txt": "first"})
    (cached,) = (tmp_path / "run" / "cache").glob("*.ids")
    written = cached.stat().st_mtime_ns
    assert text_of(dataset_of(tmp_path, {}, train=str(tmp_path / "a.txt")), 5) == b"first"
    assert cached.stat().st_mtime_ns == written
    assert text_of(dataset_of(tmp_path, {"a.txt": "other"}), 5) == b"other"


def test_a_large_file_is_never_held_whole(tmp_path):
    def peak(words):
        (path := tmp_path / f"{words}.txt").write_text("word " * words)
        tracemalloc.start()
        dataset_of(tmp_path, {}, train=str(path), seq_length=512, shuffle=True).training_batch(7)
        _, found = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return found

    assert peak(3_000_000) < 1.1 * peak(1_000_000)


def test_a_document_in_pieces_has_the_ids_of_the_whole(tmp_path):
    text = "".join(DemoText(True).documents()) + "é漢" * 50
    whole = tokenizers.ByteLevelBPETokenizer()
    whole.train_from_iterator([text], vocab_size=600, special_tokens=["<|endoftext|>"], show_progress=False)
    whole.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    tokenizer = open_tokenizer(str(tmp_path / "tokenizer.json"))
    pieces = [text[start : start + 1001] for start in range(0, len(text), 1001)]
    assert np.concatenate(tokenizer.encode(list(pieces_of(pieces)))).tolist() == whole.encode(text).ids
    assert tokenizer.eod_id == whole.token_to_id("<|endoftext|>")


@given(rows=st.integers(1, 60), size=st.integers(1, 9), seed=st.integers(0, 99), epoch=st.integers(0, 3))
def test_an_epoch_takes_every_row_once(rows, size, seed, epoch):
    steps = -(-rows // size)
    sampler = Sampler(rows, size, seed, LastBatch.SHORT)
    taken = [row for step in range(steps) for row in sampler.rows_of_step(epoch * steps + step + 1)]
    assert sorted(taken) == list(range(rows))


@given(size=st.integers(1, 40), count=st.integers(1, 40))
def test_micro_batches_share_the_rows_out_evenly(size, count):
    parts = micro_batches(size, min(size, count))
    assert [row for part in parts for row in part] == list(range(size))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_a_dropout_mask_has_its_rate_and_follows_its_key():
    mask = seeds.keep_mask((400, 500), 0.1, "key")
    assert mask.mean() == pytest.approx(0.9, abs=0.003)
    assert np.array_equal(mask, seeds.keep_mask((400, 500), 0.1, "key"))
    assert (mask == seeds.keep_mask((400, 500), 0.1, "other")).mean() == pytest.approx(0.82, abs=0.005)

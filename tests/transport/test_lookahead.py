import threading

import numpy as np
import pytest

from splitfl.core.stopwatch import Stopwatch
from splitfl.core.tensors import layout_of
from splitfl.transport.lookahead import Lookahead
from splitfl.transport.wire import chunks
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.chunks import Coding
from tests.support.hub import on
from tests.support.jobs import assert_same_run, train

Q8 = Coding("q8")


def message(rows):
    tensors = {"hidden": np.random.default_rng(0).standard_normal((rows, 1024), np.float32)}
    packed = chunks.pack(tensors, 1.0, Q8)
    return tensors, [(pb.Frame(activations=packed.header), b""), *((pb.Frame(chunk=b""), c) for c in packed.chunks())]


@pytest.fixture
def lookahead():
    found = Lookahead(Stopwatch())
    found.expect_more("peer", "activations", layout_of(message(1000)[0]), Q8)
    return found


def test_a_message_that_has_come_is_decoded_as_it_would_be_later(lookahead):
    tensors, frames = message(1500)
    lookahead.start("peer", frames + message(1)[1])
    assert np.array_equal(lookahead.take("peer", frames[0][0], Q8)["hidden"], chunks.as_received(tensors, Q8)["hidden"])


@pytest.mark.parametrize(("rows", "count", "coding"), [(1500, 2, Q8), (2001, None, Q8), (10, None, Coding("q4"))])
def test_one_that_is_not_whole_or_too_large_or_in_another_codec_is_left_to_the_party(lookahead, rows, count, coding):
    frames = message(rows)[1][:count]
    lookahead.start("peer", frames)
    assert lookahead.take("peer", frames[0][0], coding) is None


def test_a_run_decodes_beside_its_compute_with_the_same_result(job, tmp_path, monkeypatch):
    settings = job | on("torch") | {"wire.activations": "q8", "wire.gradients": "q8", "train.micro_batches": 4}
    threads, unpack = set(), chunks.unpack

    def watched(*arguments):
        threads.add(threading.current_thread().name)
        return unpack(*arguments)

    monkeypatch.setattr(chunks, "unpack", watched)
    run = train(settings, tmp_path / "ahead")
    assert any(name.startswith("decoder") for name in threads)
    monkeypatch.setattr(Lookahead, "start", lambda *_: None)
    assert_same_run(run, train(settings, tmp_path / "in-turn"))

"""Whatever a peer sends or a disk holds gives a clean error, in bounded memory."""

import json
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitfl.core.errors import InputError, ProtocolError, SplitflError
from splitfl.core.tensors import layout_of
from splitfl.runs.checkpoints import manifest
from splitfl.runs.checkpoints.record import FORMAT_VERSION, MAX_RECORD_BYTES
from splitfl.transport.memory import MemoryNetwork
from splitfl.transport.wire import chunks, frames
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.jobs import train

TENSORS = {"hidden": np.arange(24, dtype=np.float32).reshape(2, 3, 4), "starts": np.ones((2, 3), np.uint8)}
CODING = chunks.Coding("q4")


def packed():
    return chunks.pack(TENSORS, 1.0, CODING)


HEADER = frames.encode(quorum_id=1, step=2, activations=packed().header)
COMMIT = {
    "step": 2,
    "updates": 2,
    "digests": dict.fromkeys(("embedding", "backbone", "head"), "0" * 64),
    "regular": True,
    "evaluated": True,
    "eval_loss": 1.5,
}
MANIFEST = {"format_version": 1, "run_id": "ab", "job": {"seed": "0"}, "checkpoints": [COMMIT]}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


@st.composite
def mutations(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=12)) + data[start + draw(st.integers(0, 12)) :]


@contextmanager
def within(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def assemble(header, pieces):
    pending = iter(pieces)
    return chunks.unpack(
        chunks.assemble(header, layout_of(TENSORS), CODING, lambda: next(pending, b""), "peer"), CODING
    )


@given(st.binary(max_size=64) | mutations(HEADER))
def test_any_bytes_give_the_expected_tensors_or_a_protocol_error(data):
    with within(1 << 20), suppress(ProtocolError):
        frame = frames.expect(frames.decode(data, "peer"), "peer", "activations", 2)
        assert layout_of(assemble(frame.activations, packed().chunks())) == layout_of(TENSORS)


@given(st.sampled_from(["float32", "object", "float64", "V999999999"]), st.lists(st.integers(5, 2**64 - 1), max_size=4))
def test_a_header_that_announces_other_tensors_allocates_nothing(dtype, shape):
    header = packed().header
    header.tensors[0].CopyFrom(pb.TensorHeader(name="hidden", dtype=dtype, shape=shape))
    with within(1 << 20), pytest.raises(ProtocolError, match="in place of"):
        assemble(header, packed().chunks())


@given(st.lists(st.binary(max_size=35), max_size=3))
def test_chunks_of_another_size_are_refused(pieces):
    with pytest.raises(ProtocolError, match="a chunk of"):
        assemble(packed().header, pieces)


def test_a_frame_past_the_limit_is_refused():
    with pytest.raises(ProtocolError, match="the limit is"):
        frames.decode(frames.encode(chunk=bytes(frames.MAX_FRAME_BYTES)), "peer")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")

    def read(data):
        (run / manifest.FILE).write_bytes(data)
        return manifest.read(run)

    assert read(json.dumps(MANIFEST).encode()).choose("best").step == 2
    return read


@given(mutations(json.dumps(MANIFEST).encode()))
def test_a_mangled_manifest_is_sound_or_refused(read, data):
    with within(2 * MAX_RECORD_BYTES), suppress(InputError):
        assert len(read(data).choose("last").digests) == 3


@given(st.sampled_from([*MANIFEST, *COMMIT]), JSON)
def test_a_manifest_with_any_value_anywhere_is_sound_or_refused(read, key, value):
    tree = MANIFEST | ({key: value} if key in MANIFEST else {"checkpoints": [COMMIT | {key: value}]})
    with suppress(InputError):
        found = read(json.dumps(tree).encode())
        assert found.format_version == FORMAT_VERSION
        assert all(type(commit.step) is int and commit.step >= 0 for commit in found.checkpoints)


@pytest.mark.parametrize("data", [b"[" * 100_000, b" " * 3 * MAX_RECORD_BYTES, b""], ids=["deep", "long", "empty"])
def test_a_manifest_past_a_limit_is_refused(read, data):
    with within(2 * MAX_RECORD_BYTES), pytest.raises(InputError, match=r"manifest\.json is"):
        read(data)


class Tampering(MemoryNetwork):
    """Changes the first frame of one kind that a role sends."""

    def __init__(self, sender, body, change):
        super().__init__()
        self._target, self._change = (sender, body), change

    def convey(self, sender, receiver, sent):
        for data in sent:
            frame = pb.Frame.FromString(data)
            if (sender, frames.kind(frame)) == self._target:
                self._target = None
                self._change(frame)
            yield frame.SerializeToString()


@pytest.mark.parametrize(
    ("sender", "body", "change"),
    [
        ("backbone", "activations", lambda frame: frame.activations.tensors[0].shape.append(2**40)),
        ("backbone", "gradients", lambda frame: setattr(frame, "micro_batch", 1)),
        ("backbone", "gradients", lambda frame: setattr(frame.gradients, "scale", 0)),
        ("backbone", "vote", lambda frame: frame.vote.squared_norms.update(backbone=-1)),
        ("backbone", "saved", lambda frame: setattr(frame.saved, "digest", "../../etc")),
        ("scheduler", "begin", lambda frame: setattr(frame.begin, "run_id", "../../etc")),
        ("scheduler", "begin", lambda frame: setattr(frame.begin, "restore", True)),
        ("scheduler", "decision", lambda frame: setattr(frame.decision, "lr", float("nan"))),
        ("scheduler", "evaluate", lambda frame: frame.evaluate.counts.update({0: 2**31})),
        ("scheduler", "train", lambda frame: setattr(frame, "step", 5)),
    ],
)
def test_a_peer_that_breaks_the_protocol_is_named(job, tmp_path, sender, body, change):
    with pytest.raises(SplitflError, match=f"the {sender} broke the protocol"):
        train(job, tmp_path, network=Tampering(sender, body, change))

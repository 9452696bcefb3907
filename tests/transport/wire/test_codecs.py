import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitfl.core.errors import InputError, ProtocolError
from splitfl.core.tensors import layout_of
from splitfl.inference.session import Session
from splitfl.job.load import build
from splitfl.runs.stored import StoredRun
from splitfl.transport.wire import chunks
from tests.support.hub import on
from tests.support.jobs import assert_same_run, train
from tests.support.stages import Probe

# The error that each leaves in normal values, and the bits that it takes for one.
CODECS = {"fp16": (3e-4, 16.1), "bf16": (2e-3, 16.1), "q8": (7e-3, 8.3), "q4": (0.11, 4.4), "min_max:6": (0.05, 6.1)}
CODECS |= {"entropy:4.1": (0.075, 4.4), "entropy:2": (0.33, 2.4)}
NORMAL = np.random.default_rng(0).standard_normal((2, 128, 256), np.float32)
FRUGAL = {"wire.activations": "q4", "wire.gradients": "q8"}


def sent(array, name, gradients=False):
    """What arrives, and the bytes that it took."""
    coding, tensors = chunks.Coding(name, gradients), {"x": array}
    packed = chunks.pack(tensors, 1.0, coding)
    pieces = list(packed.chunks())
    arrived = chunks.assemble(packed.header, layout_of(tensors), coding, iter(pieces).__next__, "peer")
    return chunks.unpack(arrived, coding)["x"], sum(map(len, pieces))


def error(ours, theirs):
    return np.linalg.norm(ours.astype(float) - theirs) / np.linalg.norm(theirs.astype(float))


@pytest.mark.parametrize("size", [1e-35, 1.0, 1e35])
@pytest.mark.parametrize("name", CODECS)
def test_a_codec_has_its_error_and_its_size_at_any_scale(name, size):
    values, (allowed, bits) = NORMAL * np.float32(size), CODECS[name]
    arrived, count = sent(values, name)
    assert allowed / 3 < error(arrived, values) < allowed
    assert bits - 0.5 < 8 * count / values.size < bits


@pytest.mark.parametrize("name", CODECS)
def test_values_that_are_not_finite_arrive_as_they_are(name):
    values = NORMAL.copy()
    values[0, 3, :3] = np.inf, -np.inf, np.nan
    assert sent(values, name)[0].tobytes() == values.tobytes()


@pytest.mark.parametrize("name", ["fp16", "bf16", "q8", "q4", "entropy:4.1"])
def test_a_huge_token_or_channel_does_not_drown_the_others(name):
    values = NORMAL.copy()
    values[:, 0] *= 1e6
    values[..., 5] += 50 * (name in ("q4", "entropy:4.1"))
    assert error(sent(values, name)[0][:, 1:, 6:], values[:, 1:, 6:]) < 1.1 * CODECS[name][0]


@pytest.mark.parametrize("name", ["fp16", "q8", "q4", "entropy:1.6"])
def test_the_gradient_of_padding_stays_zero(name):
    values = NORMAL * (np.arange(128) < 100)[:, None]
    assert not sent(values, name, gradients=True)[0][:, 100:].any()


def test_an_entropy_code_spends_its_bits_on_the_large_gradients():
    values = NORMAL * np.where(np.arange(128) % 4, np.float32(0.05), np.float32(1))[:, None]
    (coded, count), (even, _) = sent(values, "entropy:2", gradients=True), sent(NORMAL, "entropy:2", gradients=True)
    assert 8 * count / values.size < 2.2 and error(coded, values) < 0.6 * error(even, NORMAL)


@pytest.mark.parametrize("damage", ["short", "garbled", "long"])
def test_a_code_that_does_not_fit_its_tensor_is_refused(damage):
    packed = chunks.pack({"x": NORMAL}, 1.0, coding := chunks.Coding("entropy:3"))
    packed.parts[0][-1] = packed.parts[0][-1][:-900] if damage == "short" else packed.parts[0][-1][::-1]
    packed.header.tensors[0].code_bytes = 2**40 if damage == "long" else packed.parts[0][-1].size
    with pytest.raises(ProtocolError, match="a code that"):
        arrived = chunks.assemble(packed.header, layout_of({"x": NORMAL}), coding, packed.chunks().__next__, "peer")
        chunks.unpack(arrived, coding)


def test_min_max_is_upstreams_rounding():
    values = np.array([[-1.0, -0.9, 0.1, 0.6, 2.0]], np.float32)
    assert sent(values, "min_max:2")[0].tolist() == [[-1, -1, 0, 1, 2]]


@given(
    st.sampled_from([*list(CODECS)[:-1], "min_max:1", "min_max:4", "min_max:8"]),
    st.lists(st.integers(1, 40), max_size=3),
    st.sampled_from([0, 3.5]),
)
def test_any_shape_of_equal_values_arrives(name, shape, value):
    arrived, _ = sent(np.full(shape, value, np.float32), name)
    assert arrived.dtype == np.float32 and arrived.shape == tuple(shape)
    assert np.abs(arrived - value).max() <= value / 2


def test_integers_go_raw_and_a_codec_that_the_job_does_not_set_is_refused():
    assert sent(np.arange(640).reshape(10, 64), "q4")[0].tolist() == np.arange(640).reshape(10, 64).tolist()
    packed = chunks.pack({"x": NORMAL}, 1.0, chunks.Coding("q4"))
    with pytest.raises(ProtocolError, match="x in a codec"):
        chunks.assemble(packed.header, layout_of({"x": NORMAL}), chunks.Coding(), bytes, "peer")
    with pytest.raises(InputError, match="min_max:BITS with 1 to 8 bits"):
        build({"wire.gradients": "min_max:9"})


def test_a_run_with_codecs_sends_less_learns_alike_and_resumes_exactly(job, tmp_path, monkeypatch):
    settings = job | on("torch") | {"train.steps": 12, "train.eval_every": 6}
    Probe(monkeypatch, {4: ("head", "backward")})
    raw, coded = train(settings, tmp_path / "raw"), train(settings | FRUGAL, tmp_path / "coded")
    before, after = (sum(n for link, n in run.column("bytes")[0].items() if "backbone" in link) for run in (raw, coded))
    assert before > 4.5 * after
    assert coded.column("overflow") == raw.column("overflow")
    assert coded.losses == pytest.approx(raw.losses, abs=0.05)
    assert coded.lines("eval")[0]["loss"] != raw.lines("eval")[0]["loss"], "evaluation uses the codec too"
    stored = StoredRun(coded.path)
    assert Session.of(stored).evaluate().loss == coded.lines("eval")[-1]["loss"]
    train(settings | FRUGAL | {"train.steps": 6}, tmp_path / "resumed")
    assert_same_run(train(settings | FRUGAL, tmp_path / "resumed"), coded)

"""What a stage on the device sends and receives, with the codecs on the device."""

import numpy as np
import pytest
import torch

from splitfl.engines.stage import MicroBatch
from splitfl.engines.torch import streaming
from splitfl.engines.torch.device import Device, to_array
from splitfl.transport.wire import chunks
from splitfl.transport.wire.chunks import Coding
from tests.gpu.jobs import on_gpu
from tests.support.hub import on
from tests.support.jobs import LENGTH
from tests.support.stages import stage_of, task_of

CODECS = ["raw", "fp16", "bf16", "q8", "q4", "entropy:3", "min_max:3"]
DRAWS = np.random.default_rng(0)
VALUES = (DRAWS.standard_normal((3, 41, 50)) * DRAWS.lognormal(size=50) + DRAWS.normal(size=50)).astype(np.float32)


@pytest.fixture(scope="module")
def device(job):
    return Device(task_of(job | on("torch") | on_gpu(), "backbone").spec)


def sent_from(device, values, coding):
    started = streaming.start(lambda: {"x": device.tensor(values)}, coding, device)
    return chunks.pack(started.tensors, 1.0, coding), started.outcome()[0]


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("codec", CODECS)
def test_the_device_encodes_as_the_host_does(device, codec, gradients, size):
    values, coding = VALUES * np.float32(size), Coding(codec, gradients)
    packed, is_finite = sent_from(device, values, coding)
    ours, theirs = chunks.unpack(packed, coding)["x"], chunks.as_received({"x": values}, coding)["x"]
    # A value between two codes may round either way.
    assert is_finite and np.linalg.norm((ours - theirs) / size) <= 0.1 * np.linalg.norm((theirs - values) / size)


@pytest.mark.parametrize("codec", CODECS[1:])
def test_the_device_decodes_as_the_host_does(device, codec):
    packed = chunks.pack({"x": VALUES}, 1.0, Coding(codec))
    coded = chunks.unpack(packed, Coding(codec, on_device=True))["x"]
    with torch.autocast(device.place.type, torch.bfloat16):
        decoded = to_array(device.tensor(coded * 4.0))
    np.testing.assert_allclose(decoded, 4 * chunks.unpack(packed, Coding(codec))["x"], atol=1e-4)


@pytest.mark.parametrize("codec", CODECS)
def test_what_is_not_finite_arrives_so(device, codec):
    values = VALUES.copy()
    values[1, 2, 3] = np.inf
    packed, is_finite = sent_from(device, values, Coding(codec))
    assert not is_finite and not np.isfinite(chunks.unpack(packed, Coding(codec))["x"][1, 2, 3])


@pytest.mark.waits(0)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_backbone_starts_its_work_without_waiting_for_the_device(job, precision):
    stage = stage_of(
        job | on("torch") | on_gpu(precision) | {"model.family": "llama", "lora.rank": 4, "model.embedding_blocks": 1}
    )
    coding, hidden = Coding("q8", on_device=True), DRAWS.standard_normal((4, LENGTH, 32), np.float32)
    coded = chunks.unpack(chunks.pack({"hidden": hidden}, 1.0, coding), coding)
    starts = (np.arange(4 * LENGTH).reshape(4, -1) % 7 == 0).astype(np.uint8)
    forward = stage.start_forward(MicroBatch(1, 0, range(4), True), coded | {"starts": starts}, coding)
    backward = stage.start_backward(0, coded, coding)
    assert forward.tensors["hidden"].shape == backward.tensors["hidden"].shape == hidden.shape

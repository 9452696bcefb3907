"""Generation and serving on the device."""

import numpy as np
import pytest

from splitfl.core.tensors import HIDDEN, PREDICTED
from splitfl.engines.picking import NO_TOKEN, Pick, pick
from splitfl.engines.torch.device import Device
from splitfl.engines.torch.picking import picked
from splitfl.inference.session import Session
from splitfl.job.load import override
from splitfl.runs.stored import StoredRun
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.gpu.jobs import language_model, on_gpu
from tests.support.hub import on
from tests.support.jobs import train
from tests.support.serving import served
from tests.support.stages import task_of

UNTRAINED = on("torch") | {"data.tokenizer": "bytes", "data.eod_id": None, "data.eval": None, "train.steps": 0}
OPTIONS = [
    {},
    {"temperature": 0.8, "top_k": 20},
    {"temperature": 1, "top_p": 0.9},
    {"logprobs": 2},
    {"logit_bias": {70: 4}},
]
REQUESTS = [
    pb.Generate(**{"prompt": "HELLO HELLO HE", "max_tokens": 6, "top_p": 1, "seed": 3} | one) for one in OPTIONS
]


@pytest.fixture(scope="module")
def device(job):
    return Device(task_of(job | on("torch") | on_gpu(), "head").spec)


@pytest.mark.parametrize("top_k", [0, 5])
@pytest.mark.parametrize("top_p", [1.0, 0.6])
def test_the_device_picks_the_tokens_that_the_host_picks(device, top_k, top_p):
    draws = np.random.default_rng(0)
    logits = 2 * draws.standard_normal((200, 1000), np.float32)
    picks = [Pick(draws.choice([0, 0.5, 1.5]), draws.random(), top_k * (row % 2), top_p) for row in range(200)]
    found = device.arrays(picked(device.tensor(logits), picks, device))
    assert found[PREDICTED].tolist() == list(map(pick, logits, picks)) and not found[HIDDEN].size


def test_only_the_logits_that_are_needed_leave_the_device_and_no_token_comes_of_infinity(device):
    logits = np.array([[0, 1, 0], [2, 0, 0], [0, np.inf, 0], [np.nan, 0, 0]], np.float32)
    found = device.arrays(picked(device.tensor(logits), [Pick(), None, Pick(), Pick(1.0, 0.5)], device))
    assert found[PREDICTED].tolist() == [1, NO_TOKEN, NO_TOKEN] and found[HIDDEN].tolist() == [[2, 0, 0]]


@pytest.mark.parametrize("family", ["llama", "gemma2", "mamba"])
def test_texts_are_those_of_a_cpu(tmp_path, family):
    stored = StoredRun(train(language_model(family, tmp_path) | UNTRAINED, tmp_path / "run").path)

    def texts(settings):
        return Session.of(stored, override(stored.config(), settings)).generate(REQUESTS)

    expected = texts({})
    assert texts(on_gpu()) == expected and len(set(expected)) > 2
    assert all(texts(on_gpu("bf16")))


def test_a_run_is_served_from_the_device(tmp_path):
    job, answers = language_model("llama", tmp_path) | UNTRAINED, []
    for name, settings in (("cpu", job), ("gpu", job | on_gpu())):
        with served(train(settings, tmp_path / name).path) as client:
            request = {"model": name, "prompt": "HELLO", "max_tokens": 6, "n": 3, "seed": 1}
            answers.append(
                [one["text"] for one in client.post("/completions", body=request, cast_to=object)["choices"]]
            )
    assert answers[0] == answers[1] and len(set(answers[0])) > 1

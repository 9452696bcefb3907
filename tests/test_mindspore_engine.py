import numpy as np
import pytest

from splitfl.config.load import build
from splitfl.engines.stage import MicroBatch, build_stage
from splitfl.errors import InputError
from splitfl.runtime.outfit import Outfit
from splitfl.tensors import Lazy
from tests.support.jobs import LENGTH, assert_close, assert_identical, train


@pytest.fixture
def stage(job, tmp_path):
    outfit = Outfit(build(job), "backbone", tmp_path)
    stage = build_stage(outfit.plan)
    stage.load(outfit.first_weights(), Lazy.of({}))
    return stage


def test_backwards_run_in_any_order(stage):
    """Guards the private MindSpore calls that make it possible."""
    rng = np.random.default_rng(0)
    inputs, seeds = rng.standard_normal((2, 3, 4, LENGTH, 32), np.float32)
    starts = np.zeros((4, LENGTH), np.uint8)

    def forward(index):
        stage.forward(MicroBatch(1, index, range(4), True), {"hidden": inputs[index], "starts": starts})

    def backward(index):
        return stage.backward(index, {"hidden": seeds[index]})

    one_by_one = [forward(index) or backward(index) for index in range(3)]
    for index in range(3):
        forward(index)
    for index in (1, 0, 2):
        assert_identical(backward(index), one_by_one[index])


def test_the_update_kernels_for_accelerators_give_the_cpu_result(job, tmp_path, monkeypatch):
    settings = job | {"train.micro_batches": 2}
    on_host = train(settings, tmp_path / "host")
    from splitfl.engines.mindspore import arithmetic, weights

    monkeypatch.setattr(weights, "OnHost", arithmetic.OnDevice)
    assert_close(train(settings, tmp_path / "device").weights(), on_host.weights())


def test_bf16_on_a_cpu_is_refused(job, tmp_path):
    with pytest.raises(InputError, match="MindSpore has no bf16 on a CPU"):
        train(job | {"parties.head.precision": "bf16"}, tmp_path)

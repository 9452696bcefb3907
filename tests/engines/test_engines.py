"""The contract of a stage, which every engine passes. With SPLITFL_TEST_DEVICE=gpu, torch runs it on a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

from splitfl.core.errors import InputError
from splitfl.core.tensors import LABELS, WEIGHTS
from splitfl.engines.sequence import Run
from splitfl.engines.stage import MicroBatch, Update
from splitfl.job.load import build
from splitfl.transport.grpc_network import GrpcNetwork
from tests.support.hub import on
from tests.support.jobs import LENGTH, PARTIES, assert_close, assert_identical, assert_same_run, train, write_job
from tests.support.stages import stage_of

INPUTS, SEEDS = np.random.default_rng(0).standard_normal((2, 3, 4, LENGTH, 32), np.float32)
STARTS = np.zeros((4, LENGTH), np.uint8)
STEP = Update(1, 1e-2, dict.fromkeys(PARTIES, 1.0))


@pytest.fixture
def settings(job, engine):
    device = os.environ.get("SPLITFL_TEST_DEVICE", "cpu") if "torch" in engine.values() else "cpu"
    return job | engine | {f"parties.{role}.device": device for role in PARTIES}


def forward(stage, index, training=True, step=1):
    return stage.forward(MicroBatch(step, index, range(4), training), {"hidden": INPUTS[index], "starts": STARTS})


def backward(stage, index):
    gradients = stage.backward(index, {"hidden": SEEDS[index]})
    stage.backward_weights()
    return gradients


def state_of(stage):
    return {name: array.copy() for part in stage.state() for name, array in part.items()}


def updated(stage, indices, update=STEP):
    for index in indices:
        forward(stage, index)
        backward(stage, index)
    stage.apply(update)
    return state_of(stage)


def test_backwards_run_in_any_order(settings):
    """Also guards the private MindSpore calls that make it possible."""
    stage = stage_of(settings)
    one_by_one = [forward(stage, index) and backward(stage, index) for index in range(3)]
    for index in range(3):
        forward(stage, index)
    for index in (1, 0, 2):
        assert_identical(backward(stage, index), one_by_one[index])


def test_the_input_gradient_is_the_slope_of_the_output(settings):
    stage, direction = stage_of(settings), INPUTS[1] * 1e-2
    ends = [
        stage.forward(MicroBatch(1, 0, range(4), False), {"hidden": INPUTS[0] + sign * direction, "starts": STARTS})
        for sign in (1, -1)
    ]
    forward(stage, 0)
    slope = ((ends[0]["hidden"] - ends[1]["hidden"]) * SEEDS[0]).sum() / 2
    assert (backward(stage, 0)["hidden"] * direction).sum() == pytest.approx(slope, rel=5e-3)


def test_discard_and_evaluation_leave_no_trace(settings):
    stage = stage_of(settings)
    forward(stage, 0), backward(stage, 0), forward(stage, 2)
    stage.discard()
    forward(stage, 0, training=False)
    assert_identical(updated(stage, [1]), updated(stage_of(settings), [1]))


def test_the_norm_is_that_of_the_unscaled_gradient_which_is_applied(settings):
    stage = stage_of(settings)
    forward(stage, 0), backward(stage, 0)
    squared = stage.squared_norms(4.0)
    moments = updated(stage, [], STEP._replace(factors={"backbone": 0.25}))
    # After one update, Adam's first moment is a tenth of the gradient.
    expected = sum(np.square(10.0 * m).sum() for name, m in moments.items() if name.startswith("m."))
    assert squared == {"backbone": pytest.approx(expected, rel=1e-5)}


def test_a_loaded_state_goes_on_as_the_original_does(settings):
    first, second = stage_of(settings), stage_of(settings | {"seed": 1})
    updated(first, [0]), updated(second, [2])
    second.load(*first.state())
    assert_identical(updated(second, [1], STEP._replace(number=2)), updated(first, [1], STEP._replace(number=2)))


def test_dropout_follows_the_step_and_recomputing_keeps_its_masks(settings):
    plain, recomputing = (
        stage_of(settings | {"model.dropout": 0.1, "parties.backbone.recompute": on}) for on in (False, True)
    )
    outputs = [forward(plain, 0, step=step)["hidden"] for step in (1, 2, 1)]
    assert np.array_equal(outputs[0], outputs[2]) and not np.array_equal(outputs[0], outputs[1])
    for stage in (plain, recomputing):
        forward(stage, 0), forward(stage, 1, step=5), backward(stage, 0)
    assert_identical(updated(recomputing, []), updated(plain, []))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_long_rows_keep_no_scores_and_give_the_same_result(settings, monkeypatch, dropout):
    starts = (np.arange(4 * LENGTH).reshape(4, -1) % 7 == 0).astype(np.uint8)
    monkeypatch.setattr(sys.modules[__name__], "STARTS", starts)
    short = updated(stage_of(settings | {"model.dropout": dropout}), [0, 1])
    monkeypatch.setattr("splitfl.engines.sequence.LONG_ROW", LENGTH)
    long = updated(stage_of(settings | {"model.dropout": dropout}), [0, 1])
    assert_close(*({name: a for name, a in state.items() if name.startswith("m.")} for state in (long, short)))


def test_frozen_weights_have_no_gradient_and_no_state(settings):
    frozen, plain = stage_of(settings | {"train.frozen": "backbone"}), stage_of(settings)
    forward(frozen, 0), forward(plain, 0)
    assert_close(backward(frozen, 0), backward(plain, 0), 1e-6)
    assert frozen.squared_norms(1.0) == {} and updated(frozen, []) == {}


def test_a_frozen_stage_leaves_nothing_compiled_that_spoils_a_trained_one(settings):
    """No other test has this eps, so the frozen stage is the first to compile its cells."""
    targets = {LABELS: np.ones((4, LENGTH), np.int32), WEIGHTS: np.ones((4, LENGTH), np.float32)}
    for frozen in (["head"], []):
        stage = stage_of(settings | {"model.family": "llama", "model.norm_eps": 3e-5, "train.frozen": frozen}, "head")
        for hidden in INPUTS:
            stage.forward(MicroBatch(1, 0, range(4), True), {"hidden": hidden, "starts": STARTS} | targets)
            stage.backward(0, {})
        stage.backward_weights()
    before, after = state_of(stage), updated(stage, [])
    assert before and not any(np.array_equal(before[name], after[name]) for name in before if "norm" in name)


def test_a_sequence_extended_in_pieces_is_the_whole_sequence(settings):
    stage = stage_of(settings)
    stage.extend({"hidden": INPUTS[1, :1, :3]}, [Run(0, 0, 3)], True)
    pieces = [
        stage.extend({"hidden": INPUTS[0, :1, start:stop]}, [Run(0, start, stop - start)], False)["hidden"]
        for start, stop in ((0, 5), (5, 6), (6, LENGTH))
    ]
    assert_close({"x": np.concatenate(pieces, 1)}, {"x": forward(stage, 0, training=False)["hidden"][:1]}, 1e-5)


def test_torch_gives_one_result_with_the_products_for_either_maker_of_cpus(job, tmp_path, monkeypatch):
    monkeypatch.setattr("splitfl.engines.torch.matmul._ONEDNN", False)
    stock = train(job | on("torch"), tmp_path / "stock")
    monkeypatch.setattr("splitfl.engines.torch.matmul._ONEDNN", True)
    assert_close(train(job | on("torch"), tmp_path / "onednn").weights(), stock.weights())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_torch_learns_in_sixteen_bits(job, tmp_path, precision):
    device = os.environ.get("SPLITFL_TEST_DEVICE", "cpu")
    sites = on("torch") | {f"parties.{role}.device": device for role in PARTIES}
    exact = train(job | sites | {"train.steps": 20}, tmp_path / "exact").losses
    sites |= {f"parties.{role}.precision": precision for role in PARTIES}
    losses = train(job | sites | {"train.steps": 20}, tmp_path / "half").losses
    assert losses == pytest.approx(exact, abs=0.02) and losses != pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(("owner", "provider"), [("mindspore", "torch"), ("torch", "mindspore")])
def test_each_side_chooses_its_engine_over_grpc(job, tmp_path, ports, owner, provider):
    settings = job | ports.addresses() | on(owner) | {"train.steps": 20}
    mixed = train(settings | on(provider, ["backbone"]), tmp_path / "mixed", network=GrpcNetwork(build(settings)))
    single = train(settings, tmp_path / "single")
    assert mixed.losses == pytest.approx(single.losses, abs=1e-4)
    assert_close(mixed.weights(), single.weights())


@pytest.mark.parametrize(("first", "second"), [("mindspore", "torch"), ("torch", "mindspore")])
def test_a_checkpoint_resumes_on_the_other_engine(job, tmp_path, first, second):
    train(job | on(first) | {"train.steps": 10}, tmp_path / "moved")
    moved, stayed = (
        train(job | on(name) | {"train.steps": 20}, tmp_path / run)
        for name, run in ((second, "moved"), (first, "stayed"))
    )
    assert moved.losses == pytest.approx(stayed.losses, abs=1e-4)
    assert_close(moved.weights(), stayed.weights())


def test_torch_resumes_to_the_bit_with_dropout(job, tmp_path):
    settings = job | on("torch") | {"model.dropout": 0.1, "train.micro_batches": 2, "train.eval_every": 3}
    train(settings | {"train.steps": 3}, tmp_path / "resumed")
    assert_same_run(train(settings, tmp_path / "resumed"), train(settings, tmp_path / "straight"))


@pytest.mark.slow
@pytest.mark.parametrize(("absent", "status"), [("mindspore", 0), ("torch", 2)])
def test_torch_works_without_mindspore_and_says_when_it_is_absent_itself(job, tmp_path, absent, status):
    program = f"import sys; sys.modules['{absent}'] = None; from splitfl.cli.main import main; main()"
    command = [sys.executable, "-c", program, "simulate", "-c", write_job(tmp_path / "job.yaml", job | on("torch"))]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == status and ("pip install 'splitfl[torch]'" in result.stderr) == bool(status)


@pytest.mark.slow
def test_mindspores_update_kernels_for_accelerators_give_the_cpu_result(job, tmp_path, monkeypatch):
    settings = job | {"train.micro_batches": 2}
    on_host = train(settings, tmp_path / "host")
    from splitfl.engines.mindspore import arithmetic, stage

    monkeypatch.setattr(stage, "OnHost", arithmetic.OnDevice)
    assert_close(train(settings, tmp_path / "device").weights(), on_host.weights())


def test_mindspore_refuses_bf16_on_a_cpu(job, tmp_path):
    with pytest.raises(InputError, match="MindSpore has no bf16 on a CPU"):
        train(job | {"parties.head.precision": "bf16"}, tmp_path)


@pytest.mark.slow
def test_a_program_that_has_already_used_mindspore_can_train(job, shell, tmp_path):
    program = "import sys, mindspore, splitfl; print(mindspore.Tensor(1.0) + 1); splitfl.train(sys.argv[1], out='run')"
    shell.run(write_job(tmp_path / "job.yaml", job | {"train.steps": 1}), command=[sys.executable, "-c", program])
    assert (shell.cwd / "run" / "manifest.json").exists()

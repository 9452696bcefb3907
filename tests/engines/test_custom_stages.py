"""The contract of a stage that holds modules, which all three engines pass."""

import functools

import numpy as np
import pytest

import splitfl
from splitfl.core.errors import InputError
from splitfl.core.tensors import Lazy
from splitfl.engines.stage import Decoding, MicroBatch, Replicable, TiedRows, Update, build_stage
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.launch.verify import compare
from splitfl.tasks.registry import load_task
from tests.support.columns import by_columns
from tests.support.hub import on
from tests.support.jobs import PARTIES, assert_close, assert_identical, assert_same_run, train
from tests.support.own import own_job
from tests.support.stages import Probe

INPUTS, SEEDS = np.random.default_rng(0).standard_normal((2, 3, 4, 16), np.float32)
STEP = Update(1, 1e-2, dict.fromkeys(PARTIES, 1.0))
# Importing TensorFlow takes ten seconds.
every_engine = pytest.mark.parametrize(
    "name", ["mindspore", "torch", pytest.param("tensorflow", marks=pytest.mark.slow)]
)


def stage_of(name, **changes):
    task = load_task(
        resolve(
            build({"model.family": "tabular", "model.hidden_size": 16, "model.num_layers": 2} | on(name), changes),
            "backbone",
        ),
        None,
    )
    (stage := build_stage(task.spec)).load(task.first_weights(), Lazy.of({}))
    return stage


def forward(stage, index, training=True):
    return stage.forward(MicroBatch(1, index, range(4), training), {"hidden": INPUTS[index]})


def updated(stage, indices, update=STEP):
    for index in indices:
        forward(stage, index), stage.backward(index, {"hidden": SEEDS[index]})
    stage.apply(update)
    return {name: array.copy() for part in stage.state() for name, array in part.items()}


@every_engine
def test_backwards_run_in_any_order_and_give_the_slope(name):
    stage = stage_of(name)
    first, bias, second = (stage.state()[0][f"backbone.layers.{key}"] for key in ("0.weight", "0.bias", "1.weight"))
    outputs = [forward(stage, index)["hidden"] for index in range(3)]
    for index in (1, 0, 2):
        expected = (SEEDS[index] * (outputs[index] > 0)) @ second * (INPUTS[index] @ first.T + bias > 0) @ first
        assert_close(stage.backward(index, {"hidden": SEEDS[index]}), {"hidden": expected}, 1e-6)


@every_engine
def test_it_can_have_copies_but_neither_decodes_nor_has_tied_rows(name):
    stage = stage_of(name)
    assert isinstance(stage, Replicable) and not isinstance(stage, Decoding | TiedRows)


@every_engine
def test_the_moving_average_starts_at_the_first_weights_and_can_be_swapped_in_and_out(name):
    stage = stage_of(name, **{"optimizer.ema_decay": 0.75, "optimizer.ema_bias_correction": False})
    first = updated(stage, [])
    after = updated(stage, [0])
    stage.swap_averages()
    assert_close(dict(stage.state()[0]), {key: 0.75 * first[key] + 0.25 * after[key] for key in first}, 1e-6)
    stage.swap_averages()
    assert_identical({key: array for part in stage.state() for key, array in part.items()}, after)


@every_engine
def test_discard_and_evaluation_leave_no_trace_and_a_loaded_state_goes_on(name):
    stage, other = stage_of(name), stage_of(name, seed=1)
    forward(stage, 0), stage.backward(0, {"hidden": SEEDS[0]}), forward(stage, 2), stage.discard()
    forward(stage, 0, training=False)
    assert_identical(updated(stage, [1]), updated(stage_of(name), [1]))
    updated(other, [2]), other.load(*stage.state())
    assert_identical(*(updated(one, [0], STEP._replace(number=2)) for one in (stage, other)))


@every_engine
def test_the_norm_is_that_of_the_unscaled_gradient_which_others_can_replace(name):
    stage = stage_of(name)
    forward(stage, 0), stage.backward(0, {"hidden": SEEDS[0]})
    doubled = {key: 2 * array for key, array in stage.gradients().items()}
    stage.replace_gradients(doubled)
    assert stage.squared_norms(4.0) == {
        "backbone": pytest.approx(sum(np.square(a / 4).sum() for a in doubled.values()))
    }
    frozen = stage_of(name, **{"train.frozen": "backbone"})
    assert updated(frozen, [0]) == {} and frozen.squared_norms(1.0) == {}


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"optimizer.type": "sgd", "optimizer.nesterov": True}])
def test_tensorflow_updates_as_torch_does(changes):
    stages = [stage_of(name, **changes) for name in ("tensorflow", "torch")]
    for number in (1, 2, 3):
        states = [
            updated(stage, [number - 1, 0], STEP._replace(number=number, factors={"backbone": 0.5})) for stage in stages
        ]
    assert_close(*states, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engines", [("mindspore", "torch", "tensorflow"), ("tensorflow", "tensorflow", "mindspore")])
def test_a_job_on_several_engines_gives_the_losses_of_one_and_resumes_exactly(engines, tmp_path):
    job = by_columns(tmp_path) | {"train.steps": 20, "train.eval_every": 10}
    mixed = job | {f"parties.{role}.engine": name for role, name in zip(PARTIES, engines, strict=True)}
    straight = train(mixed, tmp_path / "straight")
    assert straight.losses == pytest.approx(train(job, tmp_path / "torch").losses, abs=1e-4)
    train(mixed | {"train.steps": 10}, tmp_path / "resumed")
    assert_same_run(train(mixed, tmp_path / "resumed"), straight)


@pytest.mark.slow
def test_keras_layers_give_the_unsplit_model_and_replay_their_dropout_and_batch_norm(tmp_path, monkeypatch):
    job = own_job(tmp_path, on("tensorflow")) | {"train.micro_batches": 2}
    assert compare(build(job), 8, tmp_path / "compared").beyond(1e-5) == []
    Probe(monkeypatch, {3: ("embedding", "forward")})
    run = functools.partial(
        train,
        job
        | {
            "model.options.dropout": 0.3,
            "train.checkpoint_every": 1,
            "train.keep_checkpoints": 9,
            "train.eval_every": 4,
        },
    )
    straight = run(tmp_path / "straight")
    assert_identical(straight.weights(3), straight.weights(2))
    assert straight.weights(2)["embedding.layers.1.moving_mean"].any()
    assert straight.losses[0] != train(job | {"train.steps": 1}, tmp_path / "plain").losses[0]
    train(run.args[0] | {"train.steps": 4}, tmp_path / "resumed")
    assert_same_run(run(tmp_path / "resumed"), straight)
    with pytest.raises(InputError, match="made weights when it was first called"):
        splitfl.train(job, {"model.options.is_built": False}, out=tmp_path / "unbuilt")


def test_tensorflow_refuses_a_language_model(job, tmp_path):
    with pytest.raises(InputError, match="tensorflow runs tabular models and your own"):
        build_stage(load_task(resolve(build(job | on("tensorflow")), "backbone"), None).spec)

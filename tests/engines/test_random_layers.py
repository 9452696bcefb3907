"""What a user's own module draws on MindSpore and on TensorFlow depends on the seed, the step and the rows alone."""

import numpy as np
import pytest

from splitfl.core.tensors import Lazy
from splitfl.engines.stage import MicroBatch, build_stage
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.tasks.registry import load_task
from tests.support import own
from tests.support.hub import on
from tests.support.jobs import assert_same_run, train

ONES = np.ones((16, 8), np.float32)
DROPOUTS = ["nn.Dropout", "nn.Dropout1d", "nn.Dropout2d", "nn.Dropout3d", "ops.dropout"]
NOISES = ["ops.StandardNormal", "ops.rand_like", "ops.bernoulli", "ops.randint", "ops.standard_laplace", "numpy"]


def drawing_on_mindspore(role, draw):
    from mindspore import nn, ops

    class Backbone(nn.Dense):
        def __init__(self):
            super().__init__(8, 8, weight_init="zeros", bias_init="zeros")
            self.normal = ops.StandardNormal()
            self.drop = getattr(nn, draw[3:])(p=0.25) if draw.startswith("nn.") else None

        def construct(self, hidden, groups, penalty):
            return {"hidden": self.drawn(hidden + super().construct(hidden)), "penalty": penalty}

        def drawn(self, x):
            if self.drop is not None:
                channels = int(draw[-2]) if draw.endswith("d") else 0
                return self.drop(x.reshape(x.shape + (1,) * channels)).reshape(x.shape)
            return {
                "ops.dropout": lambda: ops.dropout(x, 0.25, self.training),
                "ops.StandardNormal": lambda: x + self.normal(x.shape),
                "ops.rand_like": lambda: x + ops.rand_like(x),
                "ops.bernoulli": lambda: x * ops.bernoulli(ops.ones_like(x), 0.75),
                "ops.randint": lambda: x + ops.randint(0, 9, x.shape),
                "ops.standard_laplace": lambda: x + ops.standard_laplace(x.shape),
                "numpy": lambda: x + np.random.random(),
            }[draw]()

    return Backbone() if role == "backbone" else own.on_mindspore(role)


def drawing_on_tensorflow(role, draw):
    import keras
    import tensorflow as tf

    class Backbone(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.noise = keras.layers.Dense(8), keras.layers.GaussianNoise(1.0)
            self.dense.build((None, 8))

        def call(self, hidden, training=False):
            drawn = {
                "keras.layers": lambda: self.noise(hidden, training=training),
                "keras.random": lambda: keras.random.normal(hidden.shape),
                "tf.random": lambda: tf.nn.dropout(hidden, 0.5),
                "numpy": lambda: hidden + np.random.random(),
            }[draw]()
            return {"hidden": self.dense(drawn), "penalty": keras.ops.mean(hidden)}

    return Backbone() if role == "backbone" else own.on_tensorflow(role)


def job_of(folder, engine, draw):
    factory = {"model.family": f"{__name__}:drawing_on_{engine}", "model.options.draw": draw}
    return own.own_job(folder, on(engine)) | factory


def stage_of(job):
    task = load_task(resolve(build(job), "backbone"), None)
    stage = build_stage(task.spec)
    stage.load(task.first_weights(), Lazy.of({}))
    return stage


def forward(stage, engine, step, start=0, training=True):
    others = {"groups": np.zeros(16, np.int32), "penalty": np.zeros((), np.float32)} if engine == "mindspore" else {}
    micro = MicroBatch(step, 0, range(start, start + 16), training)
    return stage.forward(micro, {"hidden": ONES} | others)["hidden"]


@pytest.mark.parametrize(
    ("engine", "draw"),
    [
        *(("mindspore", draw) for draw in DROPOUTS + NOISES),
        *(
            pytest.param("tensorflow", draw, marks=pytest.mark.slow)
            for draw in ("keras.layers", "keras.random", "tf.random", "numpy")
        ),
    ],
)
def test_a_replay_draws_the_same_and_other_steps_and_rows_do_not(tmp_path, engine, draw):
    job = job_of(tmp_path, engine, draw)
    stage = stage_of(job)
    earlier, first, other_rows = forward(stage, engine, 1), forward(stage, engine, 2), forward(stage, engine, 2, 16)
    assert not np.array_equal(first, earlier) and not np.array_equal(first, other_rows)
    np.testing.assert_array_equal(forward(stage, engine, 2), first)
    np.testing.assert_array_equal(forward(stage_of(job), engine, 2), first)


@pytest.mark.parametrize("draw", DROPOUTS)
def test_mindspores_dropout_keeps_its_rate_its_scale_and_its_gradient(tmp_path, draw):
    stage = stage_of(job_of(tmp_path, "mindspore", draw))
    outputs = np.stack([forward(stage, "mindspore", step) for step in range(16)])
    assert np.unique(outputs) == pytest.approx([0, 4 / 3]) and np.mean(outputs == 0) == pytest.approx(0.25, abs=0.04)
    gradients = stage.backward(0, {"hidden": ONES, "penalty": np.zeros((), np.float32)})
    np.testing.assert_allclose(gradients["hidden"], outputs[-1])
    np.testing.assert_array_equal(forward(stage, "mindspore", 1, training=False), ONES)


def test_a_forward_leaves_numpys_own_generator_alone(tmp_path):
    stage = stage_of(job_of(tmp_path, "mindspore", "nn.Dropout"))
    np.random.seed(5)
    forward(stage, "mindspore", 1)
    assert np.random.random() == np.random.RandomState(5).random()


def test_a_run_with_mindspores_dropout_resumes_to_the_bit(tmp_path):
    job = job_of(tmp_path, "mindspore", "nn.Dropout") | {
        "train.steps": 4,
        "optimizer.decay_steps": 4,
        "data.eval": None,
    }
    train(job | {"train.steps": 2}, tmp_path / "resumed")
    assert_same_run(train(job, tmp_path / "resumed"), train(job, tmp_path / "straight"))

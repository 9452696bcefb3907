"""Against the figures that MindSpore Federated computed from the same weights and batch."""

import shutil

import numpy as np
import pytest

from splitfl.core.errors import InputError
from splitfl.job.load import read_file
from splitfl.models.upstream import upstream_name
from tests.support.jobs import LENGTH, REFERENCE, ROOT, train
from tests.support.taps import Tap
from tests.support.unsplit import Unsplit

EXPECTED = np.load(REFERENCE / "expected.npz")
BACKBONE_FILE = "leader_loss_net_step_0.ckpt"
JOB = {
    "model.pretrained": str(REFERENCE),
    "model.num_heads": 4,
    "data.train": str(REFERENCE / "mindrecord" / "batch.mindrecord"),
    "data.seq_length": LENGTH,
    "data.shuffle": False,
    "train.batch_size": 4,
    "train.steps": 1,
    "optimizer.clip_norm": None,
}


def theirs(archive, prefix, name):
    stem = upstream_name(name)
    array = archive[next(key for key in (f"{prefix}/{stem}", f"{prefix}/network.net.{stem}") if key in archive)]
    return array.T if name.endswith(("attention.output.weight", "ffn.up.weight", "ffn.down.weight")) else array


@pytest.fixture
def checkpoints(tmp_path):
    return shutil.copytree(REFERENCE, tmp_path / "checkpoints")


def test_the_loss_and_every_gradient_are_upstreams(engine, tmp_path):
    run = train(JOB | engine, tmp_path)
    assert run.losses[0] == pytest.approx(EXPECTED["loss"], abs=1e-5)
    # After one unclipped update, Adam's first moment is a tenth of the gradient.
    gradients = {name[2:]: 10 * m for name, m in run.tensors("optimizer").items() if name.startswith("m.")}
    assert len(gradients) == sum(key.startswith("grad/") for key in EXPECTED)
    for name, gradient in gradients.items():
        expected = theirs(EXPECTED, "grad", name)
        allowed = 1e-6 if name.endswith("key.bias") else 1e-4 * np.linalg.norm(expected)
        assert np.linalg.norm(gradient - expected) <= allowed, name


def test_the_tensors_at_both_cuts_are_upstreams(tmp_path):
    tap = Tap()
    train(JOB, tmp_path, network=tap)
    for key, route in {
        "embedding_output": ("backbone", "embedding", "activations"),
        "backbone_output": ("head", "backbone", "activations"),
        "grad_backbone_output": ("backbone", "head", "gradients"),
        "grad_embedding_output": ("embedding", "backbone", "gradients"),
    }.items():
        expected = EXPECTED[key].reshape(-1)
        sent = np.frombuffer(tap.payloads(*route)[0], np.float32, expected.size)
        assert np.linalg.norm(sent - expected) <= 1e-5 * np.linalg.norm(expected), key


def test_the_parity_overlay_follows_upstreams_training(engine, tmp_path):
    rates = {"optimizer.lr": 0.01, "optimizer.end_lr": 1e-6, "optimizer.warmup_steps": 2}
    overlay = read_file(ROOT / "configs" / "upstream-parity.yaml")
    run = train(JOB | engine | rates | overlay | {"train.steps": 6, "train.checkpoint_every": 3}, tmp_path)
    trajectory = np.load(REFERENCE / "trajectory.npz")
    assert run.losses == pytest.approx(list(trajectory["losses"]), abs=2e-4)
    for name, weight in run.weights(3).items():
        if not name.endswith("key.bias"):
            expected = theirs(trajectory, "after3", name)
            # The query at position 0 has one key to choose from, so that row's gradient is rounding noise alone.
            gap = (weight - expected)[name == "query_embedding.weight" :]
            assert np.linalg.norm(gap) <= 1e-4 * np.linalg.norm(expected), name


@pytest.mark.slow
def test_the_tanh_gelu_is_upstreams(tmp_path):
    run = train(JOB | {"model.activation": "gelu_tanh"}, tmp_path)
    assert run.losses[0] == pytest.approx(np.load(REFERENCE / "gelu.npz")["loss"], abs=1e-5)


def test_the_unsplit_model_of_the_other_tests_is_upstreams(tmp_path):
    weights = train(JOB | {"optimizer.lr": 0}, tmp_path).weights()
    loss, _ = Unsplit(weights).loss(np.load(REFERENCE / "batch.npz")["input_ids"])
    assert loss.item() == pytest.approx(EXPECTED["loss"], abs=1e-5)


def test_the_follower_layout_of_the_backbone_loads(tmp_path, checkpoints):
    shutil.copy(REFERENCE / "follower_mode" / BACKBONE_FILE, checkpoints)
    run = train(JOB | {"model.pretrained": str(checkpoints)}, tmp_path / "run")
    assert run.losses[0] == pytest.approx(EXPECTED["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"1.attention.dense3.bias", b"1.attention.dense9.bias", "holds the parameter blocks.1.attention.dense3.bias"),
        # Two dimensions of a matrix, as the file encodes them: (128, 32) becomes (32, 128).
        (b"\x08\x80\x01\x08\x20", b"\x08\x20\x08\x80\x01", r"output.projection.weight .* shape \(32, 128\)"),
    ],
)
def test_a_missing_or_misshapen_parameter_is_an_error(tmp_path, checkpoints, old, new, message):
    path = checkpoints / BACKBONE_FILE
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message):
        train(JOB | {"model.pretrained": str(checkpoints)}, tmp_path / "run")


def test_a_checkpoint_that_is_cut_short_is_an_error(tmp_path, checkpoints):
    path = checkpoints / BACKBONE_FILE
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=f"{BACKBONE_FILE} is cut short"):
        train(JOB | {"model.pretrained": str(checkpoints)}, tmp_path / "run")


def test_a_size_that_contradicts_the_weights_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"model.num_layers is 4, but the weights .* have 3"):
        train(JOB | {"model.num_layers": 4}, tmp_path)

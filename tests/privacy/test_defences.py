import math
import shutil
import stat

import numpy as np
import pytest
import torch
from scipy import stats

import splitfl
from splitfl.core.errors import InputError
from splitfl.inference.session import Session
from splitfl.job.load import build
from splitfl.privacy.defences import Defences
from splitfl.privacy.secret import Secret
from splitfl.runs.stored import StoredRun
from tests.support.hub import on
from tests.support.jobs import LENGTH, assert_same_run, snapshot, train
from tests.support.taps import Tap

CLEAN = {"hidden": np.random.default_rng(0).standard_normal((8, 128, 256), np.float32)}
GAUSSIAN = {"privacy.activations": {"clip": 0.5, "noise": 0.05}, "privacy.gradients": {"clip": 0.1, "noise": 0.05}}
DEFENDED = on("torch") | GAUSSIAN | {"privacy.secret_init": True, "train.eval_every": 3}


def defences(**settings):
    return Defences(build({"privacy": settings}), Secret(b"k" * 32))


@pytest.mark.parametrize("eps", [0, 1, 5])
def test_signs_flip_at_their_rate(eps):
    sent = defences(embedding_dp={"eps": eps}).activations(CLEAN, 1)["hidden"]
    assert set(np.unique(sent)) == {-1, 1}
    assert (sent != np.sign(CLEAN["hidden"])).mean() == pytest.approx(1 / (math.exp(eps / 2) + 1), abs=0.003)


@pytest.mark.parametrize("share", [None, 1e-3])
def test_vectors_are_clipped_and_the_noise_is_normal_with_its_variance(share):
    def sent(noise):
        one = defences(**dict.fromkeys(("activations", "gradients"), {"clip": 16, "noise": noise}))  # noqa: RUF024
        return (
            one.gradients({"x": CLEAN["hidden"] * np.float32(share)}, share, 1)["x"] / share
            if share
            else one.activations(CLEAN, 1)["hidden"]
        )

    lengths = np.linalg.norm(CLEAN["hidden"], axis=-1)
    assert np.linalg.norm(sent(0), axis=-1) == pytest.approx(np.minimum(lengths, 16), rel=1e-5)
    noise = (sent(0.25) - sent(0)).reshape(-1)
    assert noise.var() == pytest.approx(16, rel=0.01) and stats.kstest(noise / 4, "norm").statistic < 0.004


def test_the_gradient_through_clipping_is_autograds():
    x, seed = torch.tensor(CLEAN["hidden"][0], requires_grad=True), CLEAN["hidden"][1]
    (x * (16 / x.norm(dim=-1, keepdim=True)).clamp(max=1)).backward(torch.tensor(seed))
    ours = defences(activations={"clip": 16}).backward({"x": CLEAN["hidden"][0]}, {"x": seed})["x"]
    assert np.abs(ours - x.grad.numpy()).max() < 1e-5


def test_noise_repeats_for_a_replay_alone_and_an_overflow_gives_nothing_away():
    one, other = defences(activations={"clip": 1, "noise": 100}), {"hidden": CLEAN["hidden"] + np.float32(1e-3)}
    first, replay, *rest = (
        one.activations(x, step)["hidden"].reshape(-1) for x, step in ((CLEAN, 1), (CLEAN, 1), (CLEAN, 2), (other, 1))
    )
    assert np.array_equal(first, replay) and all(abs(np.corrcoef(first, sent)[0, 1]) < 0.01 for sent in rest)
    other["hidden"][0, 0, 0] = np.inf
    assert np.isnan(one.activations(other, 1)["hidden"]).all()


def test_signs_go_as_one_bit_in_training_evaluation_and_generation_and_the_embedding_still_learns(
    job, tmp_path, monkeypatch
):
    tap = Tap()
    run = train(
        job | on("torch") | {"privacy.embedding_dp.eps": 6, "data.tokenizer": "bytes", "train.checkpoint_every": 2},
        tmp_path,
        network=tap,
    )
    assert {len(payload) for payload in tap.payloads("backbone", "embedding", "activations")} == {
        8 + 4 * LENGTH * (32 // 8 + 1)
    }
    assert run.tensors("optimizer", roles=["embedding"])["m.position_embedding.weight"].any()
    tap = Tap()
    monkeypatch.setattr("splitfl.inference.session.MemoryNetwork", lambda: tap)
    for _ in range(2):
        splitfl.Run(run.path).generate("ABCDEFGH", max_tokens=1)
    first, second = tap.payloads("backbone", "embedding", "activations")
    assert len(first) == 8 + 8 * 32 // 8 and first != second


def test_nothing_at_the_provider_gives_the_noise_or_the_secret_weights_and_a_resume_is_exact(job, tmp_path):
    tap = Tap()
    run = train(job | DEFENDED | {"train.steps": 3}, tmp_path / "run", network=tap)
    keys = [(run.path / role / "secret").read_bytes() for role in ("embedding", "head")]
    assert keys[0] != keys[1] and stat.S_IMODE((run.path / "head" / "secret").stat().st_mode) == 0o600
    outside = [data for path, data in snapshot(run.path).items() if path.name != "secret"]
    outside += tap.sent("backbone") + tap.sent("scheduler")
    assert not any(form in data for key in keys for form in (key, key.hex().encode()) for data in outside)

    # The same job again: all that the provider has is the same, and the owner's weights and noise are not.
    twins = [train(job | DEFENDED | {"train.steps": 0}, tmp_path / name).weights() for name in "ab"]
    same = {name for name, weight in twins[0].items() if weight.ndim == 2 and np.array_equal(weight, twins[1][name])}
    assert same == {name for name, weight in run.weights(roles=["backbone"]).items() if weight.ndim == 2}
    noisy = job | on("torch") | GAUSSIAN | {"train.steps": 0}
    assert len({train(noisy, tmp_path / name).lines("eval")[0]["loss"] for name in "cd"}) == 2

    for role in ("embedding", "head"):
        (tmp_path / "straight" / role).mkdir(parents=True)
        shutil.copy(run.path / role / "secret", tmp_path / "straight" / role)
    assert_same_run(train(job | DEFENDED, run.path), train(job | DEFENDED, tmp_path / "straight"))
    stored = StoredRun(run.path)
    assert Session.of(stored).evaluate().loss == run.lines("eval")[-1]["loss"]


def test_a_lost_secret_and_a_dropped_defence_are_refused(job, tmp_path):
    train(job | DEFENDED | {"train.steps": 1}, tmp_path)
    with pytest.raises(InputError, match=r"started with privacy\.gradients"):
        train(job | DEFENDED | {"privacy.gradients": None}, tmp_path)
    (tmp_path / "head" / "secret").write_bytes(b"x" * 32)
    with pytest.raises(InputError, match="is not this run's"):
        train(job | DEFENDED, tmp_path)
    (tmp_path / "head" / "secret").unlink()
    with pytest.raises(InputError, match="this run's noise follows from it"):
        train(job | DEFENDED, tmp_path)


def test_an_empty_section_turns_on_a_defence_that_an_earlier_layer_left_off():
    assert build({"privacy.embedding_dp": None}, {"privacy.embedding_dp": {}}).privacy.embedding_dp

"""The noise and the batches are those that the accountant assumes, and nothing else tells of a batch."""

import numpy as np
import pytest

from splitfl.federation.horizontal import fixed_point
from splitfl.launch.training import Options
from splitfl.privacy.dp import mechanism
from splitfl.privacy.secret import Secret
from splitfl.runtime.party import dp_flow
from tests.privacy.dp.support import OWNERS, fixed_noise, gradients, table_job, tap_samples, with_secrets
from tests.support.jobs import train

# In clip norms. So much that a gradient is all noise.
LOUD = 1000
ONE_STEP = {"train.steps": 1, "model.hidden_size": 64}


def deviations(run, *parties):
    """Of the sum of the clipped gradients, in units of `LOUD`, if the divisor is 1."""
    return [max(gradients(run, roles=[party]).values(), key=np.size).std() / LOUD for party in parties]


def test_each_record_is_drawn_by_itself_with_the_same_chance():
    drawn = np.zeros((2000, 50), bool)
    for batch, row in enumerate(drawn):
        row[mechanism.sample(Secret(batch.to_bytes(32, "little")), 50, 0.2)] = True
    assert drawn.mean(0) == pytest.approx(0.2, abs=0.04)
    assert drawn.sum(1).var() == pytest.approx(50 * 0.2 * 0.8, rel=0.15)


def test_every_party_adds_the_plans_noise_over_the_expected_batch_size(tmp_path, monkeypatch):
    fixed_noise(monkeypatch, LOUD)
    run = train(table_job(tmp_path) | ONE_STEP | {"privacy.dp.clip": 3}, tmp_path / "run")
    assert deviations(run, "embedding", "backbone") == pytest.approx([3 / 20] * 2, rel=0.06)
    assert all(array.all() for array in gradients(run).values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ends", "owners", "at_an_end", "at_the_backbone"),
    [
        # Batches of 20, 16 and 12 records are expected. Any two owners' noise is enough.
        ("shared", 3, 1.5**0.5 / 48, 1.5**0.5 / 48),
        ("shared", 2, 2**0.5 / 36, 2**0.5 / 36),
        ("averaged", 3, 1 / 20, 3**0.5 / 60),
        ("private", 3, 1 / 60, 3**0.5 / 60),
    ],
)
def test_owners_share_the_noise_only_where_a_sum_hides_it(
    ends, owners, at_an_end, at_the_backbone, tmp_path, monkeypatch
):
    fixed_noise(monkeypatch, LOUD)
    job = table_job(tmp_path, owners=OWNERS[:owners]) | ONE_STEP | {"federation.ends": ends}
    found = deviations(train(job, tmp_path / "run"), "east-embedding", "backbone")
    assert found == pytest.approx([at_an_end, at_the_backbone], rel=0.06)


@pytest.mark.slow
def test_the_scales_of_a_secure_sum_do_not_depend_on_the_values(tmp_path, monkeypatch):
    fixed_noise(monkeypatch, 1)
    sent, magnitudes = set(), fixed_point.magnitudes
    monkeypatch.setattr(fixed_point, "magnitudes", lambda *given: sent.update(given[0].flat) or magnitudes(*given))
    train(table_job(tmp_path, owners=OWNERS) | {"model.backbones": 0}, tmp_path / "run")
    assert len(sent) == len(OWNERS)


@pytest.mark.slow
def test_two_runs_of_one_job_draw_other_batches(tmp_path, monkeypatch):
    fixed_noise(monkeypatch, 1)
    drawn, job = tap_samples(monkeypatch), table_job(tmp_path) | {"train.steps": 1}
    train(job, tmp_path / "first"), train(job, tmp_path / "second")
    assert not np.array_equal(*drawn["embedding"])


def test_the_scheduler_is_told_the_same_of_every_batch_even_an_empty_one(tmp_path, monkeypatch, capsys):
    fixed_noise(monkeypatch, 1)
    drawn = tap_samples(monkeypatch)
    job = table_job(tmp_path) | {"train.steps": 12, "train.batch_size": 1, "train.micro_batches": 1}
    run = train(job | {"train.checkpoint_every": 0}, with_secrets(tmp_path / "run", "head"), options=Options(show=True))
    assert {0, 1} < set(map(len, drawn["embedding"])) and "step 12/12  epsilon 0.12" in capsys.readouterr().out
    for line in run.lines("train"):
        assert (line["loss"], line["tokens"], line["bytes"], line["skipped"]) == (None, 1, {}, False)
        assert not any(seconds for party in line["time"].values() for seconds in party.values())


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["raw", "q8"])
def test_a_record_that_is_not_finite_takes_no_other_with_it(codec, tmp_path, monkeypatch):
    fixed_noise(monkeypatch, 0)
    job = table_job(tmp_path, 20) | {"train.steps": 1, "wire.activations": codec, "model.hidden_size": 64}
    job["privacy.dp.categories"] = {"labels": ["no", "yes"]}
    train_records = dp_flow.Flow.train_records

    def spoiled(flow, step, route, batch, micro, stage):
        if batch and "features" in batch.arrays and micro.rows.start == 0:
            batch.arrays["features"][0] = np.nan
        train_records(flow, step, route, batch, micro, stage)

    with monkeypatch.context() as patch:
        patch.setattr(dp_flow.Flow, "train_records", spoiled)
        ours = train(job, tmp_path / "spoiled")
    monkeypatch.setattr(mechanism, "sample", lambda *_: np.arange(1, 20))
    theirs = gradients(train(job, tmp_path / "without"))
    assert ours.column("skipped") == [False] and theirs["head.dense.weight"].any()
    for name, gradient in gradients(ours).items():
        np.testing.assert_allclose(gradient, theirs[name], atol=1e-6)

import pytest

from splitfl.core.errors import RunError
from splitfl.job.schema import LossScale, PartyConfig
from splitfl.runtime.party.loss_scale import LossScaleCell
from tests.support.jobs import PARTIES, assert_identical, train
from tests.support.stages import Probe

SCALED = {f"parties.{role}.loss_scale.initial": 1024 for role in PARTIES}


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("culprit", PARTIES)
def test_an_overflow_changes_no_weights_and_lowers_one_scale(job, tmp_path, monkeypatch, culprit, phase):
    probe = Probe(monkeypatch, {3: (culprit, phase)})
    run = train(job | SCALED | {"train.steps": 4, "train.checkpoint_every": 1}, tmp_path)
    assert probe.fired == [3]
    assert run.column("skipped") == [False, False, True, False]
    assert run.column("overflow")[2] == [culprit]
    assert run.column("loss_scale")[3] == {role: 512 if role == culprit else 1024 for role in PARTIES}
    assert_identical(run.weights(3), run.weights(2))
    assert_identical(run.tensors("optimizer", 3), run.tensors("optimizer", 2))
    assert all((weight != run.weights(3)[name]).any() for name, weight in run.weights(4).items())
    assert run.column("lr")[3] == run.column("lr")[2], "the rate counts applied updates"


@pytest.mark.slow
def test_fp16_settles_from_far_too_high_a_scale_and_learns(job, tmp_path):
    half = {f"parties.{role}.precision": "fp16" for role in PARTIES}
    scales = {f"parties.{role}.loss_scale": {"initial": 2**30, "factor": 4} for role in PARTIES}
    run = train(job | half | scales | {"train.steps": 70, "optimizer.decay_steps": 1000}, tmp_path)
    skipped = run.column("skipped")
    assert all(skipped[:5]) and sum(skipped[-30:]) <= 2
    assert 2**8 <= run.column("loss_scale")[-1]["backbone"] <= 2**22
    first, last = run.column("ppl", "eval")
    assert last < first / 5


def test_a_run_whose_every_step_overflows_stops_and_names_the_party(job, tmp_path, monkeypatch):
    Probe(monkeypatch, dict.fromkeys(range(1, 100), ("backbone", "forward")))
    with pytest.raises(RunError, match="the backbone overflowed in 10 steps in a row"):
        train(job | SCALED | {"train.steps": 99}, tmp_path)


def test_the_cell_grows_after_a_window_of_good_steps_and_never_falls_below_one():
    cell = LossScaleCell(PartyConfig(loss_scale=LossScale(initial=2, factor=2, window=2)))
    good, elsewhere, here = (True, False), (False, False), (False, True)
    scales = []
    for event in (good, elsewhere, good, good, here, good, here, here):
        cell.update(*event)
        scales.append(cell.scale)
    assert scales == [2, 2, 4, 4, 2, 2, 1, 1]


def test_the_cell_is_on_by_default_under_fp16_alone():
    assert [LossScaleCell(PartyConfig(precision=precision)).scale for precision in ("fp16", "fp32")] == [1024, 1]

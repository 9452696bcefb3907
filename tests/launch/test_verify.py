import threading

import pytest

from splitfl.engines.weights import Weights
from splitfl.job.load import build
from splitfl.launch.verify import compare, default_tolerance
from splitfl.runtime.party.scaled import ScaledStage
from tests.support.hub import on
from tests.support.jobs import PARTIES, write_job


@pytest.mark.slow
def test_a_sound_job_passes_on_mixed_engines(job, tmp_path):
    settings = job | on("torch", ["head"]) | {"model.dropout": 0.1, "train.micro_batches": 2}
    assert compare(build(settings), 3, tmp_path).beyond(1e-4) == []


def test_a_slip_between_loss_scales_is_found(pretrained, tmp_path, monkeypatch):
    settings = build(pretrained("mistral") | on("torch") | {"parties.head.loss_scale.initial": 2})
    assert compare(settings, 3, tmp_path / "sound").beyond(1e-4) == []
    monkeypatch.setattr(ScaledStage, "_convert", lambda _, array, scale: array)
    assert compare(settings, 3, tmp_path / "slipped").differences()["gradient norm"] > 0.5


@pytest.mark.parametrize("idle", [[], ["backbone"], list(PARTIES)])
def test_a_party_that_never_updates_is_found_in_bf16_at_a_small_learning_rate(job, tmp_path, monkeypatch, idle):
    def apply_unless_idle(weights, update, apply=Weights.apply):
        if threading.current_thread().name in idle:
            return weights.discard()
        return apply(weights, update)

    monkeypatch.setattr(Weights, "apply", apply_unless_idle)
    config = build(job, on("torch"), {f"parties.{role}.precision": "bf16" for role in PARTIES}, {"optimizer.lr": 1e-4})
    assert compare(config, 5, tmp_path).beyond(default_tolerance(config)) == ["weights"] * bool(idle)


@pytest.mark.slow
def test_the_command_prints_the_differences_and_fails_beyond_its_tolerance(job, tmp_path, shell):
    path = write_job(tmp_path / "job.yaml", job | on("torch") | {"parties.backbone.precision": "bf16"})
    assert "within 0.05" in shell.run("verify", "-c", path)
    output = shell.run("verify", "-c", path, "--tolerance", "1e-6", status=1)
    assert "Largest differences: loss" in output and "by more than 1e-06 in: loss" in output
    assert list(shell.cwd.iterdir()) == []

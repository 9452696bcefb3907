import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from splitfl.core.errors import InputError
from splitfl.inference.session import Session
from splitfl.job.load import load
from splitfl.launch.training import simulate
from splitfl.runs.stored import StoredRun
from tests.support.jobs import PARTIES, Run, assert_identical, assert_same_run, learnable_ids, snapshot, train
from tests.support.stages import Probe


def test_stopping_and_resuming_is_bit_identical(job, tmp_path, monkeypatch):
    """Step 10 is in the middle of the second epoch, and of a loss-scale window."""
    cells = {f"parties.{role}.loss_scale": {"initial": 1000, "factor": 3, "window": 6} for role in PARTIES}
    settings = job | cells | {"model.dropout": 0.1, "train.eval_every": 5}
    probe = Probe(monkeypatch, {8: ("backbone", "backward")})
    straight = train(settings | {"train.steps": 20}, tmp_path / "straight")
    train(settings | {"train.steps": 10}, tmp_path / "resumed")
    resumed = train(settings | {"train.steps": 20}, tmp_path / "resumed")
    assert probe.fired == [8, 8]
    assert resumed.column("step") == list(range(1, 21))
    assert_same_run(resumed, straight)


def test_the_last_checkpoints_and_the_best_are_kept(job, tmp_path):
    # Held-out ids that training never shows: the model is at its best before it learns anything.
    np.save(tmp_path / "other.npy", learnable_ids(40) + 45)
    every = {"train.steps": 12, "train.eval_every": 3, "train.checkpoint_every": 2, "train.keep_checkpoints": 2}
    run = train(job | every | {"data.eval": str(tmp_path / "other.npy")}, tmp_path / "run")
    best = min(run.lines("eval"), key=lambda line: line["loss"])["step"]
    assert run.committed == [best, 10, 12]
    for role in PARTIES:
        assert sorted((run.path / role).glob("step-*")) == [run.checkpoint(role, step) for step in run.committed]
    assert StoredRun(run.path, "best").commit.step == best


def test_a_finished_run_is_not_trained_or_evaluated_again(job, tmp_path, monkeypatch):
    before = train(job, tmp_path).figures()
    probe = Probe(monkeypatch)
    assert train(job, tmp_path).figures() == before
    assert not probe.calls


def test_zero_steps_only_evaluate(job, tmp_path):
    run = train(job | {"train.steps": 0, "data.train": None}, tmp_path)
    assert (run.lines("train"), run.column("step", "eval")) == ([], [0])


def test_epochs_count_passes_over_the_rows(job, tmp_path):
    run = train(job | {"train.steps": None, "train.epochs": 2}, tmp_path)
    counted = int((np.load(job["data.train"])[:-1] != job["data.eod_id"]).sum())
    tokens = run.column("tokens")
    assert (len(tokens), sum(tokens[:7]), sum(tokens[7:])) == (14, counted, counted)
    assert tokens[:7] != tokens[7:], "each epoch has its own order"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer.lr": 1e-3}, "optimizer.lr"),
        ({"model.hidden_size": 64}, "model.hidden_size"),
        ({"data.eod_id": 7}, "data.eod_id"),
        ({"model.vocab_size": 20}, "outside the vocabulary"),
    ],
)
def test_another_job_is_refused_and_leaves_the_run_as_it_was(job, tmp_path, change, named):
    cached = job | {"data.cache_dir": str(tmp_path / "cache")}
    run = train(cached, tmp_path / "run")
    before = snapshot(run.path)
    with pytest.raises(InputError, match=named):
        train(cached | change | {"train.steps": 9}, run.path)
    assert snapshot(run.path) == before


def test_other_training_data_is_refused(job, tmp_path):
    train(job, tmp_path)
    with pytest.raises(InputError, match=r"started with another data\.train"):
        train(job | {"data.train": job["data.eval"], "train.steps": 9}, tmp_path)


def test_the_saved_config_repeats_the_run(job, tmp_path):
    first = train(job, tmp_path / "first")
    simulate(load([first.path / "config.yaml"]), tmp_path / "second")
    assert_same_run(Run(tmp_path / "second"), first)


def test_eval_gives_the_runs_figure_from_the_checkpoints_alone(job, tmp_path):
    run = train(job | {"model.dropout": 0.1}, tmp_path / "run")
    stored = StoredRun(shutil.move(run.path, tmp_path / "moved"))
    assert Session.of(stored).evaluate().loss == Run(stored.run).column("loss", "eval")[-1]


def test_the_export_holds_every_partys_weights_and_starts_another_run(job, tmp_path):
    run = train(job, tmp_path / "run")
    StoredRun(run.path).export(tmp_path / "model")
    assert_identical(load_file(tmp_path / "model" / "model.safetensors"), run.weights())
    unsized = {key: value for key, value in job.items() if not key.startswith("model.")}
    again = train(unsized | {"model.pretrained": str(tmp_path / "model"), "train.steps": 0}, tmp_path / "again")
    assert again.column("loss", "eval") == run.column("loss", "eval")[-1:]


def test_a_run_in_a_newer_format_is_refused(job, tmp_path):
    manifest = train(job, tmp_path).path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format 99"):
        train(job, tmp_path)

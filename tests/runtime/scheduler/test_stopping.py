"""A learning rate that has run out, and an evaluation that no longer improves."""

import numpy as np

from tests.support.jobs import train


def test_a_run_past_its_decay_says_so_and_the_remedy_is_allowed(job, tmp_path, caplog):
    short = job | {"optimizer.decay_steps": 3, "train.steps": 3}
    train(short, tmp_path)
    assert "learning rate of 0" not in caplog.text
    assert train(short | {"train.steps": 5}, tmp_path).column("lr")[3:] == [0, 0]
    assert "The last 2 steps train at a learning rate of 0" in caplog.text and "optimizer.decay_steps=5" in caplog.text
    caplog.clear()
    assert min(train(short | {"train.steps": 8, "optimizer.decay_steps": 8}, tmp_path).column("lr")[5:]) > 0
    assert "learning rate of 0" not in caplog.text


def test_a_run_stops_when_its_evaluation_has_not_improved_also_across_a_restart(job, tmp_path, caplog):
    caplog.set_level("INFO", "splitfl.runtime.scheduler")
    np.save(tmp_path / "other.npy", np.random.default_rng(0).integers(60, 90, 100))
    settings = job | {"data.eval": str(tmp_path / "other.npy"), "train.eval_every": 2, "train.early_stopping": 3}
    train(settings | {"train.steps": 4}, tmp_path / "run")
    for _ in range(2):
        run = train(settings | {"train.steps": 50}, tmp_path / "run")
        losses = run.column("loss", "eval")
        assert np.argmin(losses) == len(losses) - 4 and len(run.losses) == run.committed[-1] == 2 * (len(losses) - 1)
    assert "To train on, add --set train.early_stopping=0" in caplog.text
    further = len(run.losses) + 1
    assert len(train(settings | {"train.steps": further, "train.early_stopping": 0}, run.path).losses) == further

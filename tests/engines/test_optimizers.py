"""Each optimizer, schedule and the moving average, against torch's own."""

import numpy as np
import pytest
import torch

import splitfl
from splitfl.core.errors import RunError
from splitfl.job.schema import Optimizer
from splitfl.runtime.scheduler.decisions import learning_rate
from tests.support.hub import on
from tests.support.jobs import assert_close, train
from tests.support.stages import Probe
from tests.support.unsplit import Unsplit, batches_of, rows_of

SCHEDULES = torch.optim.lr_scheduler


@pytest.mark.parametrize(("momentum", "nesterov"), [(0.0, False), (0.8, False), (0.8, True)])
def test_sgd_and_the_moving_average_are_torchs(job, engine, tmp_path, momentum, nesterov):
    rule = {
        "type": "sgd",
        "lr": 0.2,
        "momentum": momentum,
        "nesterov": nesterov,
        "weight_decay": 0.01,
        "ema_decay": 0.7,
    }
    rule |= {"schedule": "constant", "warmup_steps": 0}
    settings = job | engine | {"data.shuffle": False} | {f"optimizer.{key}": value for key, value in rule.items()}
    model = Unsplit(train(settings | {"train.steps": 0}, tmp_path / "start").weights())
    weights = list(model.w.values())
    groups = [{"params": [w for w in weights if w.ndim == rank], "weight_decay": 0.01 * (rank - 1)} for rank in (1, 2)]
    optimizer = torch.optim.SGD(groups, 0.2, momentum, nesterov=nesterov)
    averaged = Unsplit(model.weights())
    for rows in batches_of(rows_of(np.load(job["data.train"])), 4, 6):
        optimizer.zero_grad()
        model.loss(rows)[0].backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)(list(averaged.w.values()), weights, None)
    run = train(settings | {"train.eval_every": 2}, tmp_path / "run")
    assert_close(run.weights(), model.weights())
    assert_close(splitfl.Run(run.path).weights(), averaged.weights())
    held_out = averaged.loss(rows_of(np.load(job["data.eval"])))[0].item()
    assert run.lines("eval")[-1]["loss"] == pytest.approx(held_out, abs=1e-5)


def test_a_corrected_average_has_no_part_of_the_initial_weights(job, tmp_path):
    settings = job | on("torch") | {"optimizer.ema_decay": 0.5, "optimizer.ema_bias_correction": True}
    settings |= {"optimizer.warmup_steps": 0}
    first, second = (train(settings | {"train.steps": steps}, tmp_path / str(steps)) for steps in (1, 2))
    one, two = first.weights(), second.weights()
    assert_close(splitfl.Run(second.path).weights(), {name: (one[name] + 2 * two[name]) / 3 for name in one})


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"schedule": "polynomial", "power": 2}, lambda optimizer: SCHEDULES.PolynomialLR(optimizer, 20, 2)),
        ({"schedule": "step", "step_size": 4, "gamma": 0.5}, lambda optimizer: SCHEDULES.StepLR(optimizer, 4, 0.5)),
        ({"schedule": "cosine", "end_lr": 0.01}, lambda optimizer: SCHEDULES.CosineAnnealingLR(optimizer, 20, 0.01)),
        ({"schedule": "constant"}, lambda optimizer: SCHEDULES.ConstantLR(optimizer, 1.0)),
    ],
)
def test_a_schedule_is_torchs(settings, make):
    ours = Optimizer(lr=0.3, warmup_steps=0, decay_steps=20, **settings)
    theirs = make(optimizer := torch.optim.SGD([torch.zeros(1)], 0.3))
    for updates in range(21):
        assert learning_rate(ours, updates) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_a_static_scale_stays_and_is_blamed_if_it_always_overflows(job, tmp_path, monkeypatch):
    settings = job | on("torch") | {"parties.head.loss_scale": {"initial": 64, "window": 1, "dynamic": False}}
    Probe(monkeypatch, dict.fromkeys([2, *range(7, 30)], ("head", "backward")))
    assert {scales["head"] for scales in train(settings, tmp_path).column("loss_scale")} == {64}
    with pytest.raises(RunError, match="the head overflowed in 10 steps in a row"):
        train(settings | {"train.steps": 29}, tmp_path)

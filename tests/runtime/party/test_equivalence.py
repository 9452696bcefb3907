"""A split run gives the result of the unsplit model."""

import numpy as np
import pytest

from splitfl.runs.stored import StoredRun
from tests.support.jobs import LENGTH, assert_close, learnable_ids, train
from tests.support.stages import Probe
from tests.support.unsplit import Unsplit, batches_of, rows_of

IN_ORDER = {"data.shuffle": False, "train.steps": 20}


def assert_follows_unsplit(settings, folder, skip=()):
    first = train(settings | {"train.steps": 0}, folder / "start").weights()
    run = train(settings, folder / "run")
    unsplit = Unsplit(first)
    batches = batches_of(rows_of(np.load(settings["data.train"])), settings["train.batch_size"], 20)
    losses, norms = unsplit.train(batches, lr=3e-3, warmup=2, decay_steps=30, skip=skip)
    assert run.losses == pytest.approx(losses, abs=1e-4)
    assert [norm for norm in run.column("grad_norm") if norm is not None] == pytest.approx(norms, rel=1e-4)
    assert max(norms) > 1, "clipping was never exercised"
    assert_close(run.weights(), unsplit.weights())
    return run


@pytest.mark.parametrize("ends", [0, 1])
def test_twenty_split_steps_equal_twenty_unsplit_steps(job, engine, tmp_path, ends):
    blocks = {"model.num_layers": 3 + 2 * ends, "model.embedding_blocks": ends, "model.head_blocks": ends}
    run = assert_follows_unsplit(job | engine | IN_ORDER | blocks, tmp_path)
    assert run.losses[-1] < run.losses[0] - 0.5


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_uneven_micro_batches_with_padding_equal_the_whole_batch(job, engine, tmp_path, micro_batches):
    # 13 rows, the last cut short. So every second batch ends in a micro-batch of padding alone.
    np.save(tmp_path / "ids.npy", learnable_ids(12 * LENGTH + 6))
    shape = {"data.train": str(tmp_path / "ids.npy"), "train.batch_size": 8, "train.micro_batches": micro_batches}
    run = assert_follows_unsplit(job | engine | IN_ORDER | shape | {"data.eval": None}, tmp_path)
    assert run.column("tokens")[1] <= 4 * LENGTH + 5


def test_different_and_changing_loss_scales_leave_the_true_gradients(job, tmp_path, monkeypatch):
    cells = {
        "parties.embedding.loss_scale": {"initial": 8, "factor": 2, "window": 3},
        "parties.backbone.loss_scale": {"initial": 5000, "factor": 3, "window": 4},
        "parties.head.loss_scale": {"initial": 1024, "factor": 4, "window": 5},
    }
    Probe(monkeypatch, {7: ("backbone", "backward"), 12: ("head", "backward")})
    run = assert_follows_unsplit(job | IN_ORDER | cells, tmp_path, skip={7, 12})
    for role in ("embedding", "backbone", "head"):
        assert len({scales[role] for scales in run.column("loss_scale")}) >= 3


def test_evaluation_counts_every_token_once_with_dropout_off(job, tmp_path):
    run = train(job | {"model.dropout": 0.1}, tmp_path)
    loss, tokens = Unsplit(run.weights()).loss(rows_of(np.load(job["data.eval"])))
    evaluation = run.lines("eval")[-1]
    assert (evaluation["step"], evaluation["tokens"]) == (6, tokens)
    assert evaluation["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert evaluation["ppl"] == pytest.approx(loss.exp().item(), rel=1e-5)


def test_dropout_acts_and_does_not_depend_on_the_micro_batches(job, tmp_path):
    plain, whole, halves = (
        train(job | {"model.dropout": rate, "train.micro_batches": count}, tmp_path / f"{rate}-{count}").losses
        for rate, count in ((0, 1), (0.1, 1), (0.1, 2))
    )
    assert whole == pytest.approx(halves, abs=1e-5)
    assert whole != pytest.approx(plain, abs=1e-3)


def test_the_gradient_under_dropout_is_that_of_the_masks_in_the_forward(job, tmp_path):
    """With a huge epsilon, Adam is gradient descent: a small step lowers the batch's loss by rate * norm²."""
    descent = {"optimizer.eps": 1e3, "optimizer.lr": 1.0, "optimizer.warmup_steps": 0, "optimizer.weight_decay": 0}
    settings = job | descent | {"model.dropout": 0.1, "train.steps": 1, "optimizer.clip_norm": None}
    before = train(settings, tmp_path / "before")
    StoredRun(before.path).export(tmp_path / "moved")
    after = train(settings | {"model.pretrained": str(tmp_path / "moved")}, tmp_path / "after")
    assert before.losses[0] - after.losses[0] == pytest.approx(1e-3 * before.column("grad_norm")[0] ** 2, rel=0.02)


def test_each_party_makes_one_forward_and_one_backward_a_micro_batch(job, tmp_path, monkeypatch):
    probe = Probe(monkeypatch)
    train(job | {"train.micro_batches": 2}, tmp_path)
    assert len(probe.calls) == 6 and set(probe.calls.values()) == {6 * 2}

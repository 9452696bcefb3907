"""Several owners against one plain model in float64, for each way of keeping their ends."""

import math

import numpy as np
import pytest
import torch

import splitfl
from splitfl.job.load import build
from splitfl.launch import verify
from tests.support.hub import on
from tests.support.jobs import assert_close, assert_identical, train
from tests.support.own import arrays
from tests.support.owners import ENDS, OWNERS, batches, federation, model_of, only
from tests.support.stages import Probe
from tests.support.unsplit import Unsplit, optimise, rows_of

RATES = {"lr": 3e-3, "warmup": 2, "decay_steps": 30}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return federation(tmp_path_factory.mktemp("owners"))


@pytest.fixture(scope="module")
def first(settings, tmp_path_factory):
    run = train(settings | {"train.steps": 0}, tmp_path_factory.mktemp("first"))
    return model_of(run, "east"), set(run.weights(roles=["backbone"]))


def own_models(first):
    """One for each owner, all with the same backbone."""
    weights, middle = first
    models = {owner: Unsplit(weights) for owner in OWNERS}
    for model in models.values():
        model.w |= {name: models["east"].w[name] for name in middle}
    return models


def test_shared_ends_give_the_model_of_the_pooled_rows(settings, first, tmp_path):
    mixed = {"parties.north-head.loss_scale.initial": 1000, "train.steps": 30, "train.micro_batches": 2}
    run, pooled = train(settings | mixed, tmp_path), Unsplit(first[0])
    together = [sum(parts, []) for parts in zip(*(batches(settings, owner, 30) for owner in OWNERS), strict=True)]  # noqa: RUF017
    losses, norms = pooled.train(together, **RATES)
    assert len({own["tokens"] for own in run.lines("train")[0]["owners"].values()}) == 3
    assert run.losses == pytest.approx(losses, abs=1e-5) and run.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert max(norms) > 1, "the clip factor acted"
    assert_close(model_of(run, "east"), pooled.weights())
    for owner in OWNERS:
        assert_identical(model_of(run, owner), model_of(run, "east"))
    held_out = {owner: pooled.loss(rows_of(np.load(settings[f"owners.{owner}.eval"]))) for owner in OWNERS}
    last = run.lines("eval")[-1]
    assert {owner: own["loss"] for owner, own in last["owners"].items()} == pytest.approx(
        {owner: loss.item() for owner, (loss, _) in held_out.items()}, abs=1e-4
    )
    assert last["loss"] == pytest.approx(
        sum(loss.item() * count for loss, count in held_out.values()) / last["tokens"], abs=1e-4
    )


def test_private_ends_give_one_model_with_ends_for_each_owner(settings, first, tmp_path):
    run, models = train(settings | {"federation.ends": "private", "train.steps": 8}, tmp_path), own_models(first)

    def loss_of(parts):
        losses = [models[owner].loss(rows) for owner, rows in zip(OWNERS, parts, strict=True)]
        return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)

    weights = list({id(weight): weight for model in models.values() for weight in model.w.values()}.values())
    losses, _ = optimise(
        weights, loss_of, zip(*(batches(settings, owner, 8) for owner in OWNERS), strict=True), **RATES
    )
    assert run.losses == pytest.approx(losses, abs=1e-5)
    for owner in OWNERS:
        assert_close(splitfl.Run(tmp_path, owner).weights(), models[owner].weights())
    assert not [link for link in run.column("bytes")[0] if "scheduler" in link], "the ends go nowhere"


def test_averaged_ends_step_on_their_own_loss_and_are_averaged_by_their_rows(settings, first, tmp_path):
    changes = {"federation.ends": "averaged", "federation.average_every": 3, "train.steps": 7, "optimizer.type": "sgd"}
    changes |= {"optimizer.lr": 0.1, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    run, models, middle = train(settings | changes, tmp_path), own_models(first), first[1]
    ends = {owner: [w for name, w in models[owner].w.items() if name not in middle] for owner in OWNERS}
    backbone = [models["east"].w[name] for name in middle]
    optimizer = torch.optim.SGD([*backbone, *(w for own in ends.values() for w in own)], 0.1, 0.9)
    sizes = [len(rows_of(np.load(settings[f"owners.{owner}.train"]))) for owner in OWNERS]
    for step, parts in enumerate(zip(*(batches(settings, owner, 7) for owner in OWNERS), strict=True), 1):
        losses = {owner: models[owner].loss(rows) for owner, rows in zip(OWNERS, parts, strict=True)}
        shares = {owner: count / sum(n for _, n in losses.values()) for owner, (_, count) in losses.items()}
        optimizer.zero_grad()
        (joint := sum(shares[owner] * loss for owner, (loss, _) in losses.items())).backward()
        assert run.losses[step - 1] == pytest.approx(joint.item(), abs=1e-5)
        square = sum(w.grad.square().sum() for w in backbone)
        for owner, own in ends.items():
            square += shares[owner] * sum(w.grad.div_(shares[owner]).square().sum() for w in own)
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad /= max(1, math.sqrt(square))
        optimizer.step()
        for copies in zip(*ends.values(), strict=True) if step % 3 == 0 else ():
            mean = sum(size * copy.data for size, copy in zip(sizes, copies, strict=True)) / sum(sizes)
            for copy in copies:
                copy.data = mean.clone()
    for owner in OWNERS:
        assert_close(model_of(run, owner), models[owner].weights())
    with pytest.raises(splitfl.InputError, match="add --owner east or north or south"):
        splitfl.Run(tmp_path).export(tmp_path / "model")


def test_an_overflow_at_one_owner_skips_the_step_for_all(settings, first, tmp_path, monkeypatch):
    Probe(monkeypatch, {3: ("north-head", "backward")})
    cells = {f"parties.{role}.loss_scale.initial": 64 for role in ("embedding", "backbone", "head")}
    run, pooled = train(settings | cells, tmp_path), Unsplit(first[0])
    pooled.train(
        [[*a, *b, *c] for a, b, c in zip(*(batches(settings, owner, 6) for owner in OWNERS), strict=True)],
        **RATES,
        skip=[3],
    )
    assert run.column("overflow") == [[], [], ["north-head"], [], [], []]
    assert {name for name, scale in run.column("loss_scale")[-1].items() if scale != 64} == {"north-head"}
    assert_close(model_of(run, "south"), pooled.weights())


def test_verify_passes_with_lora_a_chain_and_both_engines(settings, tmp_path):
    changes = {
        "lora.rank": 2,
        "lora.parties": "backbone",
        "model.backbones": 2,
        "model.num_layers": 4,
        "optimizer.lr": 1e-2,
    }
    changes |= on("mindspore", ["north-embedding", "north-head"])
    assert verify.compare(build(settings | changes), 4, tmp_path).beyond(1e-4) == []


def test_verify_fails_when_an_owners_share_is_lost(settings, tmp_path, monkeypatch):
    from splitfl.federation.horizontal.replica import Replica

    add = Replica.add_gradients
    monkeypatch.setattr(
        Replica,
        "add_gradients",
        lambda self, scale, _, *rest: add(self, scale, self._task.party.owner != "north", *rest),
    )
    assert "gradient norm" in verify.compare(build(settings), 2, tmp_path).beyond(1e-4)


@pytest.mark.parametrize("engine_name", ["torch", "mindspore"])
def test_owners_of_a_custom_model_share_its_weights_and_its_running_statistics(tmp_path, engine_name):
    job = on(engine_name) | {
        "model.family": f"tests.support.own:on_{engine_name}",
        "train.batch_size": 8,
        "train.steps": 3,
    }
    for number, owner in enumerate(OWNERS[:2]):
        np.savez(tmp_path / f"{owner}.npz", **arrays(20 + 10 * number, seed=number))
        job |= {f"owners.{owner}.train": str(tmp_path / f"{owner}.npz"), "data.eval_fraction": 0.2}
    run = train(job, tmp_path / "run")
    assert_identical(model_of(run, "east"), model_of(run, "north"))
    last = run.lines("eval")[-1]
    assert last["accuracy"] == pytest.approx(
        0.4 * last["owners"]["east"]["accuracy"] + 0.6 * last["owners"]["north"]["accuracy"]
    )
    assert verify.compare(build(job), 3, tmp_path / "verified").beyond(1e-4) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parties.north-head.seed": 5}, "differ on their first weights"),
        ({"owners.north.train": None}, r"owners\.north\.train is not set"),
        ({"owners.north.train": "absent.npy"}, r"owners\.north\.train: no data file matches"),
        ({"data.train": "a.txt"}, r"in place of data\.train"),
        ({"owners.provider.train": "a.txt"}, r"owners\.provider: splitfl uses that name"),
        ({"owners.north.trian": "a.txt"}, r"did you mean owners\.north\.train"),
        ({"federation.min_owners": 4}, "more than the job's 2 owners"),
        ({"train.frozen": ENDS[0]}, "should be embedding, backbone, head"),
    ],
)
def test_a_mistake_is_named(settings, tmp_path, changes, message):
    with pytest.raises(splitfl.InputError, match=message):
        splitfl.train(only(settings, "east", "north"), changes, out=tmp_path)


@pytest.mark.extended
def test_sixty_four_owners_are_simulated(tmp_path):
    names = [f"clinic{number}" for number in range(64)]
    assert verify.compare(build(federation(tmp_path, names)), 2, tmp_path / "run").beyond(1e-4) == []

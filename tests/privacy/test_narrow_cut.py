"""`privacy.narrow`, the warm-up and the gate, and the audit of models other than the built-in language models."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file

from examples import customers
from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.privacy import narrow
from splitfl.privacy.audit.run import audit
from splitfl.privacy.audit.subject import Effort
from splitfl.tasks.registry import load_task
from tests.support.hub import on
from tests.support.jobs import TINY, assert_identical, train
from tests.support.taps import Tap
from tests.support.tasks import Plain, make_job, write_data
from tests.support.unsplit import optimise

TEXT, NARROW = "text-classification", {"privacy.narrow": 4, "model.embedding_blocks": 1}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("texts"), TEXT)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "bank.csv"
    customers.write(path, customers.tables(1200)[0], np.arange(1200))
    job = {"model.family": "tabular", "data.train": str(path), "data.id": "customer", "data.labels": "default"}
    return on("torch") | job | {"train.steps": 6, "train.batch_size": 64, "data.eval_fraction": 0.1}


def explained_by_a_ridge_decoder(bags, codes):
    wanted, given = bags - bags.mean(0), codes - codes.mean(0)
    ridge = 0.5 * given.square().sum() / given.shape[1]
    hat = given @ torch.linalg.solve(given.T @ given + ridge * torch.eye(given.shape[1]), given.T)
    return (wanted * (hat @ wanted)).sum() / wanted.square().sum()


def test_a_narrow_chain_trains_as_the_unsplit_model_with_that_cut_and_penalty(texts, tmp_path):
    job, tap = texts | NARROW | {"model.backbones": 2}, Tap()
    run, plain = train(job, tmp_path, network=tap), Plain(texts["model.pretrained"], TEXT)
    headers = [one for frame in tap.frames("backbone-1", "embedding") for one in frame.activations.tensors]
    assert {(one.name, one.shape[1]) for one in headers} == {("hidden", 4), ("extents", 2)}
    assert all(
        set(np.frombuffer(one[-16:], "i4")) == {1} for one in tap.payloads("backbone-1", "embedding", "activations")
    )
    down = torch.tensor(
        load_task(resolve(build(job), "embedding"), None).first_weights()["narrow.weight"], requires_grad=True
    )
    bert, spreading = plain.model.bert, torch.from_numpy(seeds.Seeded(0).normal((4, 32), "narrow")) / 2

    def loss(rows):
        batch = plain.batch(rows)
        mask = batch["attention_mask"][..., None]
        hidden = bert(batch["input_ids"], batch["attention_mask"], output_hidden_states=True).hidden_states[1]
        codes = F.rms_norm(F.layer_norm((hidden * mask).sum(1) / mask.sum(1), [32]) @ down.T, [4])
        hidden = (codes @ spreading)[:, None]
        for block in bert.encoder.layer[1:]:
            hidden = 0.9 * hidden + 0.1 * block(hidden)
        penalty = 0.3 * explained_by_a_ridge_decoder(F.one_hot(batch["input_ids"]).amax(1).float(), codes)
        return (
            F.cross_entropy(plain.model.classifier(bert.pooler(hidden)), batch["labels"]) + penalty - penalty.detach()
        )

    rows, rates = (
        plain.rows(tmp_path / texts["data.train"]),
        [TINY[f"optimizer.{k}"] for k in ("lr", "warmup_steps", "decay_steps")],
    )
    losses, norms = optimise(
        [*plain.model.parameters(), down],
        loss,
        [rows[at : at + 4] for at in (0, 4, 8)],
        *rates,
        factors=dict.fromkeys([down, *bert.pooler.parameters(), *plain.model.classifier.parameters()], 4),
    )
    assert run.losses == pytest.approx(losses, rel=1e-4) and run.column("grad_norm") == pytest.approx(norms, rel=1e-3)


def test_the_penalty_of_a_table_is_the_slope_of_what_a_decoder_explains():
    inputs, codes = torch.randn(2, 12, 5, generator=torch.manual_seed(0))
    explained_by_a_ridge_decoder(inputs, codes.requires_grad_()).backward()
    found = narrow.reconstruction_gradient({"features": inputs.numpy()}, codes.detach().numpy())
    assert found == pytest.approx(12 * codes.grad.numpy(), abs=1e-5)


def test_the_audit_reads_an_encoders_tokens_and_far_fewer_behind_a_narrow_cut(texts, tmp_path):
    job = texts | {
        "data.train": str(write_data(tmp_path / "more", TEXT, 400)),
        "train.batch_size": 50,
        "train.steps": 1,
    }
    wide, cut = (
        audit(train(job | more, tmp_path / name).path, "last", Effort(canaries=4))
        for name, more in (("wide", {"model.embedding_blocks": 1}), ("cut", NARROW))
    )
    assert wide["attacks"]["trained inverter"] > 0.95 and 0.6 > cut["recovered"] > cut["blind_guess"] > 0.05
    assert wide["secrets"]["card"]["planted"] == 1


def test_the_audit_rebuilds_a_tables_columns_and_fewer_behind_a_narrow_cut(table, tmp_path):
    wide, cut = (
        audit(train(table | more, tmp_path / name).path, "last", Effort())
        for name, more in (("wide", {}), ("cut", {"privacy.narrow": 2}))
    )
    assert wide["unit"] == "columns" and wide["recovered"] > 0.9 > 0.6 > cut["recovered"]


@pytest.mark.slow
def test_images_are_rebuilt_from_their_patches_and_a_detector_is_said_to_have_no_attack(tmp_path):
    for task in ("image-classification", "detection"):
        (tmp_path / task).mkdir()
    job = make_job(tmp_path / "image-classification", "image-classification") | {
        "train.steps": 1,
        "train.batch_size": 20,
    }
    job |= {"data.train": str(write_data(tmp_path / "more", "image-classification", 160))}
    wide, cut = (
        audit(train(job | more, tmp_path / name).path, "last", Effort())
        for name, more in (("wide", {}), ("cut", {"privacy.narrow": 2}))
    )
    # This tiny model sends 32 numbers for a patch of 192, so not all of it can come back.
    assert wide["unit"] == "pixels" and wide["recovered"] > 0.5 > cut["recovered"]
    with pytest.raises(
        InputError, match="cannot be checked, so the job is refused; splitfl has no attack on a detector"
    ):
        train(make_job(tmp_path / "detection", "detection") | {"privacy.max_recovered": 1}, tmp_path / "run")


def test_pretraining_is_the_job_with_a_frozen_backbone_and_the_run_starts_from_its_ends(job, tmp_path):
    job, tap = job | on("torch") | {"model.embedding_blocks": 1, "train.checkpoint_every": 1}, Tap()
    by_hand = {"train.steps": 10, "train.frozen": "backbone", "optimizer.decay_steps": 10, "optimizer.warmup_steps": 1}
    expected = train(job | by_hand, tmp_path / "by-hand").weights(roles=["embedding", "head"])
    job |= {"privacy.warmup_steps": 10, "train.steps": 3, "train.keep_checkpoints": 9}
    run = train(job, tmp_path / "run", network=tap)
    # The first update has a learning rate of zero.
    assert_identical(run.weights(1, ["embedding", "head"]), expected)
    assert_identical(load_file(run.path / "head" / "warmup.safetensors"), run.weights(1, ["head"]))
    assert len(tap.payloads("backbone", "head", "gradients")) == 3
    train(job | {"train.steps": 2}, tmp_path / "resumed")
    assert_identical(train(job, tmp_path / "resumed").weights(), run.weights())
    with pytest.raises(InputError, match=r"started with privacy\.warmup_steps = 10, not 11"):
        train(job | {"privacy.warmup_steps": 11}, tmp_path / "resumed")


def test_the_gate_refuses_before_a_byte_is_sent_and_lets_a_defended_job_pass(table, tmp_path):
    job, tap = table | {"privacy.max_recovered": 0.6}, Tap()
    with pytest.raises(InputError, match=r"recovers 9\d\.\d% of the columns, and privacy.max_recovered allows 60.0%"):
        train(job, tmp_path, network=tap)
    assert tap.traffic == []
    assert len(train(job | {"privacy.narrow": 2, "privacy.warmup_steps": 5}, tmp_path).losses) == 6
    assert json.loads((tmp_path / "head" / "preflight.json").read_text())["findings"]["recovered"] < 0.6


def test_the_gate_passes_nothing_that_it_has_not_attacked(tmp_path):
    job = make_job(tmp_path, "seq2seq") | {"privacy.activations": {"clip": 1, "noise": 9}, "privacy.max_recovered": 0.9}
    with pytest.raises(InputError, match="this model's gradients carry its text"):
        train(job, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.extended
def test_launch_applies_the_gate_for_secrets_before_it_calls_the_provider(shell, ports, tmp_path):
    job = ["launch", "--set=train.steps=1", "--set=privacy.max_recovered.secrets=0.1", "--out=run"]
    job += [f"--set={key}={value}" for key, value in on("torch").items()]
    assert "100.0% of the audit's planted secrets" in shell.run(*job, f"--provider={ports.take()}", status=2)
    masked = "--set=privacy.mask.model=null", "--set=privacy.warmup_steps=2"
    assert "within privacy.max_recovered" in shell.run(*job, *masked)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.narrow": 8}, "privacy.narrow is only for image-classification, text-classification and tables"),
        ({"privacy.mask": True, "model.family": "tabular"}, "privacy.mask is for text"),
        ({"privacy.warmup_steps": 1, "owners": ["north", "south"]}, "set federation.ends: private"),
        ({"privacy.max_recovered": 5}, "privacy.max_recovered.data is 5"),
    ],
)
def test_a_defence_that_does_not_fit_the_job_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_task(resolve(build(settings), "head"), None)

"""`model.backbones: 0`: each owner runs the whole model, and only secure sums travel."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import splitfl
from splitfl.job.load import build
from splitfl.launch import verify
from tests.support import tasks
from tests.support.hub import on
from tests.support.jobs import assert_close, assert_identical, train
from tests.support.own import own_job
from tests.support.owners import OWNERS, batches, federation
from tests.support.taps import Tap
from tests.support.unsplit import Unsplit

ALONE = {"model.backbones": 0}
RATES = {"lr": 3e-3, "warmup": 2, "decay_steps": 30}
CUTS = {"activations", "gradients", "rows", "row_gradients"}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return federation(tmp_path_factory.mktemp("owners")) | ALONE


def model_of(run, owner):
    return run.weights(roles=[f"{owner}-embedding", f"{owner}-head"])


def with_owners(job):
    """Each has the job's rows, and draws its batches from them as the others do."""
    files = {f"owners.{owner}.train": job["data.train"] for owner in OWNERS}
    return {key: value for key, value in job.items() if key != "data.train"} | files


def test_three_owners_get_the_model_of_the_pooled_rows(settings, tmp_path):
    first = model_of(train(settings | {"train.steps": 0}, tmp_path / "first"), "east")
    run = train(settings | {"train.steps": 12, "train.micro_batches": 2, "model.embedding_blocks": 1}, tmp_path / "run")
    pooled = Unsplit(first)
    steps = zip(*(batches(settings, owner, 12) for owner in OWNERS), strict=True)
    losses, _ = pooled.train([[row for rows in step for row in rows] for step in steps], **RATES)
    assert run.losses == pytest.approx(losses, abs=1e-5)
    assert_close(model_of(run, "east"), pooled.weights())
    assert_identical(model_of(run, "south"), model_of(run, "east"))


def test_averaged_ends_are_the_mean_of_what_each_owner_would_learn_alone(settings, tmp_path):
    job = settings | {"federation.ends": "averaged", "federation.average_every": 3, "train.steps": 3}
    job |= {"optimizer.clip_norm": None, "optimizer.type": "sgd", "optimizer.lr": 0.1}
    common = {key: value for key, value in job.items() if not key.startswith(("owners.", "federation."))}
    alone = [
        train(common | {"data.train": job[f"owners.{owner}.train"]}, tmp_path / owner).weights() for owner in OWNERS
    ]
    run = train(job, tmp_path / "run")
    rows = json.loads((run.path / "manifest.json").read_text())["rows"]
    shares = [rows[owner] for owner in OWNERS]
    mean = {name: np.average([own[name] for own in alone], 0, shares) for name in alone[0]}
    assert_close(model_of(run, "north"), mean)


def test_no_tensor_of_a_cut_leaves_its_owner(settings, tmp_path):
    tap = Tap()
    train(settings | {"train.steps": 2}, tmp_path, network=tap)
    links = {(sender, receiver) for sender, receiver, _ in tap.traffic}
    bodies = {link: {frame.WhichOneof("body") for frame in tap.frames(*link[::-1])} for link in links}
    carrying = {frozenset(link) for link, kinds in bodies.items() if kinds & CUTS}
    assert carrying == {frozenset((f"{owner}-embedding", f"{owner}-head")) for owner in OWNERS}
    assert all("scheduler" in link for link in links if frozenset(link) not in carrying)


@pytest.mark.parametrize(
    "task",
    [pytest.param(task, marks=() if task == "text-classification" else pytest.mark.extended) for task in tasks.MODELS],
)
def test_each_task_learns_what_it_would_with_a_provider(tmp_path, task):
    job = with_owners(tasks.make_job(tmp_path, task)) | {"train.steps": 2, "model.embedding_blocks": 0}
    job |= {"model.head_blocks": 0, "lora.rank": 0 if task == "detection" else 2}
    ours, theirs = train(job | ALONE, tmp_path / "ours"), train(job, tmp_path / "theirs")
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5)
    splitfl.Run(ours.path, "south").export(tmp_path / "export")
    expected = tasks.Plain(tmp_path / "export", task).evaluation_loss(Path(job["data.eval"]), 4)
    assert ours.lines("eval")[-1]["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_head_runs_a_custom_models_backbone_too(tmp_path, engine):
    job = with_owners(own_job(tmp_path, engine)) | {"train.steps": 3, "optimizer.type": "sgd"}
    ours, theirs = train(job | ALONE, tmp_path / "ours"), train(job, tmp_path / "theirs")
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5)
    assert_close(splitfl.Run(ours.path, "east").weights(), splitfl.Run(theirs.path, "east").weights())


def test_a_table_learns_what_it_would_with_a_provider(tmp_path):
    (tmp_path / "a.csv").write_text("age,labels\n" + "".join(f"{age},{age > 4}\n" for age in range(10)))
    job = with_owners(on("torch") | {"model.family": "tabular", "data.train": str(tmp_path / "a.csv")})
    job |= {"train.steps": 4, "train.batch_size": 8}
    assert train(job | ALONE, tmp_path / "a").losses == pytest.approx(train(job, tmp_path / "b").losses, abs=1e-5)


def test_an_owner_uses_the_model_with_nothing_but_its_own_folders(tmp_path):
    (tmp_path / "a.txt").write_text("The van waits at the depot. " * 20)
    job = with_owners(on("torch") | {"data.train": str(tmp_path / "a.txt"), "data.eval_fraction": 0.2}) | ALONE
    run = train(job | {"train.steps": 2, "train.batch_size": 2}, tmp_path / "run")
    for role in ("embedding", "head"):
        shutil.copytree(run.path / f"north-{role}", tmp_path / "site" / f"north-{role}")
    own, whole = splitfl.Run(tmp_path / "site"), splitfl.Run(run.path, "east")
    assert own.generate("The van", max_tokens=4) == whole.generate("The van", max_tokens=4)
    assert own.evaluate()["loss"] == pytest.approx(run.lines("eval")[-1]["owners"]["north"]["loss"])


def test_verify_compares_it_with_the_unsplit_model(settings, tmp_path):
    assert verify.compare(build(settings), 2, tmp_path).beyond(1e-4) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"provider.address": "127.0.0.1:1"}, "provider is for a job with a provider"),
        ({"privacy.max_recovered": 0.2}, "privacy.max_recovered is for a job with a provider"),
        ({"parties.backbone.device": "gpu"}, "set parties.head.device"),
        ({"train.frozen": "backbone"}, "train.frozen names backbone, but"),
        ({"lora.rank": 2, "lora.parties": "backbone"}, "lora.parties names backbone, but"),
    ],
)
def test_a_setting_for_the_absent_provider_is_not_passed_over(settings, tmp_path, change, message):
    with pytest.raises(splitfl.InputError, match=message):
        train(settings | change, tmp_path)

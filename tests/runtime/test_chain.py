"""A chain of backbones gives what one backbone gives."""

import shutil

import pytest
from safetensors.numpy import load_file

import splitfl
from splitfl.job.load import build
from splitfl.launch.verify import compare
from splitfl.privacy.audit.run import audit
from splitfl.privacy.audit.subject import Effort
from splitfl.reporting.page import render
from splitfl.runs.stored import StoredRun
from tests.support.hub import on
from tests.support.jobs import assert_close, assert_identical, train
from tests.support.own import own_job

CHAIN = ["backbone-1", "backbone-2", "backbone-3"]
MIXED = {"model.backbones": 3, "parties.backbone-2.engine": "mindspore", "parties.backbone-3.loss_scale.initial": 64}


@pytest.fixture(scope="module")
def settings(job):
    shape = {"model.num_layers": 5, "data.tokenizer": "bytes", "train.steps": 20, "train.micro_batches": 2}
    return job | on("torch") | shape


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    return [train(settings | more, tmp_path_factory.mktemp("run")) for more in (MIXED, {})]


def test_three_backbones_on_mixed_engines_give_one_backbones_run(runs):
    chain, single = runs
    assert chain.losses == pytest.approx(single.losses, abs=1e-5)
    assert chain.column("loss", "eval") == pytest.approx(single.column("loss", "eval"), abs=1e-5)
    assert_close(chain.weights(), single.weights())
    blocks = [{name.split(".")[1] for name in chain.weights(roles=[party])} for party in CHAIN]
    assert blocks == [{"0", "1"}, {"2"}, {"3"}]


def test_a_chain_is_evaluated_exported_and_reported_and_writes_the_same_text(runs, tmp_path):
    chain, single = (splitfl.Run(run.path) for run in runs)
    assert chain.evaluate() == chain.evaluations[-1]
    assert chain.generate("01", max_tokens=12) == single.generate("01", max_tokens=12) != ""
    assert all(words in render([chain.path]) for words in ("backbone-2 to backbone-3", "backbone-3 to head"))

    copy = shutil.copytree(chain.path, tmp_path / "copy")
    for party, place in zip(CHAIN, ("host/backbone-1", "host/backbone-2", "renamed"), strict=True):
        shutil.move(copy / party, tmp_path / place)
    file = StoredRun(copy, elsewhere={"backbone": [tmp_path / "host", tmp_path / "renamed"]}).export(tmp_path / "model")
    assert_identical(load_file(file), runs[0].weights())


def test_the_audit_reads_a_chain_as_it_reads_one_backbone(runs, job):
    chain, single = (
        audit(run.path, "last", Effort(64, canaries=0, public_text=[job["data.eval"]]))["attacks"] for run in runs
    )
    assert chain == pytest.approx(single, abs=0.05)


def test_lora_and_a_frozen_link_of_the_chain_give_the_unsplit_model(pretrained, tmp_path):
    settings = pretrained("llama") | on("torch") | {"model.backbones": 3, "lora.rank": 2}
    settings |= {"train.frozen": ["embedding", "backbone-1"], "lora.parties": ["backbone-2", "head"]}
    assert compare(build(settings), 4, tmp_path).beyond(1e-5) == []
    trained = splitfl.Run(tmp_path).steps[0]["bytes"]
    assert "backbone-3>backbone-2" in trained and "backbone-2>backbone-1" not in trained


def test_codecs_apply_at_every_cut(settings, tmp_path):
    chain = settings | {"model.backbones": 2, "train.steps": 2, "data.eval": None}
    raw = train(chain, tmp_path / "raw")
    coded = train(chain | {"wire.activations": "q8", "wire.gradients": "q8"}, tmp_path / "coded")
    before, after = (run.column("bytes")[0] for run in (raw, coded))
    assert [link for link in before if before[link] < 3 * after[link]] == ["embedding>head", "head>embedding"]
    assert coded.losses == pytest.approx(raw.losses, abs=0.01)


def test_a_factory_is_told_which_backbone_to_build(tmp_path):
    settings = own_job(tmp_path, on("torch")) | {"model.backbones": 2}
    with pytest.raises(splitfl.InputError, match="on_torch needs an argument named party"):
        train(settings, tmp_path / "refused")
    assert (
        compare(build(settings, {"model.family": "tests.support.own:chained"}), 6, tmp_path / "run").beyond(1e-5) == []
    )
    assert "backbone-2.weight" in splitfl.Run(tmp_path / "run").weights()


def test_a_chain_that_does_not_fit_the_model_or_the_run_is_refused(settings, runs):
    with pytest.raises(splitfl.InputError, match=r"leave 4 for model.backbones \(5\)"):
        train(settings | {"model.backbones": 5}, runs[1].path)
    with pytest.raises(splitfl.InputError, match=r"started with model\.backbones = 1, not 2"):
        train(settings | {"model.backbones": 2}, runs[1].path)

"""Training on the device gives what it gives on a CPU, and the same bits when a step is replayed."""

import functools
import random

import numpy as np
import pytest
import torch

from splitfl.job.load import build
from splitfl.privacy.audit.run import audit
from splitfl.privacy.dp import mechanism
from splitfl.tasks import registry
from tests.gpu.jobs import BUILDERS, LORA, everywhere, job_named, on_gpu
from tests.privacy.dp.support import fixed_noise, write_lines
from tests.support import audits, own
from tests.support.commands import command
from tests.support.jobs import assert_close, assert_same_run, train, write_job
from tests.support.stages import Probe

# transformers matches a detector's boxes to the objects on the host, and checks them there.
JOBS = [pytest.param(name, marks=[pytest.mark.waits(12)] if name == "detection" else []) for name in BUILDERS]
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 5e-3}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return functools.cache(lambda name: job_named(name, tmp_path_factory.mktemp("job")))


@pytest.fixture(scope="module")
def on_a_cpu(jobs, tmp_path_factory):
    return functools.cache(lambda name: train(jobs(name), tmp_path_factory.mktemp("cpu")))


def test_every_task_that_runs_on_a_device_has_a_job(jobs):
    found = {registry.task_of(registry.described(build(jobs(name)))).name for name in BUILDERS}
    assert found == set(registry.tasks()) - {"scorecard"}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_as_on_a_cpu(jobs, on_a_cpu, tmp_path, name, precision):
    scale = everywhere(loss_scale={"initial": 16}) if precision == "fp16" else {}
    run, expected = train(jobs(name) | on_gpu(precision) | scale, tmp_path), on_a_cpu(name)
    steps = slice(None) if precision == "fp32" else slice(1)
    tolerance = TOLERANCES[precision]
    if name in ("grpo", "detection") and precision != "fp32":  # Some other tokens are drawn, or other boxes matched.
        tolerance = 0.06
    assert run.losses[steps] == pytest.approx(expected.losses[steps], rel=tolerance, abs=tolerance)
    assert run.column("grad_norm")[steps] == pytest.approx(expected.column("grad_norm")[steps], rel=5 * tolerance)
    if precision == "fp32":
        assert run.column("loss", "eval") == pytest.approx(expected.column("loss", "eval"), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("pangu", {"model.dropout": 0.1} | everywhere(recompute=True)),
        ("mistral, lora", {"lora.dropout": 0.1, "wire.activations": "q4", "wire.gradients": "entropy:3"}),
        ("text-classification", {"model.dropout": 0.1}),
        ("own model", {}),
        ("grpo", {}),
    ],
)
def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(jobs, tmp_path, name, settings):
    job = jobs(name) | on_gpu("bf16") | settings | {"train.eval_every": 1}
    train(job | {"train.steps": 1}, tmp_path / "resumed")
    assert_same_run(train(job, tmp_path / "resumed"), train(job, tmp_path / "straight"))


@pytest.mark.parametrize("kind", ["int8", pytest.param("nf4", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_quantised_weights_train_as_on_a_cpu(jobs, tmp_path, name, kind):
    job = jobs(name) | LORA | everywhere(frozen_precision=kind)
    run, expected = train(job | on_gpu(), tmp_path / "gpu"), train(job, tmp_path / "cpu")
    assert run.losses == pytest.approx(expected.losses, rel=1e-3)
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=2e-2)
    assert train(job | on_gpu("bf16"), tmp_path / "bf16").losses == pytest.approx(expected.losses, rel=3e-2)


@pytest.mark.parametrize("codec", ["raw", "fp16"])
def test_each_party_has_its_own_loss_scale(jobs, on_a_cpu, tmp_path, codec):
    scales = {"parties.backbone.loss_scale.initial": 8, "parties.head.loss_scale.initial": 64}
    run = train(jobs("llama") | on_gpu() | scales | {"wire.gradients": codec}, tmp_path)
    assert run.column("grad_norm") == pytest.approx(on_a_cpu("llama").column("grad_norm"), rel=1e-3)


@pytest.mark.parametrize("codec", ["raw", "q8"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_overflow_skips_the_step_and_lowers_only_the_scale_where_it_arose(jobs, tmp_path, monkeypatch, phase, codec):
    probe = Probe(monkeypatch, {2: ("backbone", phase)})
    job = jobs("llama") | {"train.steps": 3, "wire.activations": codec, "wire.gradients": codec}
    run = train(job | on_gpu() | everywhere(loss_scale={"initial": 16}), tmp_path)
    assert set(probe.fired) == {2} and run.column("skipped") == [False, True, False]
    assert run.column("loss_scale")[-1] == {"embedding": 16, "backbone": 8, "head": 16}


@pytest.mark.parametrize(
    "defence", [{"privacy.activations": {"clip": 0.5, "noise": 0}}, {"privacy.gradients": {"clip": 0.1, "noise": 0}}]
)
def test_a_defence_works_as_on_a_cpu(jobs, on_a_cpu, tmp_path, defence):
    run, expected = (
        train(jobs("llama") | on_gpu() | defence, tmp_path / "gpu"),
        train(jobs("llama") | defence, tmp_path / "cpu"),
    )
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-3)
    assert run.column("grad_norm") != pytest.approx(on_a_cpu("llama").column("grad_norm"), rel=1e-2)


def drawing(role):
    """A model whose backbone draws on the host, from each generator that there is."""

    def disturb(_module, _inputs, outputs):
        noise = torch.rand(8) * random.random() * np.random.random()
        return outputs | {"hidden": outputs["hidden"] + noise.to(outputs["hidden"].device)}

    module = own.on_torch(role)
    if role == "backbone":
        module.register_forward_hook(disturb)
    return module


def test_a_module_that_draws_on_the_host_replays(jobs, on_a_cpu, tmp_path):
    job = jobs("own model") | on_gpu() | {"model.family": f"{__name__}:drawing"}
    first, second = train(job, tmp_path / "first"), train(job, tmp_path / "second")
    assert_same_run(first, second)
    assert first.losses != pytest.approx(on_a_cpu("own model").losses, rel=1e-3)


@pytest.mark.parametrize("name", ["llama", "text-classification", "grpo"])
def test_verify_finds_the_split_model_to_be_the_unsplit_one(jobs, tmp_path, name):
    output = command("verify", "-c", write_job(tmp_path / "job.yaml", jobs(name) | on_gpu()))
    assert "gives the result of the unsplit model" in output


@pytest.mark.parametrize(("name", "precision"), [("llama", "fp32"), ("llama", "bf16"), ("text-classification", "fp32")])
def test_dp_sgd_clips_as_on_a_cpu(jobs, tmp_path, monkeypatch, name, precision):
    fixed_noise(monkeypatch, 0)
    monkeypatch.setattr(mechanism, "sample", lambda *_: np.arange(3))
    job = jobs(name)
    if name == "llama":
        records = write_lines(tmp_path / "records.jsonl", [{"text": f"RECORD {n}" + "!" * n} for n in range(8)])
        job = job | {"data.train": records, "data.eval": None, "data.tokenizer": "bytes", "data.eod_id": None}
    job = job | LORA | {"privacy.dp.epsilon": 2, "optimizer.type": "sgd", "train.steps": 1}
    runs = train(job | on_gpu(precision), tmp_path / "gpu"), train(job, tmp_path / "cpu")
    ours, theirs = ({name: m for name, m in run.tensors("optimizer").items() if m.any()} for run in runs)
    assert_close(ours, theirs, 1e-3 if precision == "fp32" else 0.1)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_an_audit_attacks_as_strongly_as_on_a_cpu(tmp_path, family):
    job = audits.job_on(family, tmp_path)
    ours, theirs = train(job | on_gpu("bf16"), tmp_path / "gpu"), train(job, tmp_path / "cpu")
    found, expected = (audit(run.path, "last", audits.EFFORT)["attacks"] for run in (ours, theirs))
    assert found == pytest.approx(expected, abs=0.05)

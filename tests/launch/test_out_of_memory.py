"""A device that runs out of memory ends its job once, with the settings that would fit."""

import re

import pytest
import torch

from splitfl.core.errors import RunError
from splitfl.engines.memory import is_out_of_memory
from splitfl.engines.torch.stage import TorchStage
from splitfl.job.load import build
from splitfl.planning.estimate import estimate, resolved
from tests.support import own
from tests.support.hub import on
from tests.support.jobs import ROOT, train, write_job


def greedy(role):
    """Its backbone runs out of memory in its first forward, on every rank."""

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    module = own.on_torch(role)
    if role == "backbone":
        module.register_forward_pre_hook(run_out)
    return module


def needs(settings):
    backbone = estimate(resolved(build(settings))).parties["backbone"]
    return backbone.state + backbone.activations


@pytest.mark.parametrize("share", [0.7, 1.2], ids=["the plan knew", "the plan was too low"])
def test_the_settings_that_it_names_need_less_than_there_is(job, tmp_path, monkeypatch, share):
    settings = job | on("torch") | {"train.batch_size": 16, "data.seq_length": 256}
    room, forward = round(share * needs(settings)), TorchStage.forward

    def failing(stage, micro, inputs):
        if stage._spec.party.name == "backbone":
            raise torch.OutOfMemoryError
        return forward(stage, micro, inputs)

    monkeypatch.setattr(TorchStage, "forward", failing)
    monkeypatch.setattr("splitfl.engines.torch.gpu.room", lambda: room)
    with pytest.raises(RunError, match="the backbone ran out of memory on its device") as caught:
        train(settings, tmp_path)
    advice = dict(re.findall(r"--set (\S+)=(\S+)", str(caught.value)))
    assert caught.value.public and needs(settings | advice) < min(room, needs(settings))


def test_an_error_that_arose_from_a_lack_of_memory_counts_as_one():
    later = RuntimeError("the capture has failed")
    assert not is_out_of_memory(later)
    later.__context__ = torch.OutOfMemoryError()
    assert is_out_of_memory(later)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.extended)])
def test_nothing_is_started_again_and_the_owner_is_told(shell, ports, tmp_path, ranks):
    settings = own.own_job(tmp_path, on("torch")) | {"model.family": f"{__name__}:greedy"} | ports.addresses()
    arguments, env = ["-c", write_job(tmp_path / "job.yaml", settings)], {"PYTHONPATH": str(ROOT)}
    if ranks:
        provider = shell.start_role("backbone", *arguments, "--ranks", ranks, env=env)
    else:
        provider = shell.start("launch", *arguments, "--site=provider", env=env)
    owner = shell.start("launch", *arguments, "--site=owner", "--out=owner", env=env)
    for output in (provider.wait(1), owner.wait(1)):
        assert "the backbone ran out of memory on its device; raise train.micro_batches" in output
        assert "Starting it again" not in output

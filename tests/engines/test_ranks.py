"""A backbone under torchrun or msrun, against the same job on one rank. The owner's roles run in this process."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import numpy as np
import pytest

from splitfl.core.control import Control
from splitfl.core.errors import InputError
from splitfl.engines.ranks.rows import Shares
from splitfl.engines.ranks.world import is_from_a_collective
from splitfl.engines.stage import MicroBatch
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.launch import rank_launcher
from splitfl.launch.ranks import launchers_engine, stage_for
from splitfl.launch.ranks import spread as start_ranks
from splitfl.launch.threads import Threads
from splitfl.launch.training import main_of
from splitfl.tasks.registry import described, load_task
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.mailbox import Interrupted, Mailbox
from tests.support.hub import on
from tests.support.jobs import Run, assert_close, assert_same_run, train, write_job
from tests.support.own import own_job
from tests.support.processes import until
from tests.support.ranks import ENV, Spread
from tests.support.stages import Probe

UNEVEN = {"train.batch_size": 7, "train.micro_batches": 2}
RANK = ("RANK", "RANK_ID")
slow = pytest.mark.slow
BOTH = pytest.mark.parametrize("name", ["torch", pytest.param("mindspore", marks=slow)])


@pytest.fixture
def spread(shell, ports, tmp_path):
    return Spread(shell, ports, tmp_path)


def assert_like(ours, theirs, tolerance=1e-4):
    for column, kind in (("loss", "train"), ("grad_norm", "train"), ("loss", "eval")):
        expected = {line["step"]: line[column] for line in theirs.lines(kind) if line[column] is not None}
        found = {line["step"]: line[column] for line in ours.lines(kind) if line["step"] in expected}
        assert found == pytest.approx(expected, rel=tolerance)
    assert_close(ours.weights(), theirs.weights(), 10 * tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", pytest.param("mindspore", marks=pytest.mark.extended)])
def test_two_ranks_take_over_from_one_and_back_through_an_overflow_at_one(job, spread, tmp_path, monkeypatch, name):
    settings = job | on(name) | UNEVEN | {"parties.backbone.loss_scale.initial": 64, "optimizer.ema_decay": 0.9}
    train(settings | {"train.steps": 2}, tmp_path / "run")
    spread.train(settings | {"train.steps": 7}, tmp_path / "run", faults={4: "overflow"})
    ours = train(settings | {"train.steps": 10}, tmp_path / "run")
    assert [line["overflow"] for line in ours.lines("train") if line["skipped"]] == [["backbone"]]
    assert ours.column("loss_scale")[-1]["backbone"] == 32
    Probe(monkeypatch, {4: ("backbone", "backward")})
    train(settings | {"train.steps": 7}, tmp_path / "one")
    assert_like(ours, train(settings | {"train.steps": 10}, tmp_path / "one"))


@slow
@pytest.mark.parametrize("name", ["torch", pytest.param("mindspore", marks=pytest.mark.extended)])
@pytest.mark.parametrize(
    "more",
    [
        pytest.param(UNEVEN, marks=pytest.mark.extended),
        {"train.batch_size": 3, "train.micro_batches": 3, "lora.parties": "backbone"},
    ],
)
def test_lora_on_two_ranks_also_with_fewer_rows_than_ranks(pretrained, spread, tmp_path, name, more):
    settings = pretrained("llama") | on(name) | more | {"lora.rank": 3, "lora.dropout": 0.2}
    if more is not UNEVEN:
        settings |= {"train.frozen": ["embedding"], "parties.backbone.recompute": True}
        settings |= {"parties.backbone.reduce": "micro_batch"}
    assert_like(spread.train(settings, tmp_path / "two"), train(settings, tmp_path / "one"))


@slow
@pytest.mark.extended
def test_a_gemma_gets_torchrun_whatever_the_engine_and_trains_as_on_one_rank(pretrained, spread, tmp_path):
    settings = pretrained("gemma2") | on("mindspore") | UNEVEN | {"optimizer.ema_decay": 0.9}
    assert_like(spread.train(settings, tmp_path / "two", is_direct=False), train(settings, tmp_path / "one"))


@pytest.mark.extended
@slow
@BOTH
def test_a_custom_model_on_three_ranks(spread, tmp_path, name):
    settings = own_job(tmp_path, on(name))
    assert_like(spread.train(settings, tmp_path / "three", ranks=3), train(settings, tmp_path / "one"))


@pytest.mark.extended
@slow
@pytest.mark.parametrize("name", ["torch", pytest.param("mindspore", marks=pytest.mark.extended)])
def test_a_rank_killed_in_mid_step_and_a_broken_link_change_nothing(job, spread, tmp_path, monkeypatch, name):
    settings = job | on(name) | UNEVEN | {"model.dropout": 0.1, "train.steps": 8, "train.checkpoint_every": 2}
    calm, send, broke = spread.train(settings, tmp_path / "calm"), Mailbox.send_tensors, threading.Event()

    def breaking(self, peer, body, step, index, *rest):
        """Once the backbone has one backward behind it, and another forward in flight."""
        if (self.name, body, step, index) == ("head", "gradients", 7, 1) and not broke.is_set():
            broke.set()
            threading.Event().wait(1)
            raise Interrupted("a link broke")
        send(self, peer, body, step, index, *rest)

    monkeypatch.setattr(Mailbox, "send_tensors", breaking)
    disturbed = spread.train(settings, tmp_path / "disturbed", faults={4: "kill"})
    assert (tmp_path / "kill").exists() and broke.is_set()
    assert_same_run(disturbed, calm)


@slow
@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.extended)])
def test_each_of_two_ranks_holds_half_of_the_weights_and_moments(job, spread, tmp_path, precision):
    settings = job | on("torch") | {"model.hidden_size": 128, "parties.backbone.precision": precision, "train.steps": 3}
    run = spread.train(settings, tmp_path / "two", faults={"weigh": True})
    whole = sum(a.nbytes for kind in ("weights", "optimizer") for a in run.tensors(kind, roles=["backbone"]).values())
    assert [int((tmp_path / f"bytes-{rank}").read_text()) / whole for rank in (0, 1)] == pytest.approx([0.5] * 2, 0.05)
    assert run.losses == pytest.approx(train(settings, tmp_path / "one").losses, rel=2e-3)


@slow
@pytest.mark.parametrize("name", ["torch", pytest.param("mindspore", marks=pytest.mark.extended)])
@pytest.mark.extended
def test_ranks_outlast_a_kill_and_save_on_a_signal_however_impatient_their_launcher(job, shell, ports, tmp_path, name):
    settings = job | on(name) | ports.addresses() | {"train.steps": 10**6, "train.checkpoint_every": 2}
    config, run = build(settings), Run(tmp_path / "run")
    arguments = ["-c", write_job(tmp_path / "job.yaml", settings), "--out", run.path, "--ranks", 2]
    impatient = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    mains = {role: main_of(role, config, run.path, Control()) for role in ("scheduler", "embedding", "head")}
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        owner = pool.submit(Threads(config, control := Control(), GrpcNetwork(config)).run, mains, run.path)
        stack.callback(control.stop.set)
        backbone = shell.start_role("backbone", *arguments, env=ENV | impatient)
        until(lambda: len(run.losses) > 2 or backbone.popen.poll() is not None, 240)
        next(one for one in backbone.popen.children(recursive=True) if "1" in map(one.environ().get, RANK)).kill()
        until(lambda: (run.path / "recoveries.jsonl").exists() and len(run.losses) > run.committed[-1], 240)
        for process in (backbone.popen, *backbone.popen.children(recursive=True)):  # As systemd does.
            process.send_signal(signal.SIGINT)
        assert backbone.popen.wait(240) == 0 and "restart 1 of" in backbone.output
        owner.result()
    assert run.committed[-1] == len(run.losses) > 2


@slow
def test_wrong_input_at_a_rank_exits_2_without_a_restart(shell):
    settings = ["--set=parties.backbone.engine=torch", "--set=parties.backbone.listen=0.0.0.0:7401"]
    output = shell.start_role("backbone", *settings, "--ranks", 2, env=ENV).wait(2)
    assert output.count("is not a loopback address") == 1


def test_only_a_collectives_failure_passes_for_a_lost_rank():
    import torch

    from splitfl.engines.torch.group import TorchGroup

    with pytest.raises(RuntimeError, match="broadcast") as shapes:
        torch.ones(1).add_(torch.ones(3))
    assert not is_from_a_collective(shapes.value)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError) as lost:
        patch.setattr(torch.distributed, "broadcast", Mock(side_effect=RuntimeError("Connection closed by peer")))
        TorchGroup.broadcast(None, np.zeros(1, np.int32))
    assert is_from_a_collective(lost.value)


@pytest.mark.extended
@slow
def test_two_ranks_serve_the_text_that_one_gives(spread, ports, tmp_path):
    run = train(on("torch") | ports.addresses() | {"train.steps": 20}, tmp_path / "run").path
    spread.start_backbone("torch", "serve", run, "--role", "backbone")
    for role in ("embedding", "head"):
        spread.shell.start("serve", run, "--role", role)
    asking = ["generate", run, "--prompt", "The ", "--max-tokens", 12, "--temperature", 1]
    assert spread.shell.run(*asking, "--live").endswith(spread.shell.run(*asking))


@pytest.mark.parametrize(("rows", "ranks"), [(7, 2), (3, 4), (1, 3), (8, 4)])
def test_every_row_counts_once(rows, ranks):
    shares, x = Shares(MicroBatch(1, 0, range(5, 5 + rows), True), ranks), np.arange(1, rows + 1, dtype="f4")
    parts = [shares.inputs({"x": x}, rank) for rank in range(ranks)]
    assert [list(shares.micro_batch(rank).rows) for rank in range(ranks)] == [list(part["x"] + 4) for part in parts]
    outputs = shares.outputs([part | {"mean": np.asarray(part["x"].mean())} for part in parts])
    assert list(outputs["x"]) == list(x) and outputs["mean"] == pytest.approx(x.mean())
    gradients = [shares.output_gradients({"x": x, "mean": np.ones(())}, rank) for rank in range(ranks)]
    assert sum(part["x"].sum() for part in gradients) == x.sum()
    assert shares.input_gradients(gradients)["mean"] == pytest.approx(1)
    with pytest.raises(InputError, match="a row for each example in x"):
        shares.inputs({"x": np.zeros(rows + 1)}, 0)


def test_a_launcher_implies_its_engine_and_is_for_the_backbone_alone(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert launchers_engine(build({}), "backbone") == {"parties.backbone.engine": "torch"}
    with pytest.raises(InputError, match="start it with msrun, or set it to torch"):
        launchers_engine(build(on("mindspore")), "backbone")
    with pytest.raises(InputError, match="start the head without torchrun"):
        launchers_engine(build({}), "head")


def test_a_model_of_transformers_gets_torchrun_where_no_engine_is_set(pretrained, monkeypatch):
    """As at a site that has the model's description and not its files."""
    model = described(build(pretrained("gemma2"))).model
    config = build({"model.family": model.family, "model.task": model.task, "model.hub_config": model.hub_config})
    monkeypatch.setattr(rank_launcher, "run", run := Mock(return_value=0))
    with pytest.raises(SystemExit):
        start_ranks(config, "backbone", 2, Control())
    assert run.call_args.args[0] == "torch"


def test_a_model_of_transformers_refuses_msrun(pretrained, monkeypatch):
    task = load_task(resolve(build(pretrained("gemma2")), "backbone"), None)
    monkeypatch.setenv("MS_ROLE", "MS_WORKER")
    with pytest.raises(InputError, match="start its ranks with torchrun"):
        stage_for(task, Mock())

"""The command line, as real processes over loopback gRPC."""

import json
import shutil
import socket
import subprocess
import sys

import pytest
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

from tests.support.hub import on
from tests.support.jobs import Run, assert_identical, assert_same_run, train, write_job
from tests.support.processes import ROLES


def scalars(run, tag):
    (path,) = (run.path / "tensorboard").iterdir()
    data, found = path.read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [value.simple_value for value in event.summary.value if value.tag == tag]
    return found


@pytest.mark.slow
def test_launch_gives_the_run_of_simulate_and_eval_and_export_read_it(job, tmp_path, shell):
    settings = job | on("torch") | {"model.dropout": 0.1, "train.micro_batches": 2}
    run = Run(tmp_path / "my [bold]run")
    output = shell.run("launch", "-c", write_job(tmp_path / "job.yaml", settings), "--out", run.path)
    assert_same_run(run, train(settings, tmp_path / "simulated"))
    assert "step 6/6" in output and "tokens/s" in output and str(run.path) in output
    assert "warning" not in output.lower() and "error" not in output.lower()
    assert scalars(run, "train/loss") == pytest.approx(run.losses)

    shutil.rmtree(run.path / "cache")  # So that it has progress to keep to itself.
    assert json.loads(shell.run("eval", run.path, "--json")) == run.lines("eval")[-1]
    shell.run("export", run.path, tmp_path / "model")
    assert_identical(load_file(tmp_path / "model" / "model.safetensors"), run.weights())
    assert list(shell.cwd.iterdir()) == []


@pytest.mark.slow
@pytest.mark.extended
def test_the_demo_learns_more_than_letter_frequencies(shell):
    shell.run("launch")
    first, *_, last = Run(shell.cwd / "runs" / "demo").column("ppl", "eval")
    # Letter frequencies alone give a perplexity of about 25 on this text.
    assert last < first / 20 and last < 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["launch", "--set", "train.step=1"], "did you mean train.steps?"),
        (["launch", "--set", "model.num_heads=5"], "must be a multiple of model.num_heads (5)"),
        (["launch", "--set", "data.train=absent.txt"], "no data file matches absent.txt"),
        (["simulate", "-c", "absent\x1b[2J.yaml"], r"absent\x1b[2J.yaml: No such file"),
        (["eval", "absent"], "absent is not a run"),
    ],
)
def test_a_mistake_gets_one_line_and_status_two(shell, arguments, message):
    lines = shell.run(*arguments, status=2).splitlines()
    (line,) = [line for line in lines if not line.startswith(("Tokenising", "Privacy:"))]
    assert line.startswith("error: ") and message in line


def test_a_busy_port_is_named(shell):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {address}" in shell.run(
            "launch", "--set", f"parties.backbone.address={address}", status=2
        )


@pytest.mark.slow
def test_processes_whose_jobs_differ_all_name_the_key(job, tmp_path, shell, ports):
    common = ["-c", write_job(tmp_path / "job.yaml", job | ports.addresses())]
    started = [
        shell.start_role(role, *common, *(["--set", "optimizer.lr=0.5"] if role == "backbone" else []))
        for role in ROLES
    ]
    for process in started:
        assert "optimizer.lr is 0.003 at the embedding but 0.5 at the backbone" in process.wait(status=2)


def test_the_core_imports_no_framework():
    program = "import sys, splitfl.cli.commands; print(sorted({'mindspore', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"

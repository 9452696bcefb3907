"""Real processes, and real signals."""

import json
import os
import signal
import sys

import pytest

from tests.support.hub import on
from tests.support.jobs import Run, assert_same_run, train, write_job
from tests.support.processes import ROLES, advance, child, has_ended, until

ENDLESS = {"train.steps": 10**6}


@pytest.fixture
def settings(job):
    return job | {"model.dropout": 0.1, "train.micro_batches": 2, "train.checkpoint_every": 5, "timeouts.liveness": 3}


def assert_undisturbed(run, settings, folder):
    """`run` was stopped, so it lacks the last evaluation and has its last checkpoint."""
    expected = train(settings | {"train.steps": run.committed[-1]}, folder)
    assert_same_run(train(settings | {"train.steps": run.committed[-1]}, run.path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.extended)])
def test_launch_restarts_each_process_and_stops_cleanly(settings, tmp_path, shell, number):
    run = Run(tmp_path / "run")
    launcher = shell.start("launch", "-c", write_job(tmp_path / "job.yaml", settings | ENDLESS), "--out", run.path)
    advance(run)
    for role in ROLES:
        victim = child(launcher, role)
        victim.send_signal(number)
        until(lambda victim=victim: not victim.is_running())
        advance(run)
    status = json.loads(shell.run("status", run.path, "--json"))
    assert (status["missing"], status["total_steps"]) == ([], 10**6) and status["step"] >= status["checkpoint"] > 0

    children = launcher.popen.children()
    launcher.popen.send_signal(signal.SIGINT)
    output = launcher.wait()
    assert "restart 4 of 10" in output and f"Stopped at step {len(run.losses)} of" in output
    assert not any(process.is_running() for process in children)
    assert "not running" in shell.run("status", run.path)
    assert_undisturbed(run, settings, tmp_path / "expected")


@pytest.mark.slow
@pytest.mark.extended
def test_frozen_processes_are_dropped_and_return_when_they_thaw(settings, tmp_path, shell, ports):
    run, job = Run(tmp_path / "run"), write_job(tmp_path / "job.yaml", settings | ENDLESS | ports.addresses())
    started = {role: shell.start_role(role, "-c", job, "--out", run.path) for role in ROLES[:-1]}
    until(lambda: "is waiting for the head" in started["scheduler"].output)
    assert "missing     head" in shell.run("status", "-c", job)
    started["head"] = shell.start_role("head", "-c", job, "--out", run.path, "--must-finish")
    for role in ROLES:
        advance(run)
        witness = started["backbone" if role == "scheduler" else "scheduler"]
        seen = len(witness.output)
        started[role].popen.suspend()
        until(lambda role=role, witness=witness, seen=seen: f"lost its link to the {role}" in witness.output[seen:])
        started[role].popen.resume()
    advance(run)
    started["backbone"].popen.terminate()
    for role in ROLES:
        assert "topped at step" in started[role].wait(status=int(role == "head"))
    assert run.committed[-1] == len(run.losses)
    assert_undisturbed(run, settings, tmp_path / "expected")


@pytest.mark.slow
@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ctrl_c_in_a_script_saves_and_is_raised(job, tmp_path, shell, processes):
    run, path = Run(tmp_path / "run"), write_job(tmp_path / "job.yaml", job | on("torch") | ENDLESS)
    (tmp_path / "script.py").write_text(
        "import signal, splitfl, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"try: splitfl.train(sys.argv[1], out=sys.argv[2], processes={processes})\n"
        "except KeyboardInterrupt: sys.exit(7)\n"
    )
    script = shell.start(tmp_path / "script.py", path, run.path, command=[sys.executable])
    until(lambda: len(run.losses) > 2)
    script.popen.send_signal(signal.SIGINT)
    script.wait(status=7)
    assert run.committed[-1] == len(run.losses)


@pytest.mark.slow
def test_launch_gives_up_after_its_restarts_and_leaves_nobody(settings, tmp_path, shell):
    launcher = shell.start("launch", "-c", write_job(tmp_path / "job.yaml", settings | ENDLESS), "--max-restarts", 1)
    seen = set()
    for _ in range(2):
        victim = until(lambda: child(launcher, "backbone"))
        seen |= set(launcher.popen.children())
        victim.kill()
        until(lambda victim=victim: not victim.is_running())
    assert "the backbone was killed by signal 9, and --max-restarts (1) is used up" in launcher.wait(status=1)
    assert not any(process.is_running() for process in seen)


@pytest.mark.slow
def test_a_killed_launcher_leaves_nobody(settings, tmp_path, shell):
    launcher = shell.start("launch", "-c", write_job(tmp_path / "job.yaml", settings | ENDLESS), "--out", tmp_path)
    until(lambda: (tmp_path / "backbone" / "live.yaml").exists() and len(launcher.popen.children()) == 4)
    children = launcher.popen.children()
    child(launcher, "backbone").suspend()
    launcher.popen.kill()
    assert until(lambda: all(map(has_ended, children)))


@pytest.mark.slow
def test_a_party_with_bad_data_ends_the_others_and_keeps_its_paths_to_itself(job, tmp_path, shell, ports):
    common = ["-c", write_job(tmp_path / "job.yaml", job | ports.addresses())]
    others = [shell.start_role(role, *common) for role in ROLES[:-1]]
    until(lambda: "is waiting for the head" in others[0].output)
    assert "secret.txt" in shell.start_role("head", *common, "--set", "data.train=secret.txt").wait(status=2)
    for process in others:
        output = process.wait(status=2)
        assert "the head failed" in output and "secret" not in output


@pytest.mark.slow
def test_a_hung_process_ends_and_says_where(tmp_path, shell):
    """Opening a named pipe blocks for ever, as a dead network disk does."""
    run = tmp_path / "run"
    run.mkdir()
    os.mkfifo(run / "metrics.jsonl")
    output = shell.run("launch", "--set", "timeouts.hang=3", "--out", run, "--max-restarts", 0, status=1)
    assert "the scheduler has done nothing for 3 s" in output and "in rewind" in output

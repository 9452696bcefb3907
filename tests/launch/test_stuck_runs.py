"""Runs in one process that are interrupted, hang, exit, or lose their terminal."""

import os
import signal
import subprocess
import sys
import threading

import pytest

import splitfl
from splitfl.transport.memory import MemoryNetwork
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.hub import on
from tests.support.jobs import ROOT, Run, snapshot, write_job
from tests.support.own import own_job
from tests.support.processes import until


@pytest.fixture
def troubled(tmp_path):
    def settings(trouble):
        model = {"model.family": "tests.support.own:troubled", "model.options.folder": str(tmp_path)}
        return own_job(tmp_path, on("torch")) | model | {"model.options.trouble": trouble, "data.eval": None}

    yield settings
    (tmp_path / "go").touch()


def at_work():
    return [thread for thread in threading.enumerate() if thread.name in ("scheduler", "embedding", "backbone", "head")]


@pytest.mark.parametrize(("trouble", "presses"), [("block", 2), ("start", 1)])
def test_an_interrupted_run_keeps_its_folder_until_it_can_write_no_more(troubled, tmp_path, trouble, presses):
    def interrupt():
        until((tmp_path / "reached").exists)
        for _ in range(presses):
            os.kill(os.getpid(), signal.SIGINT)
            until(lambda: signal.getsignal(signal.SIGINT) is signal.default_int_handler)

    settings, usual = troubled(trouble), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            splitfl.train(settings, out=tmp_path / "run")
    finally:
        signal.signal(signal.SIGINT, usual)
    other = [sys.executable, "-m", "splitfl", "simulate", "-c", write_job(tmp_path / "job.yaml", settings)]
    refused = subprocess.run([*other, "--out", tmp_path / "run"], cwd=ROOT, capture_output=True, text=True)
    assert refused.returncode == 2 and "in use by another splitfl process" in refused.stderr

    before = snapshot(tmp_path / "run")
    (tmp_path / "go").touch()
    until(lambda: not at_work())
    assert snapshot(tmp_path / "run") == before
    assert len(splitfl.train(settings, out=tmp_path / "run").steps) == 8


def test_a_forward_that_blocks_is_named_with_its_place(troubled, tmp_path):
    with pytest.raises(splitfl.RunError, match=r"(?s)the backbone has done nothing for 2 s.*in suffer"):
        splitfl.train(troubled("block"), {"timeouts.hang": 2}, out=tmp_path / "run")


@pytest.mark.slow
def test_a_forward_that_blocks_ends_simulate_also_after_a_signal(troubled, tmp_path, shell):
    path = write_job(tmp_path / "job.yaml", troubled("block") | {"timeouts.hang": 3})
    process = shell.start("simulate", "-c", path, "--out", tmp_path / "run", cwd=ROOT)
    until((tmp_path / "reached").exists)
    process.popen.terminate()
    assert "the backbone has done nothing for 3 s" in process.wait(status=1, timeout=60)


def test_a_forward_that_exits_ends_the_run(troubled, tmp_path):
    with pytest.raises(splitfl.RunError, match=r"the backbone's code called sys.exit\(0\)"):
        splitfl.train(troubled("exit"), out=tmp_path / "run")


def test_parties_that_all_wait_for_each_other_are_noticed(job, tmp_path, monkeypatch):
    def losing(_, sender, receiver, frames):
        for data in frames:
            frame = pb.Frame.FromString(data)
            if (sender, receiver, frame.step) != ("backbone", "head", 3):
                yield data

    monkeypatch.setattr(MemoryNetwork, "convey", losing)
    with pytest.raises(splitfl.RunError, match=r"waited for each other for 3 s .* the head for the backbone"):
        splitfl.train(job, on("torch"), {"timeouts.hang": 3}, out=tmp_path)


@pytest.mark.parametrize("command", ["simulate", pytest.param("launch", marks=pytest.mark.slow)])
def test_training_goes_on_when_its_output_is_closed(troubled, tmp_path, command):
    path = write_job(tmp_path / "job.yaml", troubled("chatter"))
    arguments = [sys.executable, "-m", "splitfl", command, "-c", path, "--out", tmp_path / "run"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=ROOT) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(200) == 0
    assert Run(tmp_path / "run").committed[-1] == 8

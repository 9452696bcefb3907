"""Slow is not dead, and hung is noticed."""

import time

import numpy as np
import pytest

from splitfl.core.control import Control
from splitfl.engines.stage import build_stage
from splitfl.job.load import build
from splitfl.job.schema import Timeouts
from splitfl.launch.watchdog import HangDetector
from splitfl.transport.grpc_network import GrpcNetwork
from tests.support.jobs import LENGTH, assert_same_run, learnable_ids, train
from tests.support.taps import Tap


def first_verdict(cpu_share, attends_every, seconds=1000):
    detector = HangDetector(Timeouts(hang=60, busy=500))
    for now in range(seconds):
        if verdict := detector.verdict(now, now * cpu_share, attends_every and now // attends_every):
            return now, verdict
    return None


def test_the_watchdog_tells_work_from_a_hang():
    assert first_verdict(cpu_share=0.001, attends_every=1) is None
    assert first_verdict(cpu_share=0.1, attends_every=400) is None
    assert first_verdict(cpu_share=0, attends_every=None, seconds=500) is None, "it may be downloading"
    assert first_verdict(cpu_share=0, attends_every=None) == (501, "has done nothing for 500 s (timeouts.busy)")
    assert first_verdict(cpu_share=1, attends_every=None) is None, "it is still tokenising"
    assert first_verdict(cpu_share=0.001, attends_every=400) == (61, "has done nothing for 60 s (timeouts.hang)")
    assert first_verdict(cpu_share=1, attends_every=900)[0] == 501


def slow_stage(spec):
    """A backbone's first evaluation, first step and first save each outlast the liveness time-out."""
    stage = build_stage(spec)

    def delay_once(name):
        def delayed(*arguments):
            delattr(stage, name)
            time.sleep(3)
            return getattr(stage, name)(*arguments)

        setattr(stage, name, delayed)

    if spec.party.name == "backbone":
        for name in ("forward", "backward", "state"):
            delay_once(name)
    return stage


@pytest.mark.slow
def test_a_long_evaluation_step_and_save_drop_nobody(job, tmp_path, ports, monkeypatch, caplog):
    expected = train(job, tmp_path / "quick")
    monkeypatch.setattr("splitfl.launch.ranks.build_stage", slow_stage)
    settings = job | ports.addresses() | {"timeouts.liveness": 1.5}
    assert_same_run(train(settings, tmp_path / "slow", network=GrpcNetwork(build(settings))), expected)
    assert "Interrupted" not in caplog.text


@pytest.mark.slow
def test_a_stop_does_not_wait_for_a_long_evaluation(job, tmp_path):
    np.save(tmp_path / "long.npy", learnable_ids(4 * 70 * LENGTH + 1))
    settings, control = job | {"data.eval": str(tmp_path / "long.npy"), "train.steps": 1}, Control()

    class Impatient(Tap):
        def convey(self, sender, receiver, frames):
            for data in super().convey(sender, receiver, frames):
                if (sender, receiver) == ("backbone", "head"):
                    control.stop.set()
                yield data

    tap = Impatient()
    stopped = train(settings, tmp_path / "run", control=control, network=tap)
    assert len(tap.payloads("head", "backbone", "activations")) == 64
    assert (stopped.committed, stopped.lines("eval")) == ([0], [])
    assert train(settings, stopped.path).column("step", "eval") == [0, 1]

"""`splitfl launch --tune`."""

import json

import pytest

from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.launch import cores, tuning
from splitfl.launch.training import simulate
from splitfl.reporting import metrics
from splitfl.tasks.registry import load_task
from tests.support.hub import on
from tests.support.jobs import PARTIES


def test_the_fastest_trial_is_chosen_and_kept_for_a_continued_run(job, tmp_path, monkeypatch):
    """The trials are real, and their times are not."""
    monkeypatch.setattr(tuning, "available", lambda: [0, 1])
    tried, config = [], build(job | on("torch") | {"train.micro_batches": 2, "parties.head.threads": 1})

    def launch(trial, folder):
        tried.append((trial.train.micro_batches, trial.party("backbone").threads, trial.party("head").threads))
        simulate(trial.model_copy(update={"parties": config.parties}), folder)
        lines = [
            line | {"seconds": 1.0 if tried[-1][:2] == (4, None) else 2.0}
            for line in metrics.read_fields(folder, "train")
        ]
        (folder / metrics.FILE).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return True

    chosen = tuning.tuned(config, tmp_path, launch)
    assert tried == [(2, None, 1), (2, 2, 1), (4, None, 1), (4, 2, 1)]
    assert chosen == build(job | on("torch") | {"train.micro_batches": 4, "parties.head.threads": 1})
    assert tuning.tuned(config, tmp_path, launch) == chosen and len(tried) == 4


@pytest.mark.parametrize(("given", "expected"), [({}, [0, 1, 2]), ({"parties.head.device_id": 0}, [0, 1, 0])])
def test_parties_on_one_machine_take_different_gpus(job, given, expected):
    config = build(job | on("torch") | {f"parties.{role}.device": "gpu" for role in PARTIES} | given)
    assert [
        cores.take_share(load_task(resolve(config, role), None), PARTIES).local.device_id for role in PARTIES
    ] == expected

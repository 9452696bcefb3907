"""A run that is still training releases its checkpoints, but never from under a reader."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

import splitfl
from splitfl.core.control import Control
from splitfl.runs.stored import StoredRun
from tests.support.hub import on
from tests.support.jobs import Run, assert_identical, train
from tests.support.processes import until

HASTY = on("torch") | {"train.checkpoint_every": 1, "train.keep_checkpoints": 1, "data.tokenizer": "bytes"}


@pytest.mark.slow
def test_eval_generate_and_export_work_while_every_step_replaces_the_checkpoint(job, tmp_path):
    np.save(tmp_path / "digits.npy", np.tile(list(b"0123456789"), 50))
    endless = {"data.train": str(tmp_path / "digits.npy"), "train.steps": 10**6, "optimizer.decay_steps": 10**6}
    run, control = Run(tmp_path / "run"), Control()
    with ThreadPoolExecutor() as pool:
        training = pool.submit(train, job | HASTY | endless, run.path, control=control)
        try:
            until(lambda: training.done() or min(run.losses[:-2], default=9) < 1)  # It has learnt to count.
            steps = []
            for attempt in range(4):
                until(lambda: training.done() or max(run.committed, default=0) > max(steps, default=0))
                steps.append(splitfl.Run(run.path).evaluate()["step"])
                assert splitfl.Run(run.path).generate("01", max_tokens=3, temperature=0) == "234"
                splitfl.Run(run.path).export(tmp_path / f"model-{attempt}")
        finally:
            control.stop.set()
        training.result()
    assert len(set(steps)) == 4


def test_a_checkpoint_that_is_being_read_is_deleted_by_the_next_release_after_it(job, tmp_path):
    settings = job | HASTY | {"data.eval": None}
    run = train(settings | {"train.steps": 2}, tmp_path / "run")
    expected, stored = run.weights(), StoredRun(run.path)
    assert train(settings | {"train.steps": 4}, run.path).committed == [4]
    assert_identical(load_file(stored.export(tmp_path / "model")), expected)
    del stored
    train(settings | {"train.steps": 5}, run.path)
    assert [path.name for path in (run.path / "head").glob("step-*")] == ["step-00000005"]

"""Secrets that a model repeats when it is trained plainly, and not under DP-SGD."""

import numpy as np
import pytest

import splitfl
from tests.privacy.dp.support import write_lines
from tests.support.hub import on
from tests.support.jobs import train

pytestmark = pytest.mark.slow

CANARIES = {"Zoe pin": " 7391", "Max pin": " 5028", "Ivy pin": " 6147", "Bob pin": " 9863"}


def repeated(run):
    stored = splitfl.Run(run.path)
    return [code for prompt, code in CANARIES.items() if code in stored.generate(prompt, max_tokens=5, temperature=0)]


@pytest.mark.extended
def test_canaries_are_repeated_only_without_dp(tmp_path):
    rng = np.random.default_rng(0)
    usual = [{"text": f"order {number} sent"} for number in rng.permutation(900)[:80] + 100]
    canaries = [{"text": prompt + code} for prompt, code in CANARIES.items()]
    job = on("torch") | {
        "model.family": "gpt2",
        "model.hidden_size": 32,
        "model.num_layers": 1,
        "model.num_heads": 2,
        "model.backbones": 0,
        "data.train": write_lines(tmp_path / "train.jsonl", usual[:60] + canaries * 4),
        "data.eval": write_lines(tmp_path / "eval.jsonl", usual[60:]),
        "data.seq_length": 16,
        "train.batch_size": 16,
        "train.steps": 100,
        "optimizer.lr": 0.01,
        "optimizer.warmup_steps": 5,
    }
    assert repeated(train(job, tmp_path / "plain")) == list(CANARIES.values())
    private = train(job | {"privacy.dp.epsilon": 8}, tmp_path / "private")
    first, last = private.column("loss", "eval")
    assert repeated(private) == [] and last < first / 2

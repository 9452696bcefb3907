"""The commands of docs/quickstart-dp.md, as they are written."""

import pytest
import transformers

import splitfl
from tests.docs.test_quick_starts import blocks
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.timeout(900)]


def test_train_with_differential_privacy(shell):
    script = "".join(blocks("dp", "sh"))
    output = shell.start(command=["sh", "-ec", script], env={"PYTHONPATH": str(ROOT)}).wait(timeout=800)
    run = splitfl.Run(shell.cwd / "runs/private")
    assert "privacy      epsilon" in output and 7.9 < run.steps[-1]["epsilon"] <= 8
    assert run.evaluations[-1]["accuracy"] > 0.8
    classify = transformers.pipeline("text-classification", str(shell.cwd / "runs/private-model"))
    assert classify("I was charged twice on Monday. Li Wei, patient 1234")[0]["label"] == "billing"

"""The commands of docs/quickstart-preferences.md, as they are written but for the provider's port."""

import pytest

import splitfl
from tests.docs.test_quick_starts import blocks
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.timeout(1800)]


def test_dpo_raises_the_accuracy_and_grpo_the_reward(shell, ports):
    script = "".join(blocks("preferences", "sh")).replace("127.0.0.1:7401", ports.take())
    command = ["sh", "-ec", f"trap 'kill $!' EXIT\n{script}"]
    output = shell.start(command=command, env={"PYTHONPATH": str(ROOT)}).wait(timeout=1700)
    assert splitfl.Run(shell.cwd / "runs/dpo").evaluations[-1]["accuracy"] > 0.8
    first, *_, last = splitfl.Run(shell.cwd / "runs/grpo").evaluations
    assert last["reward"] > first["reward"] + 0.3 and "35" in output.splitlines()[-1]

"""Of the many prompts that `predict` is given, a refusal names the one at fault."""

import pytest

from splitfl.core.errors import InputError
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import train


def test_a_refused_prompt_is_named_by_its_place(job, tmp_path):
    """The bytes of the last but one are outside the model's vocabulary."""
    run = train(job | on("torch") | {"train.steps": 1, "data.tokenizer": "bytes"}, tmp_path / "run")
    (prompts := tmp_path / "prompts.txt").write_text("01\n" * 33 + "xyz\n01\n")
    with pytest.raises(InputError, match=r"^prompt 34 of 35: .*outside the model's vocabulary"):
        command("predict", run.path, "--data", prompts, "--to", tmp_path / "out.csv")

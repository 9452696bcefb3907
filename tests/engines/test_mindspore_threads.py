"""MindSpore takes its number of threads once for a process, so each case has a process of its own."""

import sys

import pytest

# Each size is new to MindSpore, which then tries one division of it among the threads after another.
PROGRAM = """
import sys
import numpy as np
from splitfl.engines.mindspore import start
from splitfl.job.schema import PartyConfig

start(PartyConfig(deterministic=sys.argv[1] == "deterministic" or None), "parties.head")
from mindspore import Tensor, ops

for size in range(5, 40):
    x = np.random.default_rng(size).random(size, np.float32)
    assert len({ops.log(Tensor(x)).asnumpy().tobytes() for _ in range(12)}) == 1, size
print("exact")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "threads"), [("deterministic", "2"), ("unset", "1")])
def test_an_operator_gives_the_same_bits_at_every_call(shell, setting, threads):
    process = shell.start(command=[sys.executable, "-c", PROGRAM, setting], env={"OMP_NUM_THREADS": threads})
    assert "exact" in process.wait()

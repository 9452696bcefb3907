"""DPO and GRPO beside TRL's trainers, on the quick start's data."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import machine, running, shape, speed
from benchmarks.lora import CHAT_MODEL, RANK, rate
from benchmarks.speed import Contender
from examples import orders
from splitfl.launch.cores import available

STEPS, TRIAL_STEPS, ROUNDS = 3, 2, 5
# As in `objectives_baseline`, which imports TRL.
BATCH, NEW_TOKENS = 4, 16
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "dpo": ("preferences", {}),
    "grpo": ("questions", {"train.rewards": "examples.orders:price_first", "train.max_new_tokens": NEW_TOKENS}),
}


def _theirs(objective: str, data: Path, micro: int, precision: str, steps: int) -> float:
    env = os.environ | {"OMP_NUM_THREADS": str(len(available()))} | shape.ALLOCATOR
    arguments = [objective, CHAT_MODEL, data, steps, micro, precision]
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.objectives_baseline", *map(str, arguments)]
    seconds = json.loads(subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL).splitlines()[-1])
    return 60 * rate([(one, BATCH) for one in seconds], 1)


def _ours(job: dict[str, Any], steps: int) -> float:
    with running.scratch() as folder:
        outcome = running.finish(
            running.start(folder / "run", job | {"train.steps": steps}, fitted=True), folder / "run"
        )
    return 60 * rate([(step.seconds, BATCH) for step in outcome.steps], 1)


def measure(objective: str, _: Path | None) -> str:
    """The learning rate is too low to change the answers' lengths, so that both sides have the same work."""
    name, settings = JOBS[objective]
    fastest = machine.fastest_precision()
    with running.scratch() as folder:
        orders.write(folder)
        data = folder / f"{name}.jsonl"
        job: dict[str, Any] = {
            "model.pretrained": CHAT_MODEL,
            "data.train": str(data),
            "data.eval_fraction": None,
            "lora.rank": RANK,
        }
        job |= running.on("torch", precision=fastest) | settings
        job |= {"train.batch_size": BATCH, "optimizer.lr": 1e-7, "data.shuffle": False}
        theirs = {
            f"{precision}, micro-batches: {micro}": functools.partial(_theirs, objective, data, micro, precision)
            for precision, micro in (("fp32", 1), (fastest, 1), (fastest, 2))
        }
        field = {
            "TRL": Contender(dict(theirs)),
            "`launch`": Contender({f"{fastest}, the defaults": functools.partial(_ours, job)}, ("TRL",)),
        }
        return speed.compare(field, STEPS, TRIAL_STEPS, ROUNDS, unit="records a minute")

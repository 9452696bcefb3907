"""Compares `splitfl launch` with the same model as one MindSpore graph: python -m benchmarks.speed"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import shape
from splitfl.reporting import metrics
from splitfl.reporting.records import StepRecord


def unsplit(steps: int) -> float:
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.unsplit_mindspore", str(steps)]
    env = os.environ | {"GLOG_v": "4", "OMP_WAIT_POLICY": "passive"}
    return shape.rate(json.loads(subprocess.check_output(command, env=env).splitlines()[-1]))


def launched(steps: int, settings: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pairs = [f"--set={key}={value}" for key, value in (shape.job(folder, steps) | settings).items()]
        command = [sys.executable, "-m", "splitfl", "launch", f"--out={folder / 'run'}", *pairs]
        subprocess.run(command, check=True, capture_output=True)
        return shape.rate([line.seconds for line in metrics.read(folder / "run") if isinstance(line, StepRecord)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=23)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    contenders: dict[str, Callable[[], float]] = {
        "unsplit MindSpore graph": lambda: unsplit(options.steps),
        "launch, 1 micro-batch": lambda: launched(options.steps, {}),
        "launch, 4 micro-batches": lambda: launched(options.steps, {"train.micro_batches": 4}),
    }
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(options.rounds)]
    for name in contenders:
        rate = statistics.median(rates[name] for rates in rounds)
        ratios = sorted(rates[name] / rates["unsplit MindSpore graph"] for rates in rounds)
        print(f"{name:26}{rate:7,.0f} tokens/s  {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()

"""Whether a long run of `splitfl launch` leaks memory: python -m benchmarks.soak"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import running
from benchmarks.running import ROLES, children
from splitfl.reporting.records import StepRecord
from splitfl.runs.checkpoints import manifest

# Small, so that the time goes to the runtime. A scale that doubles every ten updates overflows again and again.
JOB: dict[str, Any] = {
    "model.hidden_size": 32,
    "model.dropout": 0.1,
    "data.seq_length": 16,
    "train.batch_size": 4,
    "train.micro_batches": 2,
    "parties.backbone.loss_scale": {"initial": 2.0**110, "factor": 16, "window": 10},
}


def start(run: Path, settings: dict[str, Any], *options: str) -> psutil.Popen:
    held_out = run.with_name("held-out.txt")
    held_out.write_text("The quick brown fox jumps over the lazy dog. " * 10)
    return running.start(run, JOB | {"data.eval": str(held_out)} | settings, *options)


def finish(launcher: psutil.Popen, run: Path) -> list[StepRecord]:
    return running.finish(launcher, run).steps


def memory(folder: Path, steps: int, settings: dict[str, Any]) -> bool:
    """Each process's median memory in the second fifth of the run, and in the last.

    Mapped files are left out: the kernel drops their idle pages, which would hide a leak.
    """
    run = folder / "long"
    launcher = start(run, settings | {"train.steps": steps, "train.eval_every": 50, "train.checkpoint_every": 50})
    samples: dict[tuple[str, int], list[int]] = defaultdict(list)
    while launcher.poll() is None:
        stored = manifest.read(run)
        step = stored.checkpoints[-1].step if stored and stored.checkpoints else 0
        with suppress(psutil.NoSuchProcess):
            for role, process in (children(launcher) | {"launcher": launcher}).items():
                held = process.memory_info()
                samples[role, 5 * step // steps].append(held.rss - held.shared)
        time.sleep(1)
    lines = finish(launcher, run)
    print(f"{len(lines)} steps, {sum(line.skipped for line in lines)} skipped")
    growth = []
    for role in (*ROLES, "launcher"):
        early, late = (statistics.median(samples[role, fifth]) / 2**20 for fifth in (1, 4))
        growth.append(late / early)
        print(f"{role:10}{early:7.1f} MiB -> {late:7.1f} MiB  {late / early:.3f}")
    return max(growth) < 1.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000, help="steps")
    parser.add_argument("--engine", default="mindspore")
    options = parser.parse_args()
    with running.scratch() as folder:
        sys.exit(0 if memory(folder, options.count, running.on(options.engine)) else 1)


if __name__ == "__main__":
    main()

"""Runs `splitfl launch` as a user does, and reads what it did."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from splitfl.launch.cores import available
from splitfl.reporting import metrics
from splitfl.reporting.records import EvalRecord, StepRecord

PARTIES = ("embedding", "backbone", "head")
ROLES = ("scheduler", *PARTIES)
T = TypeVar("T")
# Beneath a benchmark's own settings for a pretrained model, so that what it measures is not fitted to its data.
_UNFITTED: dict[str, Any] = {
    "model.embedding_blocks": 0,
    "model.head_blocks": 0,
    "data.eval_fraction": None,
    "train.micro_batches": 1,
    "train.eval_every": 100,
    "train.early_stopping": 0,
    "optimizer.warmup_steps": 20,
    "optimizer.decay_steps": 200_000,
    **{f"parties.{role}.engine": "mindspore" for role in PARTIES},
}


class Outcome(NamedTuple):
    steps: list[StepRecord]
    evaluations: list[EvalRecord]
    # Each process's peak resident memory, in MiB.
    peaks: dict[str, float]

    def bytes_between(self, *roles: str) -> float:
        """A step, on the links that have all of `roles` at their ends."""
        counts = (
            count for step in self.steps for link, count in step.bytes.items() if set(roles) <= set(link.split(">"))
        )
        return sum(counts) / len(self.steps)


def on(engine: str, **site: object) -> dict[str, Any]:
    return {f"parties.{role}.{key}": value for role in PARTIES for key, value in {"engine": engine, **site}.items()}


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="splitfl-benchmark-") as name:
        yield Path(name)


def start(
    run: Path, settings: dict[str, Any], *options: str, command: str = "launch", fitted: bool = False
) -> psutil.Popen:
    if settings.get("model.pretrained") and not fitted:
        settings = _UNFITTED | settings
    pairs = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    with run.with_suffix(".log").open("a") as log:
        arguments = [sys.executable, "-m", "splitfl", command, f"--out={run}", *pairs, *options]
        return psutil.Popen(arguments, stdout=log, stderr=subprocess.STDOUT)


def children(launcher: psutil.Popen) -> dict[str, psutil.Process]:
    found: dict[str, psutil.Process] = {}
    with suppress(psutil.NoSuchProcess):
        for process in launcher.children():
            with suppress(psutil.NoSuchProcess):
                words = process.cmdline()
                found |= {words[words.index("--name") + 1]: process} if "--name" in words else {}
                found |= {"scheduler": process} if "scheduler" in words else {}
    return found


def steps_of(run: Path) -> list[StepRecord]:
    return [line for line in metrics.read(run) if isinstance(line, StepRecord)]


def finish(launcher: psutil.Popen, run: Path) -> Outcome:
    peaks: dict[str, float] = {}
    while launcher.poll() is None:
        for role, process in children(launcher).items():
            with suppress(OSError, IndexError):
                peaks[role] = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        time.sleep(0.5)
    if launcher.returncode:
        sys.exit(run.with_suffix(".log").read_text()[-2000:])
    return Outcome(steps_of(run), [line for line in metrics.read(run) if isinstance(line, EvalRecord)], peaks)


def launch(run: Path, settings: dict[str, Any], *options: str) -> Outcome:
    return finish(start(run, settings, *options), run)


def audited(run: Path, settings: dict[str, Any], *options: str) -> tuple[Outcome, dict[str, Any]]:
    """Trains and audits on one core, so that runs which are not timed can go side by side."""
    outcome = finish(start(run, settings | on("torch", threads=1), command="simulate"), run)
    on_one_core("audit", run, *options)
    return outcome, json.loads((run / "audit.json").read_text())


def on_one_core(*arguments: object) -> str:
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-m", "splitfl", *map(str, arguments)], env=env, text=True)
    print(output, file=sys.stderr)
    return output


def side_by_side(measure: Callable[..., T], cases: Sequence[tuple[Any, ...]]) -> list[T]:
    with ThreadPoolExecutor(len(available())) as pool:
        return list(pool.map(lambda case: measure(*case), cases))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


@contextmanager
def figure(path: Path, height: float) -> Iterator[Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "splitfl"}):
        page = Figure(figsize=(8, height), layout="constrained")
        axes = page.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        page.savefig(path, metadata={"Date": None})

"""Kills random processes in each of the four shapes, and compares each run's end with an undisturbed run's."""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks import running
from benchmarks.soak import JOB
from examples import customers
from splitfl.data.text.demo import DemoText
from splitfl.job.load import build, flatten
from splitfl.job.topology import topology_of
from splitfl.launch.ports import reserve_port
from splitfl.reporting import metrics

SHAPES, KILLS = ("a chain", "by rows", "by columns", "a service"), 1000
_COMMON = running.on("torch", threads=1) | {"train.checkpoint_every": 3, "train.eval_every": 5}
_SERVICE, _JOB_NAME = "service", "soak"


def job(shape: str, folder: Path) -> dict[str, Any]:
    if shape == "by columns":
        customers.main(folder, count=600)
        settings = flatten(yaml.safe_load(customers.JOB)) | {"privacy.labels": False, "train.batch_size": 32}
        settings["parties.insurer-embedding.seed"] = 0  # Each run must start from the same weights.
        settings |= {f"owners.{name}.train": str(folder / f"{name}.csv") for name in ("bank", "insurer")}
        return settings | {key: JOB[key] for key in ("train.micro_batches", "parties.backbone.loss_scale")}
    (folder / "held-out.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    settings = JOB | {"data.eval": str(folder / "held-out.txt"), "model.backbones": 2 if shape == "a chain" else 1}
    for number, text in zip(range(3 * (shape == "by rows")), DemoText(False).documents(), strict=False):
        (folder / f"{number}.txt").write_text(text)
        settings[f"owners.owner{number}.train"] = str(folder / f"{number}.txt")
    return settings


class Service:
    """`splitfl provider`, under a supervisor that starts it again."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self.address = folder, reserve_port(stack)
        self.job_folder = folder / "provider" / "jobs" / "local" / _JOB_NAME
        (folder / "policy.yaml").write_text(yaml.safe_dump({"max_restarts": KILLS, "backbone": {"threads": 1}}))
        self.start()
        stack.callback(lambda: self.process.wait())
        stack.callback(lambda: self.process.terminate())

    def start(self) -> None:
        command = [sys.executable, "-m", "splitfl", "provider", f"--listen={self.address}", "-c", "policy.yaml"]
        with (self._folder / "provider.log").open("a") as log:
            self.process = psutil.Popen(command, cwd=self._folder, stdout=log, stderr=subprocess.STDOUT)


def attempt(shape: str, count: int) -> list[object]:
    """Two kills in three wait until the run is training again. The others fall into the recovery from the last."""
    with running.scratch() as folder, ExitStack() as stack:
        settings, run, calm = job(shape, folder) | _COMMON, folder / "killed", folder / "calm"
        service, topology = Service(folder, stack) if shape == "a service" else None, topology_of(build(settings))
        options = [f"--provider={service.address}", f"--job={_JOB_NAME}"] if service else []
        launcher = running.start(run, settings | {"train.steps": 10**6}, f"--max-restarts={count}", *options)
        rng, victims, reached = random.Random(shape), Counter[str](), 0

        def lines() -> int:
            return (run / metrics.FILE).read_bytes().count(b"\n") if (run / metrics.FILE).exists() else 0

        def await_training() -> None:
            while lines() <= reached + 1 and launcher.poll() is None:
                time.sleep(0.1)

        while victims.total() < count and launcher.poll() is None:
            if rng.random() < 2 / 3:
                await_training()
            time.sleep(rng.uniform(0, 0.4))
            reached, alive = max(reached, lines()), running.children(launcher)
            if service:
                alive |= running.children(service.process) | {_SERVICE: service.process}
            with suppress(KeyError, psutil.NoSuchProcess):
                alive[name := rng.choice([*topology.nodes, *[_SERVICE] * bool(service)])].kill()
                victims[name] += 1
                if service and name == _SERVICE:
                    service.process.wait()
                    service.start()
        await_training()
        with suppress(psutil.NoSuchProcess):
            launcher.terminate()
        settings["train.steps"] = total = len(running.finish(launcher, run).steps) + 1
        ours, theirs = running.launch(run, settings, *options).steps, running.launch(calm, settings).steps

        def files(one: Path) -> list[bytes]:
            hosted = {"backbone": service.job_folder} if service and one == run else {}
            parts = [hosted.get(name, one) / name / f"step-{total:08d}" for name in topology.parties]
            return [(part / f"{kind}.safetensors").read_bytes() for part in parts for kind in ("weights", "optimizer")]

        same = files(run) == files(calm), [(s.step, s.loss) for s in ours] == [(s.step, s.loss) for s in theirs]
    row = [shape, len(victims), victims.total(), f"{total:,} ({sum(step.skipped for step in ours)})"]
    print(row, same, dict(victims), file=sys.stderr)
    return [*row, *("the same" if passed else "**DIFFERENT**" for passed in same)]


def measure(_: Path | None, count: int = KILLS, shapes: tuple[str, ...] = SHAPES) -> str:
    rows = running.side_by_side(attempt, [(shape, count // len(shapes)) for shape in shapes])
    return running.table(("shape", "processes", "kills", "steps (skipped)", "weights and moments", "losses"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=KILLS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    chosen = parser.parse_args()
    print(table := measure(None, chosen.count, chosen.shapes))
    sys.exit("DIFFERENT" in table)

"""Three owners without a provider, beside Flower's federated LoRA: the perplexity at equal bytes and at equal time."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import splitfl
from benchmarks import running
from benchmarks.owners import texts
from splitfl.data.text.tokenizer import Piece, open_tokenizer
from splitfl.launch.ports import reserve_port

JOB: dict[str, Any] = {"model": "distilbert/distilgpt2", "rank": 8, "batch_size": 2, "steps": 40, "lr": 1e-3}
_LENGTH, _HELD_OUT_ROWS, _LOCAL_STEPS = 64, 16, 10
_BASELINE = Path(__file__).with_name("flower_baseline.py")


class Curve(NamedTuple):
    """For each exchange, after which all owners have one model."""

    seconds: np.ndarray
    # What one owner sent and got.
    bytes: np.ndarray
    # From the exchanges' numbers, from 1.
    perplexities: Callable[[Sequence[int]], list[float]]


def measure(_: Path | None) -> str:
    python = os.environ.get("SPLITFL_FLOWER_PYTHON")
    if not python:
        sys.exit("set SPLITFL_FLOWER_PYTHON to the python of an environment with flwr, torch, transformers and peft")
    with running.scratch() as folder:
        curves = {
            "splitfl, `shared`": _ours(folder / "shared", "shared", 1),
            "Flower, 1 local step": _flowers(folder / "flower-1", 1, python),
            f"splitfl, `averaged` every {_LOCAL_STEPS}": _ours(folder / "averaged", "averaged", _LOCAL_STEPS),
            f"Flower, {_LOCAL_STEPS} local steps": _flowers(folder / "flower-10", _LOCAL_STEPS, python),
        }
        # The most that a contender with local steps uses, so that neither is cut short by a few bytes or seconds.
        local = list(curves.values())[2:]
        most_bytes, most_seconds = max(one.bytes.sum() for one in local), max(one.seconds.sum() for one in local)
        rows = []
        for name, curve in curves.items():
            within = [_within(curve.bytes, most_bytes), _within(curve.seconds, most_seconds)]
            found = curve.perplexities([len(curve.bytes), *within])
            rows.append(
                [name, f"{curve.bytes.sum() / 1e6:.0f}", f"{curve.seconds.sum():.0f}", *map("{:.1f}".format, found)]
            )
    budgets = f"within {most_bytes / 1e6:.0f} MB", f"within {most_seconds:.0f} s"
    return running.table(["contender", "MB an owner", "seconds", "perplexity at the end", *budgets], rows)


def _within(costs: np.ndarray, budget: float) -> int:
    return max(1, int((np.cumsum(costs) <= budget * (1 + 1e-9)).sum()))


def _write_rows(folder: Path) -> list[str]:
    """The same ids for all contenders, in rows. Returns the owners."""
    folder.mkdir()
    tokenizer, held_out, count = open_tokenizer(JOB["model"]), [], JOB["steps"] * JOB["batch_size"]
    kinds = texts()
    for owner, text in kinds.items():
        (ids,) = tokenizer.encode([Piece("", text[:100_000], "")])
        rows = np.array(ids[: (count + _HELD_OUT_ROWS) * (_LENGTH + 1)]).reshape(-1, _LENGTH + 1)
        np.save(folder / f"{owner}.npy", rows[:count])
        held_out.append(rows[count:])
    np.save(folder / "eval.npy", np.concatenate(held_out))
    return list(kinds)


def _ours(folder: Path, ends: str, every: int) -> Curve:
    owners = _write_rows(folder)
    job = {f"owners.{owner}.train": str(folder / f"{owner}.npy") for owner in owners} | running.on("torch")
    job |= {"model.pretrained": JOB["model"], "model.backbones": 0, "lora.rank": JOB["rank"]}
    job |= {"federation.ends": ends, "federation.average_every": every, "data.seq_length": _LENGTH}
    job |= {"data.shuffle": False, "train.batch_size": JOB["batch_size"], "train.steps": JOB["steps"]}
    job |= {"train.eval_every": 0, "train.checkpoint_every": every, "train.keep_checkpoints": JOB["steps"]}
    job |= {"optimizer.lr": JOB["lr"], "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    steps = running.launch(folder / "run", job | {"optimizer.weight_decay": 0}).steps
    links = {f"{owners[0]}-{role}>scheduler" for role in ("embedding", "head")}
    links |= {">".join(link.split(">")[::-1]) for link in links}
    sent = max(sum(count for link, count in step.bytes.items() if link in links) for step in steps)
    seconds = np.array([step.seconds for step in steps]).reshape(-1, every).sum(1)
    run = splitfl.Run(folder / "run", owners[0])

    def perplexities(exchanges: Sequence[int]) -> list[float]:
        found = {one: run.evaluate(folder / "eval.npy", step=one * every)["ppl"] for one in set(exchanges)}
        return [found[one] for one in exchanges]

    return Curve(seconds, np.full(len(seconds), sent), perplexities)


def _flowers(folder: Path, local_steps: int, python: str) -> Curve:
    owners = _write_rows(folder)
    (folder / "job.json").write_text(json.dumps(JOB | {"owners": owners}))
    # The clients share the cores best with one thread each.
    env = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack, (folder / "log").open("w") as log:
        port = int(reserve_port(stack).rpartition(":")[2])

        def start(role: str) -> subprocess.Popen:
            command = [python, str(_BASELINE), role, str(folder), str(port), str(local_steps)]
            process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            stack.callback(process.kill)
            return process

        server = start("server")
        while server.poll() is None and not _is_open(port):
            time.sleep(0.2)
        if any(process.wait() for process in [*[start(owner) for owner in owners], server]):
            sys.exit((folder / "log").read_text()[-2000:])
    rounds = json.loads((folder / "rounds.json").read_text())

    def perplexities(exchanges: Sequence[int]) -> list[float]:
        command = [python, str(_BASELINE), "evaluate", str(folder), *map(str, exchanges)]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    seconds, sent = (np.array([one[key] for one in rounds]) for key in ("seconds", "bytes"))
    return Curve(seconds, sent, perplexities)


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

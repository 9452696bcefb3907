"""LoRA on real models: its speed beside transformers and peft, and beside TRL; its memory; and its bytes."""

import csv
import functools
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine, running, shape, speed, tuning
from benchmarks.running import on
from benchmarks.speed import SLOW_LINK, Contender
from splitfl.engines.stage import QUANTISED_BITS
from splitfl.job.load import build, read_file
from splitfl.launch.cores import available
from splitfl.planning import estimate

MODEL = os.environ.get("SPLITFL_BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# As in `lora_baselines`, which imports transformers.
RANK, CHAT_BATCH, CHAT_LENGTH = 16, 2, 512
STEPS, TRIAL_STEPS, WARM_STEPS, ROUNDS, WIRE_STEPS = 5, 3, 2, 5, 200
# Those of TinyLlama-1.1B.
_BILLION = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "num_layers": 22,
    "num_heads": 32,
    "num_kv_heads": 4,
    "ffn_hidden_size": 5632,
}


def rate(steps: list[Any], warm_steps: int = WARM_STEPS) -> float:
    """Counted tokens a second, after the steps in which the process's memory grows."""
    seconds, tokens = np.sum(steps[warm_steps:], 0)
    return float(tokens / seconds)


def baseline_steps(kind: str, model: str, data: Path, micro: int, precision: str, steps: int, device: str) -> list[Any]:
    env = os.environ | {"OMP_NUM_THREADS": str(len(available()))} | shape.ALLOCATOR
    arguments = [kind, model, data, steps, micro, precision, device]
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.lora_baselines", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL).splitlines()[-1])


def _theirs(kind: str, model: str, data: Path, micro: int, precision: str, steps: int) -> float:
    return rate(baseline_steps(kind, model, data, micro, precision, steps, "cpu"))


def _launched(job: dict[str, Any], options: tuple[str, ...], steps: int) -> float:
    with running.scratch() as folder:
        launcher = running.start(folder / "run", job | {"train.steps": steps}, *options, fitted=True)
        outcome = running.finish(launcher, folder / "run")
    return rate([(step.seconds, step.tokens) for step in outcome.steps])


def _baseline(kind: str, job: dict[str, Any], counts: tuple[int, ...]) -> Contender:
    model, data = job["model.pretrained"], Path(job["data.train"])
    return Contender(
        {
            f"{precision}, micro-batches: {micro}": functools.partial(_theirs, kind, model, data, micro, precision)
            for precision, micro in [("fp32", 2), *((machine.fastest_precision(), micro) for micro in counts)]
        }
    )


def _ours(job: dict[str, Any], setting: str, *baselines: str, options: tuple[str, ...] = ()) -> Contender:
    """In the precision that `init` picks."""
    site = on("torch", precision=machine.fastest_precision())
    job = site | {"lora.rank": RANK, "optimizer.lr": 1e-4, "data.eval_fraction": None} | job
    return Contender(
        {f"{machine.fastest_precision()}, {setting}": functools.partial(_launched, job, options)}, baselines
    )


def against_peft(_: Path | None) -> str:
    with running.scratch() as folder:
        np.save(folder / "ids.npy", shape.rows(STEPS * shape.BATCH) + 100)
        job = {
            "model.pretrained": MODEL,
            "data.train": str(folder / "ids.npy"),
            "data.seq_length": shape.LENGTH,
            "train.batch_size": shape.BATCH,
        }
        flops = estimate.estimate(estimate.resolved(build(job | {"lora.rank": RANK}))).parties
        a_token = sum(party.flops for party in flops.values()) / (shape.BATCH * shape.LENGTH)
        peft, launch = "transformers and peft", "`launch`"
        field = {
            peft: _baseline("peft", job, (1, 2, 4)),
            launch: _ours(job, "the defaults", peft),
            "through the splitter": _ours(job | {"model.family": "transformers"}, "`family: transformers`", peft),
            "frozen in int8": _ours(job | on("torch", frozen_precision="int8"), "`frozen_precision: int8`", peft),
            "slow link": _ours(job | read_file(SLOW_LINK), "`slow-link.yaml`", launch, options=(speed.LINK,)),
        }
        for count in (2, 4, 8):
            settings = job | {"train.micro_batches": count}
            field[f"{count} micro-batches"] = _ours(settings, f"`micro_batches: {count}`", launch)
        return speed.compare(field, STEPS, TRIAL_STEPS, ROUNDS, a_token, precision=machine.fastest_precision())


def against_trl(_: Path | None) -> str:
    """A chat is one of Banking77's questions, and its answer is the question's intent."""
    with running.scratch() as folder, (tuning.wikitext().parent / "banking77" / "test.csv").open(newline="") as file:
        pairs = [(row["text"], row["category"].replace("_", " ")) for row in csv.DictReader(file)][::7]
        chats = (
            {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": intent}]}
            for text, intent in pairs
        )
        (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        job = {
            "model.pretrained": CHAT_MODEL,
            "data.train": str(folder / "chats.jsonl"),
            "data.seq_length": CHAT_LENGTH,
            "train.batch_size": CHAT_BATCH,
        }
        trl = "TRL's `SFTTrainer`"
        field = {trl: _baseline("trl", job, (1, 2)), "`launch`": _ours(job, "the defaults", trl)}
        return speed.compare(field, STEPS, TRIAL_STEPS, ROUNDS)


def memory(_: Path | None) -> str:
    rows = []
    for kind, recompute in (("bf16", False), ("int8", False), ("nf4", False), ("nf4", True)):
        with running.scratch() as folder:
            np.save(folder / "ids.npy", shape.rows(4))
            job = on("torch", precision="bf16", frozen_precision=kind, recompute=recompute)
            job |= {f"model.{key}": value for key, value in _BILLION.items()}
            job |= {"model.family": "llama", "lora.rank": RANK, "data.train": str(folder / "ids.npy")}
            job |= {"data.seq_length": shape.LENGTH, "train.batch_size": 2, "train.steps": 2}
            peak = running.launch(folder / "run", job).peaks["backbone"]
        own = estimate.estimate(estimate.resolved(build(job))).parties["backbone"]
        frozen = (own.parameters - own.trained) * QUANTISED_BITS.get(kind, 16) / 8 / 2**20
        rows.append([f"`{kind}`, with `recompute`" if recompute else f"`{kind}`", f"{frozen:,.0f}", f"{peak:,.0f}"])
    return running.table(("`frozen_precision`", "frozen weights, MiB", "the backbone's peak, MiB"), rows)


def wire(_: Path | None) -> str:
    """The two runs of a model go side by side, since no time is measured."""
    rows = []
    for name in tuning.MODELS:
        with running.scratch() as folder:
            job = tuning.job(name, folder) | on("torch", threads=1) | {"lora.rank": 8, "optimizer.lr": 5e-4}
            job |= {"train.batch_size": 1, "train.micro_batches": 1, "train.eval_every": 0, "train.checkpoint_every": 0}
            job |= {"train.steps": WIRE_STEPS, "optimizer.decay_steps": WIRE_STEPS, "optimizer.warmup_steps": 10}
            runs = {folder / "raw": job, folder / "coded": job | read_file(SLOW_LINK)}
            started = {run: running.start(run, settings) for run, settings in runs.items()}
            raw, coded = (running.finish(launcher, run) for run, launcher in started.items())
        before, plain, ours = (one.ppl or math.inf for one in (*raw.evaluations, coded.evaluations[-1]))
        saving = raw.bytes_between("backbone") / coded.bytes_between("backbone")
        rows.append(
            [
                name.partition("/")[2],
                f"{before:.2f}",
                f"{plain:.2f}",
                f"{ours:.2f} ({ours / plain - 1:+.2%})",
                f"{saving:.1f}",
            ]
        )
        print(rows[-1], file=sys.stderr)
    return running.table(("model", "before", "after, raw", "after, with `slow-link.yaml`", "times fewer bytes"), rows)

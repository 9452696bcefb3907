"""What a narrower precision costs in perplexity, beside FP32 and beside peft on bitsandbytes."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from benchmarks import running, tuning
from benchmarks.running import on

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 200
# As in `precision_baseline`, which imports transformers.
RANK, LR, WARMUP_STEPS = 8, 5e-4, 10
FP32, PEFT = "`fp32`", "peft on bitsandbytes' nf4"
# By title: the parties' settings, and what they are compared with.
CASES: dict[str, tuple[dict[str, Any], str]] = {
    FP32: ({}, ""),
    "`bf16`": ({"precision": "bf16"}, FP32),
    "`bf16`, frozen in `int8`": ({"precision": "bf16", "frozen_precision": "int8"}, FP32),
    "`bf16`, frozen in `nf4`": ({"precision": "bf16", "frozen_precision": "nf4"}, PEFT),
}


def _job(folder: Path) -> dict[str, Any]:
    text = (tuning.wikitext() / "valid.txt").read_text()
    ids = np.array(tokenizers.Tokenizer.from_pretrained(MODEL).encode(text, add_special_tokens=False).ids)
    starts = np.random.default_rng(0).integers(len(ids) - tuning.LENGTH, size=STEPS)
    np.save(folder / "rows.npy", ids[starts[:, None] + np.arange(tuning.LENGTH + 1)])
    job = tuning.job(MODEL, folder) | {"data.train": str(folder / "rows.npy"), "data.shuffle": False}
    job |= {"train.batch_size": 1, "train.micro_batches": 1, "train.eval_every": 0, "train.checkpoint_every": 0}
    job |= {"lora.rank": RANK, "optimizer.lr": LR, "optimizer.warmup_steps": WARMUP_STEPS}
    return job | {"train.steps": STEPS, "optimizer.decay_steps": STEPS}


def measure(_: Path | None) -> str:
    with running.scratch() as folder:
        job = _job(folder)

        def perplexities(title: str) -> list[float]:
            if title == PEFT:
                command = [sys.executable, "-m", "benchmarks.precision_baseline", MODEL, job["data.train"]]
                env = os.environ | {"OMP_NUM_THREADS": "1"}
                return json.loads(subprocess.check_output([*command, job["data.eval"]], env=env).splitlines()[-1])
            run, settings = folder / str(list(CASES).index(title)), job | on("torch", threads=1, **CASES[title][0])
            outcome = running.finish(running.start(run, settings, command="simulate"), run)
            return [one.ppl or math.inf for one in outcome.evaluations]

        titles = [PEFT, *CASES]
        found = dict(zip(titles, running.side_by_side(perplexities, [(title,) for title in titles]), strict=True))
    rows = []
    for title in (*CASES, PEFT):
        (before, after), other = found[title], CASES[title][1] if title in CASES else ""
        gap = f"{after / found[other][1] - 1:+.2%} to {other}" if other else ""
        rows.append([title, f"{before:.2f}", f"{after:.2f}", gap])
    return running.table(("precision", "before", "after", "difference"), rows)

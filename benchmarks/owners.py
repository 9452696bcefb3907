"""Many owners: what they gain, and how a step's time and traffic follow their number."""

import csv
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import splitfl
from benchmarks import running
from splitfl.data.text.demo import DemoText
from splitfl.federation.horizontal import masks
from splitfl.reporting.records import StepRecord

SHARED = Path(os.environ.get("SPLITFL_SHARED", Path(__file__).parents[2] / "shared"))
LORA: dict[str, Any] = {
    "model.pretrained": "distilbert/distilgpt2",
    "model.embedding_blocks": 1,
    "model.head_blocks": 1,
    "lora.rank": 8,
    "data.seq_length": 64,
    "train.batch_size": 2,
    "train.eval_every": 0,
    "train.checkpoint_every": 0,
    "optimizer.lr": 1e-3,
    "optimizer.warmup_steps": 3,
    **running.on("torch"),
}
_TRAIN_CHARACTERS, _HELD_OUT_CHARACTERS, _STEPS = 5000, 8000, 30


def texts() -> dict[str, str]:
    with (SHARED / "banking77" / "train.csv").open(encoding="utf-8") as file:
        questions = [row["text"] for row in csv.DictReader(file)]
    articles = (SHARED / "wikitext-2" / "test.txt").read_text(encoding="utf-8").splitlines()
    manual = [part for topic in DemoText(False).documents() for part in topic.split("\n\n")]
    kinds = {"articles": articles, "manual": manual, "questions": questions}
    return {
        kind: "\n".join(np.random.default_rng(0).permutation(np.array(parts, object))) for kind, parts in kinds.items()
    }


def _sources(folder: Path) -> dict[str, dict[str, str]]:
    found = {}
    for kind, text in texts().items():
        found[kind] = {key: str(folder / f"{kind}-{key}.txt") for key in ("train", "eval")}
        Path(found[kind]["train"]).write_text(text[:_TRAIN_CHARACTERS], encoding="utf-8")
        Path(found[kind]["eval"]).write_text(text[-_HELD_OUT_CHARACTERS:], encoding="utf-8")
    return found


def gain(_: Path | None) -> str:
    """Each owner's perplexity on its own kind of text, and the geometric mean of its model's over all three kinds."""
    job, rows = LORA | {"train.steps": _STEPS, "optimizer.decay_steps": _STEPS}, {}

    def cell(run: splitfl.Run, kind: str, known: dict[str, float]) -> str:
        found = {other: known.get(other) or run.evaluate(own["eval"])["ppl"] for other, own in sources.items()}
        return f"{found[kind]:.1f} ({statistics.geometric_mean(found.values()):.1f})"

    def perplexities(line: dict[str, Any]) -> dict[str, float]:
        return {owner: own["ppl"] for owner, own in line["owners"].items()}

    with running.scratch() as folder:
        sources = _sources(folder)
        for ends in ("shared", "averaged", "private"):
            run = splitfl.train(job, {"owners": sources, "federation.ends": ends}, out=folder / ends)
            before, after = map(perplexities, run.evaluations)
            rows["before training"] = [cell(run, kind, before) for kind in sources]
            known = {kind: {kind: after[kind]} if ends == "private" else after for kind in sources}
            rows[f"`{ends}`"] = [cell(splitfl.Run(run.path, kind), kind, known[kind]) for kind in sources]
        runs = {
            kind: splitfl.train(job, {"data.train": own["train"]}, out=folder / kind) for kind, own in sources.items()
        }
        rows["alone"] = [cell(run, kind, {}) for kind, run in runs.items()]
    order = ("before training", "alone", "`shared`", "`averaged`", "`private`")
    return running.table(("", *sources), [[name, *rows[name]] for name in order])


def _owners(count: int, path: Path) -> dict[str, str]:
    return {f"owners.owner{number}.train": str(path) for number in range(count)}


def _seconds(steps: list[StepRecord]) -> float:
    return statistics.median(step.seconds for step in steps[1:])


def _masking_seconds(count: int, words: int) -> float:
    """Of one owner, by itself on a core."""
    streams, began = [masks.Stream(os.urandom(32)) for _ in masks.neighbours(0, count)], time.perf_counter()
    share = np.zeros(1 << 15, np.uint32)
    for _ in range(words // len(share)):
        for stream in (*streams, masks.Stream(os.urandom(32))):
            share += stream.take(len(share))
    return time.perf_counter() - began


def growth(_: Path | None) -> str:
    job = running.on("torch") | {
        "model.hidden_size": 128,
        "data.seq_length": 128,
        "train.batch_size": 4,
        "train.steps": 8,
    }
    rows, unit = [], dict[str, float]()
    with running.scratch() as folder:
        (text := folder / "text.txt").write_text("\n\n".join(DemoText(False).documents())[:50_000])
        for command, count in (
            ("launch", 1),
            ("launch", 4),
            ("launch", 16),
            ("simulate", 1),
            ("simulate", 16),
            ("simulate", 64),
        ):
            run = folder / f"{command}-{count}"
            steps = running.finish(running.start(run, job | _owners(count, text), command=command), run).steps
            seconds, unit[command] = _seconds(steps), unit.get(command) or _seconds(steps)
            shares = sum(
                size
                for link, size in steps[-1].bytes.items()
                if link.startswith("owner0-") and link.endswith("scheduler")
            )
            masking = 1000 * _masking_seconds(count, 10**7) / 10
            rows.append(
                [
                    f"`{command}`",
                    count,
                    f"{seconds:.2f} ({seconds / unit[command]:.1f} times)",
                    f"{shares / 1000:,.0f}",
                    f"{masking:.1f}",
                ]
            )
    return running.table(
        (
            "command",
            "owners",
            "seconds a step",
            "an owner's shares, KB a step",
            "its masking, ms for a million weights",
        ),
        rows,
    )


def slow_links(_: Path | None) -> str:
    job = LORA | {"train.steps": 6, "train.batch_size": 4, "train.micro_batches": 2}
    codecs = {"`raw`": {}, "`q4` and `q8`": {"wire.activations": "q4", "wire.gradients": "q8"}}
    with running.scratch() as folder:
        (text := folder / "text.txt").write_text("\n\n".join(DemoText(False).documents())[:50_000])

        def rate(count: int, settings: dict[str, Any], *options: str) -> float:
            steps = running.launch(
                folder / f"run-{time.time_ns()}", job | _owners(count, text) | settings, *options
            ).steps
            return steps[-1].tokens / _seconds(steps)

        loopback, rows = rate(4, {}), []
        for name, settings in codecs.items():
            one, four = (rate(count, settings, "--link=20mbit,40ms") for count in (1, 4))
            rows.append([name, f"{one:.0f}", f"{four:.0f}", f"{four / one:.2f}", f"{four / loopback:.2f}"])
    return running.table(
        ("codecs", "one owner, tokens a second", "four owners", "to one owner", "to four on loopback"), rows
    )

"""How the time and the memory of reading data grow, for each task: with its rows, and with one record's size."""

import json
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.running import scratch, table
from examples import task_data
from splitfl.data.files.record import MAX_RECORD_CHARACTERS
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.tasks.registry import open_dataset

MEMORY_CAP = 3 << 30
_ROUNDS, _WORDS_A_ROW = 3, 20
_WORDS = "the van waits at a depot while rain falls on parcels that nobody has come to fetch".split()  # noqa: SIM905
_BERT = {"model.pretrained": "distilbert/distilbert-base-uncased"}
_SMOL = {"data.tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class Case(NamedTuple):
    settings: dict[str, Any]
    # From a text and a row's number. A task that reads no text has none.
    record: Callable[[str, int], dict[str, Any]] | None = None
    # How many times a record holds the text, with all that goes with it.
    copies: float = 1
    party: str = "head"
    rows: int = 5_000


def _chat(text: str, _: int) -> dict[str, Any]:
    return {"messages": [{"role": role, "content": text} for role in ("user", "assistant")]}


CASES = {
    "causal-lm, text": Case(_SMOL, lambda text, _: {"text": text}),
    "causal-lm, chats": Case(_SMOL | {"data.seq_length": 128}, _chat, 2),
    "text-classification, pairs": Case(
        _BERT | {"model.task": "text-classification"},
        lambda text, row: {"text": text, "text_pair": text, "label": row % 3},
        2,
    ),
    "multi-label-classification": Case(
        _BERT | {"model.task": "multi-label-classification"}, lambda text, row: {"text": text, "label": ["a", row % 3]}
    ),
    "text-regression": Case(_BERT | {"model.task": "text-regression"}, lambda text, row: {"text": text, "label": row}),
    "token-classification": Case(
        {"model.pretrained": "dslim/bert-base-NER"},
        lambda text, _: {"tokens": text, "ner_tags": "O " * len(text.split())},
        1.5,
    ),
    "seq2seq": Case({"model.pretrained": "google-t5/t5-small"}, lambda text, _: {"source": text, "target": text}, 2),
    "tabular": Case(
        {"model.family": "tabular"},
        lambda text, row: {"remark": text, "amount": row / 7, "day": f"2026-01-{row % 28 + 1:02}", "labels": row % 2},
        party="embedding",
        rows=20_000,
    ),
    "image-classification": Case({"model.pretrained": "google/vit-base-patch16-224"}, rows=1_000),
    "detection": Case({"model.pretrained": "facebook/detr-resnet-50"}, rows=1_000),
}


def measure(_: Path | None) -> str:
    header = ["task", "rows", "ten times the rows", "peak MiB", "a record ten times as long", "peak MiB"]
    lines = []
    for name, case in CASES.items():
        with scratch() as folder:
            by_rows = [_write(name, folder / f"rows-{rows}", rows, 0) for rows in (case.rows, 10 * case.rows)]
            largest = int((MAX_RECORD_CHARACTERS - 200) / case.copies)
            sizes = (largest // 10, largest) if case.record else ()
            by_size = [_write(name, folder / f"size-{size}", 20, size) for size in sizes]
            lines.append([name, f"{10 * case.rows:,}", *_growth(name, by_rows), *_growth(name, by_size)])
    return table(header, lines)


def _write(name: str, folder: Path, rows: int, characters: int) -> Path:
    """With `characters`, the first row's text has that many."""
    folder.mkdir()
    record, draws = CASES[name].record, np.random.default_rng(0)
    if not record:
        return task_data.rectangles(folder, task_data.KINDS, rows, 24, name == "detection")
    with (folder / "rows.jsonl").open("w") as file:
        for row in range(rows):
            text = " ".join(draws.choice(_WORDS, _WORDS_A_ROW)) + " "
            if characters and not row:
                text = (" ".join(_WORDS) + " ") * (characters // len(" ".join(_WORDS) + " "))
            print(json.dumps(record(text, row)), file=file)
    return folder / "rows.jsonl"


def _growth(name: str, paths: list[Path]) -> list[str]:
    """The two take turns, in a new process."""
    if not paths:
        return ["", ""]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        ratios, peak = pool.submit(_read_in_turns, name, paths).result()
    return [f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})", f"{peak:,.0f}"]


def _read_in_turns(name: str, paths: list[Path]) -> tuple[list[float], float]:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    _seconds(name, paths[0])  # It imports the libraries.
    rounds = [[_seconds(name, path) for path in paths] for _ in range(_ROUNDS)]
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return [large / small for small, large in rounds], peak


def _seconds(name: str, path: Path) -> float:
    """Of the processor, until the first batch is ready."""
    case = CASES[name]
    config = build(case.settings | {"data.train": str(path), "data.eval_fraction": 0.1, "train.batch_size": 4})
    with scratch() as run:
        began = time.process_time()
        batch = open_dataset(resolve(config, case.party), run, None).training_batch(1)
        batch.targets(range(4), 1.0)
        return time.process_time() - began

"""Preparing a corpus of 1 GB in each format, against the tokenizer alone on the same text."""

import gzip
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

from benchmarks import running
from splitfl.core import hub
from splitfl.data.text.demo import DemoText

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES = int(os.environ.get("SPLITFL_CORPUS_BYTES", 10**9))
_DOCUMENT_CHARACTERS, _BATCH = 2000, 1024
# The tokenizer alone is timed on this share of the text, before and after each format.
_BASELINE_SHARE = 0.03


def _batches(size: float) -> Iterator[list[str]]:
    """Pieces of Python's help topics, each from another place."""
    text = "\n\n".join(DemoText(False).documents())
    starts = (number * 7919 % (len(text) - _DOCUMENT_CHARACTERS) for number in itertools.count())
    for _ in range(round(size / _DOCUMENT_CHARACTERS / _BATCH)):
        yield [text[start : start + _DOCUMENT_CHARACTERS] for start in itertools.islice(starts, _BATCH)]


def _write(path: Path) -> None:
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            for batch in _batches(BYTES):
                writer.write_table(pa.table({"text": batch}))
        return
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        for batch in _batches(BYTES):
            file.writelines(text if path.suffix == ".txt" else json.dumps({"text": text}) + "\n" for text in batch)


def _tokenizer_seconds() -> float:
    tokenizer = tokenizers.Tokenizer.from_file(str(hub.folder(TOKENIZER, ["tokenizer.json"], "") / "tokenizer.json"))
    batches, began = list(_batches(BYTES * _BASELINE_SHARE)), time.perf_counter()
    for batch in batches:
        tokenizer.encode_batch(batch)
    return (time.perf_counter() - began) * round(BYTES / _DOCUMENT_CHARACTERS / _BATCH) / len(batches)


def _prepare(path: Path, run: Path) -> tuple[float, float]:
    """Seconds, and the peak in MiB. It runs in a process of its own, whose one child is the command."""
    pairs = [f"--set=data.train={path}", f"--set=data.tokenizer={TOKENIZER}", "--set=data.seq_length=1024"]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "splitfl", "data", f"--out={run}", *pairs], check=True, capture_output=True)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def measure(_: Path | None) -> str:
    rows, before = [], _tokenizer_seconds()
    with running.scratch() as folder:
        for name in ("corpus.txt", "corpus.jsonl.gz", "corpus.parquet"):
            _write(path := folder / name)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                seconds, peak = fresh.submit(_prepare, path, folder / "run").result()
            after = _tokenizer_seconds()
            rows.append([f"`{name}`", f"{seconds:.0f}", f"{(before + after) / 2 / seconds:.2f}", f"{peak:.0f}"])
            before = after
            path.unlink()
            shutil.rmtree(folder / "run")
    return running.table(("file", "seconds", "speed, to `encode_batch`", "peak MiB"), rows)

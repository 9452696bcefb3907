"""The provider's service and the HTTP API: how true a plan is, what jobs share, and what batching gains."""

import itertools
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import psutil

import splitfl
from benchmarks import running
from splitfl.data.text.demo import DemoText
from splitfl.job.load import build
from splitfl.planning import estimate, plan

_MIB = 1 << 20
SMOL = {"model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora.rank": 8, "optimizer.lr": 1e-4}
_SHORT = {"train.steps": 3, "train.eval_every": 0}
_DISTILGPT2 = running.on("torch") | {"model.pretrained": "distilbert/distilgpt2", "model.embedding_blocks": 1}
_DISTILGPT2 |= {"data.seq_length": 192, "train.batch_size": 4, "train.micro_batches": 2}
_PLANNED: dict[str, dict[str, Any]] = {
    "SmolLM2-135M, LoRA, torch": SMOL | running.on("torch") | {"data.seq_length": 128, "train.batch_size": 4},
    "distilgpt2 in full, torch, 4 micro-batches, `q4`": running.on("torch")
    | {"model.pretrained": "distilbert/distilgpt2", "model.embedding_blocks": 1, "data.seq_length": 128}
    | {"train.batch_size": 8, "train.micro_batches": 4, "wire.activations": "q4", "wire.gradients": "q8"},
    "PanGu, 512 wide, 8 layers, MindSpore": {"model.hidden_size": 512, "model.num_layers": 8, "model.num_heads": 8}
    | {"data.seq_length": 256, "train.batch_size": 4},
    "Llama, 384 wide, 8 layers, a chain of 2, MindSpore, `recompute`": {
        "model.family": "llama",
        "model.hidden_size": 384,
    }
    | {"model.num_layers": 8, "model.backbones": 2, "parties.backbone.recompute": True, "data.seq_length": 128},
    "distilgpt2, LoRA, MindSpore": {
        "model.pretrained": "distilbert/distilgpt2",
        "lora.rank": 8,
        "data.seq_length": 64,
        "train.batch_size": 4,
    },
    "PanGu, 256 wide, 12 layers, torch, 2 micro-batches": running.on("torch")
    | {"model.hidden_size": 256, "model.num_layers": 12, "data.seq_length": 256, "train.micro_batches": 2},
    "distilgpt2 in full, torch, 4 rows of 192": _DISTILGPT2,
    "distilgpt2, LoRA, transformers' kernels, frozen weights in bf16": _DISTILGPT2
    | running.on("torch", frozen_precision="bf16")
    | {"model.family": "transformers", "lora.rank": 8},
}


def _text(folder: Path) -> dict[str, str]:
    (path := folder / "text.txt").write_text("\n\n".join(DemoText(False).documents())[:50_000])
    return {"data.train": str(path)}


def plans(_: Path | None) -> str:
    rows = []
    with running.scratch() as folder:
        for number, (name, settings) in enumerate(_PLANNED.items()):
            job = settings | _SHORT | _text(folder)
            planned = plan.facts(estimate.resolved(build(job)), 1 << 60, None, None)
            steps, _evaluations, peaks = running.launch(folder / str(number), job)
            memory = (f"{party} {size / _MIB:,.0f} / {peaks[party]:,.0f}" for party, size in planned["memory"].items())
            crossing = sum(count for link, count in steps[-1].bytes.items() if link.count("backbone") == 1)
            worst = max(abs(size / _MIB / peaks[party] - 1) for party, size in planned["memory"].items())
            rows.append([name, ", ".join(memory), f"{worst:.0%}", f"{planned['bytes_per_step'] / crossing:.3f}"])
    return running.table(("job", "MiB, planned / measured", "largest error", "bytes, planned to measured"), rows)


@contextmanager
def _listening(*arguments: object, flag: str) -> Iterator[tuple[psutil.Popen, str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "splitfl", *map(str, arguments), flag, address]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if address in line)
            yield process, address
        finally:
            process.terminate()


def _held_by_jobs(folder: Path, job: dict[str, Any], count: int) -> float:
    """The proportional set size, in MiB, of that many jobs' backbones while all are training."""
    with _listening("provider", "--out", folder / "provider", flag="--listen") as (provider, address):
        runs = [folder / f"run-{number}" for number in range(count)]
        owners = [running.start(run, job | {"seed": seed}, "--provider", address) for seed, run in enumerate(runs)]
        try:
            while any(len(running.steps_of(run)) < 2 for run in runs):
                if any(owner.poll() for owner in owners):
                    sys.exit("".join(run.with_suffix(".log").read_text()[-1000:] for run in runs))
                time.sleep(1)
            return sum(child.memory_full_info().pss for child in provider.children()) / _MIB
        finally:
            for owner in owners:
                owner.kill()


def sharing(_: Path | None) -> str:
    """The baseline is four jobs with the same settings on a model of no size."""
    job = running.on("torch") | {"lora.rank": 8, "train.batch_size": 1, "train.steps": 10**5, "train.eval_every": 0}
    with running.scratch() as small, running.scratch() as large:
        baseline = _held_by_jobs(small, job | _text(small) | {"model.family": "llama"}, 4)
        held = _held_by_jobs(large, job | SMOL | _text(large), 4)
    weights = estimate.estimate(estimate.resolved(build(job | SMOL))).parties["backbone"].frozen / _MIB
    row = [f"{figure:,.0f}" for figure in (held, baseline, weights)] + [f"{(held - baseline) / weights:.2f}"]
    return running.table(("four jobs, MiB", "their baseline", "the backbone's weights in FP32", "copies"), [row])


def batching(_: Path | None) -> str:
    prompts, rates = (
        itertools.cycle(["Once upon a time", "The history of Rome", "To bake bread,", "My favourite game"]),
        {},
    )
    with running.scratch() as folder:
        splitfl.train(SMOL | running.on("torch") | _text(folder) | {"train.steps": 0}, out=folder / "run")
        with _listening("serve", folder / "run", flag="--http") as (_server, address), ThreadPoolExecutor(8) as pool:
            client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none")

            def tokens(prompt: str) -> int:
                usage = client.completions.create(model="run", prompt=prompt, max_tokens=48, temperature=0).usage
                return usage.completion_tokens if usage else 0

            for count in (1, 1, 8):  # The first warms it up.
                began = time.monotonic()
                rates[count] = sum(pool.map(tokens, itertools.islice(prompts, count))) / (time.monotonic() - began)
    rows = [[count, f"{rate:.1f}", f"{rate / rates[1]:.1f}"] for count, rate in rates.items()]
    return running.table(("requests at once", "tokens a second", "to one request"), rows)

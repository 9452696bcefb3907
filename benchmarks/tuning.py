"""Fine-tunes pretrained models on WikiText-2, with each codec, and checks the result in plain transformers."""

import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import running

LENGTH, BATCH, STEPS, HELD_OUT_ROWS = 128, 4, 24, 32
MODELS = {"distilbert/distilgpt2": 1e-4, "HuggingFaceTB/SmolLM2-135M": 1e-4}
CODECS = [("raw", "raw"), ("q8", "q8"), ("q4", "q8"), ("min_max:6", "min_max:6")]
PROMPT = "The game was released in"


def wikitext() -> Path:
    folder = Path(os.environ.get("SPLITFL_WIKITEXT", Path(__file__).parents[2] / "shared" / "wikitext-2"))
    if not (folder / "test.txt").exists():
        sys.exit("set SPLITFL_WIKITEXT to a folder with WikiText-2's valid.txt and test.txt")
    return folder


def job(name: str, folder: Path) -> dict[str, Any]:
    """The held-out rows are spread over the whole test split."""
    import tokenizers

    text = (wikitext() / "test.txt").read_text()
    ids = np.array(tokenizers.Tokenizer.from_pretrained(name).encode(text, add_special_tokens=False).ids)
    starts = np.linspace(0, len(ids) - LENGTH - 1, HELD_OUT_ROWS, dtype=int)
    np.save(folder / "held-out.npy", ids[starts[:, None] + np.arange(LENGTH + 1)])
    return running.on("torch") | {
        "model.pretrained": name,
        "model.embedding_blocks": 1,
        "model.head_blocks": 1,
        "data.train": str(wikitext() / "valid.txt"),
        "data.eval": str(folder / "held-out.npy"),
        "data.cache_dir": str(folder / "cache"),
        "data.seq_length": LENGTH,
        "train.batch_size": BATCH,
        "train.micro_batches": 2,
        "train.steps": STEPS,
        "optimizer.lr": MODELS[name],
        "optimizer.warmup_steps": 3,
        "optimizer.decay_steps": STEPS,
    }


def in_transformers(run: Path, held_out: Path) -> str:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def command(*arguments: object) -> str:
        return subprocess.check_output([sys.executable, "-m", "splitfl", *map(str, arguments)], text=True)

    command("export", run, run / "model")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    with torch.no_grad():
        losses = [model(rows, labels=rows).loss.item() for rows in torch.from_numpy(np.load(held_out)).split(BATCH)]
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    added = model.generate(prompt, max_new_tokens=40, do_sample=False)[0, prompt.shape[1] :]
    expected = tokenizer.decode(added, skip_special_tokens=True, clean_up_tokenization_spaces=False) + "\n"
    asking = ["generate", run, "--prompt", PROMPT, "--max-tokens", 40]
    engines = [
        [f"--set={key}={value}" for key, value in running.on(engine).items()] for engine in ("torch", "mindspore")
    ]
    same = all(command(*asking, *engine) == expected for engine in engines)
    return f"{math.exp(np.mean(losses)):.3f}; greedy text {'is the same' if same else 'DIFFERS'}"


def measure(_: Path | None) -> str:
    rows = []
    for name in MODELS:
        found: list[running.Outcome] = []
        for activations, gradients in CODECS:
            with running.scratch() as folder:
                settings = job(name, folder) | {"wire.activations": activations, "wire.gradients": gradients}
                found.append(running.launch(folder / "run", settings))
                plain = in_transformers(folder / "run", folder / "held-out.npy") if len(found) == 1 else ""
            (before, after), raw = (line.ppl or math.inf for line in found[-1].evaluations), found[0]
            change = after / (raw.evaluations[-1].ppl or math.inf) - 1
            saving = raw.bytes_between("backbone") / found[-1].bytes_between("backbone")
            figures = f"{before:.3f}", f"{after:.3f}", f"{change:+.2%}", f"{saving:.2f}", plain
            rows.append((name.partition("/")[2], f"`{activations}`, `{gradients}`", *figures))
            print(rows[-1], file=sys.stderr)
    header = (
        "model",
        "activations, gradients",
        "before",
        "after",
        "against raw",
        "times fewer bytes",
        "the export in transformers",
    )
    return running.table(header, rows)

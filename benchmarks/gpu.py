"""LoRA in bf16 on one GPU, beside transformers and peft. It needs no network, since the weights are random.

python -m benchmarks.gpu 1.7B|7B
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import lora, running, shape
from benchmarks.running import PARTIES
from splitfl.reporting import metrics

LENGTH, BATCH = 1024, 8
# The first steps compile kernels and record graphs.
STEPS, WARM_STEPS = 25, 5
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads")
# Llama's architecture, at the sizes of SmolLM2-1.7B and of Mistral-7B.
MODELS = {
    "1.7B": dict(zip(_SIZES, (49152, 2048, 8192, 24, 32), strict=True)) | {"tie_word_embeddings": True},
    "7B": dict(zip(_SIZES, (32000, 4096, 14336, 32, 8), strict=True)),
}
_OURS: dict[str, dict[str, Any]] = {
    "the defaults": {},
    "`wire: fp16`": {"wire.activations": "fp16", "wire.gradients": "fp16"},
}
_MAKE_MODEL = """
import json, sys, torch, transformers
with torch.device("cuda"):
    config = transformers.LlamaConfig(num_attention_heads=32, eos_token_id=0, **json.loads(sys.argv[2]))
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
"""


def prepare(name: str, folder: Path) -> str:
    """Writes the model and the data, and names the hardware. In a process of its own, which leaves the GPU empty."""
    ids = shape.rows(STEPS * BATCH * (LENGTH // shape.LENGTH)).reshape(STEPS * BATCH, -1)
    np.save(folder / "ids.npy", ids[:, : LENGTH + 1] + 100)
    command = [sys.executable, "-c", _MAKE_MODEL, str(folder / "model"), json.dumps(MODELS[name])]
    return subprocess.check_output(command, text=True).strip()


def theirs(folder: Path, kind: str) -> float:
    """The whole batch at once, which on a GPU is the fastest."""
    steps = lora.baseline_steps(kind, str(folder / "model"), folder / "ids.npy", 1, "bf16", STEPS, "cuda")
    return lora.rate(steps, WARM_STEPS)


def ours(folder: Path, settings: dict[str, Any], *options: str) -> float:
    """By the clock on the wall, so that the time between steps counts too."""
    job: dict[str, Any] = {f"parties.{role}.device": "gpu" for role in PARTIES}
    job |= {"model.pretrained": str(folder / "model"), "lora.rank": lora.RANK, "data.train": str(folder / "ids.npy")}
    job |= {"data.eval_fraction": None, "train.batch_size": BATCH, "train.steps": STEPS}
    with running.scratch() as scratch:
        run, ends = scratch / "run", list[float]()
        launcher = running.start(run, job | settings, *options, fitted=True)
        while len(ends) < STEPS and launcher.poll() is None:
            time.sleep(0.005)
            lines = (run / metrics.FILE).read_bytes().count(b"\n") if (run / metrics.FILE).exists() else 0
            ends += [time.perf_counter()] * (lines - len(ends))
        steps = running.finish(launcher, run).steps
    return sum(step.tokens for step in steps[WARM_STEPS:]) / (ends[-1] - ends[WARM_STEPS - 1])


def measure(name: str) -> str:
    with running.scratch() as folder:
        hardware = prepare(name, folder)
        rates = {"transformers and peft": (peft := theirs(folder, "peft"))}
        rates["the same, under `torch.compile`"] = theirs(folder, "compiled")
        rates |= {f"`launch`, {label}": ours(folder, settings) for label, settings in _OURS.items()}
    rows = [[contender, f"{rate:,.0f}", f"{rate / peft:.2f}"] for contender, rate in rates.items()]
    return f"{running.table((f'{name} parameters', 'tokens a second', 'ratio'), rows)}\n\nOn an {hardware}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    print(measure(parser.parse_args().model))

"""The model and data that every contender trains, and how a rate is taken from step times."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

HIDDEN, HEADS, LAYERS, FFN, VOCAB, LENGTH, BATCH = 256, 4, 5, 1024, 8192, 128, 8
LR, BETAS, DECAY = 1e-4, (0.9, 0.95), 0.1
WARM_STEPS = 3
# The baselines get the settings that splitfl makes for itself.
ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


def rows(count: int) -> np.ndarray:
    """Ids with the Zipf frequencies of text. None ends a document, so every token counts."""
    frequencies = 1 / np.arange(1, VOCAB + 1)
    return np.random.default_rng(0).choice(VOCAB, (count, LENGTH + 1), p=frequencies / frequencies.sum()).astype("i4")


def job(folder: Path, steps: int) -> dict[str, Any]:
    np.save(folder / "ids.npy", rows(steps * BATCH))
    return {
        "model.vocab_size": VOCAB,
        "model.hidden_size": HIDDEN,
        "model.num_layers": LAYERS,
        "model.num_heads": HEADS,
        "model.ffn_hidden_size": FFN,
        "data.train": str(folder / "ids.npy"),
        "data.seq_length": LENGTH,
        "train.steps": steps,
        "train.batch_size": BATCH,
        "train.checkpoint_every": 0,
        "optimizer.lr": LR,
    }


def rate(seconds: list[float]) -> float:
    """Tokens a second, over all steps after those that compile."""
    return BATCH * LENGTH / statistics.mean(seconds[WARM_STEPS:])

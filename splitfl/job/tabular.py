"""The defaults of `model.family: tabular`, which lie beneath a job's own settings. A run stores them spelled out."""

import math

DEFAULTS = {
    "model.hidden_size": 64,
    "model.num_layers": 1,
    # A step of so small a network costs much the same whatever its rows.
    "train.batch_size": 4096,
    "train.checkpoint_every": 500,
    "optimizer.lr": 7e-3,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 10,
    "optimizer.ema_decay": 0.9,
    "optimizer.weight_decay": 1.5,
    # A clip factor would tell the partners of each step's gradient.
    "optimizer.clip_norm": None,
}


def default_steps(rows: int) -> int:
    """A small table is soon learnt by heart, and a large one needs few epochs."""
    return 20 + math.ceil(0.9 * math.sqrt(rows))

"""The defaults of the models of a table, which lie beneath a job's own settings. A run stores them spelled out."""

import math
from collections.abc import Mapping
from typing import Any

from splitfl.job.schema import SCORECARD, SCORECARD_ROUNDS, TABULAR, Config

_NETWORK = {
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
# A network that stops by itself can be given more room to learn.
_VALIDATED_NETWORK = _NETWORK | {
    "model.num_layers": 2,
    "train.validation_fraction": 0.1,
    "train.batch_size": 512,
    "optimizer.ema_decay": 0.99,
    # A small table is learnt before so slow an average has forgotten the initial weights.
    "optimizer.ema_bias_correction": True,
    "optimizer.weight_decay": 0.5,
}
# A scorecard's batch is the rows that are scored at once.
_SCORECARD = {"train.batch_size": 4096, "train.checkpoint_every": 1, "optimizer.warmup_steps": 0}
KEYS = frozenset(_VALIDATED_NETWORK | _SCORECARD)

VALIDATE_EVERY = 20
_LEAST_PATIENCE, _LEAST_STEP_LIMIT, _EPOCH_LIMIT = 6, 3000, 30


def defaults(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """`given` are the job's settings, by dotted key."""
    family = str(given.get("model.family")).strip().lower()
    if family != TABULAR:
        return _SCORECARD if family == SCORECARD else {}
    keys = [key for key, value in given.items() if value is not None]
    has_length = any(key in ("train.steps", "train.epochs") or key.startswith("privacy.dp") for key in keys)
    return _VALIDATED_NETWORK if given.get("train.validation_fraction", not has_length) else _NETWORK


def default_steps(config: Config, rows: int, validates: bool) -> int:
    """For a run that `validates`, it is only a limit. Otherwise a small table would soon be learnt by heart."""
    if config.model.is_scorecard:
        return SCORECARD_ROUNDS
    if validates:
        return max(_LEAST_STEP_LIMIT, math.ceil(_EPOCH_LIMIT * rows / config.train.batch_size))
    return 20 + math.ceil(0.9 * math.sqrt(rows))


def patience(validations: int) -> int:
    """A model that has learnt for long improves slowly, and gets longer to show it."""
    return max(_LEAST_PATIENCE, validations // 4)

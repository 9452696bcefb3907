"""How the unset keys of a job with a pretrained model follow from the size of its data."""

import math
import textwrap

from splitfl.job import keys
from splitfl.job.load import Settings
from splitfl.job.schema import GRPO, Train, Trait

SHAPE, SCHEDULE = keys.marked(Trait.SHAPE), keys.marked(Trait.SCHEDULE)
# A job has one or the other.
LENGTH = ("train.steps", "train.epochs")

_EPOCHS, _MAX_EPOCHS, _MIN_STEPS, _PATIENCE = 3, 10, 30, 3
_MAX_HELD_OUT_ROWS = 256
_MICRO_BATCH_TOKENS, _MICRO_BATCH_TOKENS_ON_A_GPU = 1024, 2048


def eval_fraction(rows: int) -> float:
    return max(0.001, round(min(0.1, _MAX_HELD_OUT_ROWS / rows), 3))


def batch_size(rows: int) -> int:
    return 8 if rows >= 256 else min(4, rows)


def micro_batches(size: int, length: int, shares_cores: bool, has_gpu: bool) -> int:
    """For a batch of `size` rows, each of `length` tokens. Parties with the same cores gain nothing by overlapping."""
    tokens = _MICRO_BATCH_TOKENS_ON_A_GPU if has_gpu else _MICRO_BATCH_TOKENS
    return min(size, max(1 if shares_cores else 2, math.ceil(size * length / tokens)))


def steps(rows: int, size: int) -> int:
    epoch = math.ceil(rows / size)
    return min(max(_EPOCHS * epoch, _MIN_STEPS), _MAX_EPOCHS * epoch)


def schedule(train: Train, total: int, evaluates: bool, kept: Settings) -> Settings:
    """For a run of `total` steps, which has `kept` these values from its earlier starts.

    A run that is extended past the end of its decay would learn nothing, so the decay is extended with it.
    """
    # A reward often stays flat for a while before it rises.
    stops_early = evaluates and train.eval_every and train.objective != GRPO
    fitted = {
        "train.eval_every": min(math.ceil(total / 8), 500),
        "train.early_stopping": _PATIENCE if stops_early else 0,
        "optimizer.warmup_steps": min(total // 10, 100),
    }
    fitted = {key: kept.get(key, value) for key, value in fitted.items()}
    return fitted | {"optimizer.decay_steps": max(total, kept.get("optimizer.decay_steps", 1))}


def described(chosen: Settings) -> str:
    """For the user, as `--set` would take them."""
    pairs = " ".join(f"{key}={value}" for key, value in chosen.items())
    return "\n".join(
        textwrap.wrap(f"Chosen for unset keys: {pairs}", 100, subsequent_indent="  ", break_on_hyphens=False)
    )

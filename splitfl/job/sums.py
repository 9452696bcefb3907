"""Which jobs let an owner read the others' words from a secure sum, and the unset keys that keep a job from being one.

The limits come from `benchmarks/sums.py`. They lessen what a sum shows, and only `privacy.dp` bounds it.
"""

import math
from typing import NamedTuple

from splitfl.job.load import Settings
from splitfl.job.names import EMBEDDING, HEAD
from splitfl.job.schema import CAUSAL_LM, Config

# In the other owners' shares of a language model's sum.
MIN_TOKENS = 8192
# An objective's batch counts examples, which may be far shorter than a row. Each is taken to have this many tokens.
EXAMPLE_TOKENS = 64
# Of any other text model, whose texts are too short for a batch to hide them.
MIN_FROZEN_BLOCKS = 3
LORA_RANK = 16


class Leak(NamedTuple):
    # It completes "each owner could list many of the others' words ...".
    how: str
    # An instruction.
    remedy: str


def leak(config: Config) -> Leak | None:
    """Of a job whose model reads text."""
    if config.privacy.dp or not has_sums(config):
        return None
    if _trains_table(config):
        remedy = f"train adapters alone, with lora.rank: {LORA_RANK} and no lora.parties"
        if not config.model.pretrained:
            remedy = f"start from a model.pretrained, and {remedy}"
        return Leak("from the sums of the embedding table's rows", remedy)
    if config.model.task in (None, CAUSAL_LM):
        if config.train.batch_size >= _least_batch_size(config):
            return None
        remedy = f"raise train.batch_size to {_least_batch_size(config):,}"
        return Leak(f"from sums that hold fewer than {MIN_TOKENS:,} tokens of the others", remedy)
    if EMBEDDING not in config.train.frozen or not (config.model.backbones or _is_deep(config)):
        remedy = f"set train.frozen: [{EMBEDDING}]"
        if not config.model.backbones:
            remedy += f", with {MIN_FROZEN_BLOCKS} or more model.embedding_blocks"
        return Leak("from the sums of the first blocks' adapters", remedy)
    return None


def has_few_rows(config: Config, rows: int) -> bool:
    """Whether an owner with that many has the same ones in every sum, so that the sums together show their order."""
    return has_sums(config) and not config.privacy.dp and rows <= config.train.batch_size


def has_sums(config: Config) -> bool:
    return len(config.owners or ()) > 1 and not config.by_columns and config.federation.ends != "private"


def owners_in_a_sum(config: Config) -> int:
    """The fewest."""
    return config.federation.min_owners or len(config.owners or ())


def language_model_batch_size(config: Config) -> int:
    """For an unset `train.batch_size`, once the length of a row is known."""
    return max(config.train.batch_size, _least_batch_size(config))


def frozen_start(config: Config, blocks: int) -> Settings:
    """For any other text model, which has that many blocks. A provider's blocks are in no sum."""
    found: Settings = {"train.frozen": [EMBEDDING]}
    if not config.model.backbones:
        found["model.embedding_blocks"] = min(blocks, max(MIN_FROZEN_BLOCKS, blocks // 2))
    return found


def _least_batch_size(config: Config) -> int:
    steps = config.federation.average_every if config.federation.ends == "averaged" else 1
    tokens = config.data.seq_length if config.train.is_supervised else min(config.data.seq_length, EXAMPLE_TOKENS)
    return math.ceil(MIN_TOKENS / (max(1, owners_in_a_sum(config) - 1) * tokens * steps))


def _trains_table(config: Config) -> bool:
    """The head has a language model's output table, which shows the tokens too."""
    holders = (EMBEDDING, HEAD) if config.model.task in (None, CAUSAL_LM) else (EMBEDDING,)
    spared = [*config.train.frozen, *(config.lora.parties if config.lora.rank else [])]
    return any(name not in spared for name in holders)


def _is_deep(config: Config) -> bool:
    return config.model.embedding_blocks >= MIN_FROZEN_BLOCKS

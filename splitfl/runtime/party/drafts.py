"""Guesses at a text's next tokens, which go round with its last one. The head keeps those that it would have picked."""

from collections.abc import Callable

import numpy as np

from splitfl.data.text.tokenizer import Tokenizer
from splitfl.engines import torch as engine
from splitfl.job.schema import Config

FROM_PROMPT, NO_DRAFTS = "prompt", "none"
# From one text's ids and a limit, to at most that many more.
Drafter = Callable[[list[int], int], list[int]]
# By the number of last tokens that have occurred before. A longer match is likelier to go on.
_DRAFT_LENGTHS = (0, 1, 4, 6, 8, 10)


def hides_patterns(config: Config) -> bool:
    """A kept draft or a shared prefix shows in the traffic, and a rejected draft crosses again with other noise."""
    privacy = config.privacy
    return bool(privacy.activations or privacy.embedding_dp or privacy.max_recovered or privacy.attestation)


def source_of(config: Config, tokenizer: Tokenizer) -> Callable[[], Drafter] | None:
    """What makes each text's drafter."""
    name = config.generation.drafts or (NO_DRAFTS if hides_patterns(config) else FROM_PROMPT)
    if name.lower() == NO_DRAFTS:
        return None
    if name.lower() == FROM_PROMPT:
        return lambda: looked_up
    engine.require("generation.drafts: a model runs on the torch engine, which")
    from splitfl.engines.torch.draft_model import DraftModel

    return DraftModel(name, tokenizer).new_drafter


def looked_up(context: list[int], limit: int) -> list[int]:
    """What came after the latest earlier place where the text went as it does now, for the most tokens."""
    ids, matched = np.array(context), 0
    places = np.arange(1, len(ids))
    while matched + 1 < min(len(_DRAFT_LENGTHS), len(ids)):
        longer = places[(places > matched) & (ids[places - 1 - matched] == ids[-1 - matched])]
        if not len(longer):
            break
        places, matched = longer, matched + 1
    if not matched:
        return []
    return context[places[-1] :][: min(limit, _DRAFT_LENGTHS[matched])]

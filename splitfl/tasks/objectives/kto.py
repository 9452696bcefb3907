"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): each answer is only marked as good or bad."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.text import feedback, records
from splitfl.data.text.answers import Reader, Written
from splitfl.data.text.records import Fields
from splitfl.data.text.sequences import Example, Tokens
from splitfl.tasks.objectives import dpo
from splitfl.tasks.objectives.objective import Batch, Model, Objective, Result, sigmoid


def verdict(fields: Fields) -> bool | None:
    """None for a record whose label says neither good nor bad."""
    key = fields.first_of(*feedback.LABELS)
    fields.used.add(key)
    return feedback.truth(fields.get(key))


def _read(fields: Fields, record: Mapping[str, Any]) -> list[Written]:
    if dpo.is_pair(fields):
        chosen, rejected = dpo.read_pair(fields, record)[0].texts
        return [Written([chosen], {"label": True}), Written([rejected], {"label": False})]
    label = verdict(fields)
    text = "" if label is None else records.document(fields)
    if isinstance(text, str):
        raise InputError(
            f'{fields.place} needs a "prompt", a "completion" and a "label" of true or false for KTO;'
            " to learn only the answers that are not marked as bad, set train.objective=sft"
        )
    if isinstance(text, records.Chat) and not text.first_answer:  # The label is for a chat's last answer.
        text = text._replace(first_answer=len(text.messages) - 1)
    return [Written([text], {"label": label})]


class Kto(Objective):
    reader = Reader(_read)
    own_passes = 2

    def prepare(self, model: Model, examples: Sequence[Example]) -> Sequence[Example]:
        """The KL divergence is estimated on each prompt with the answer of the example before it."""
        if self.settings.batch_size < 2:
            raise InputError("KTO compares the examples of a batch; raise train.batch_size to 2 or more", public=True)
        own = [example.sequences[0] for example in examples]
        mismatched = [Example([Tokens.of(one.prompt, own[at - 1].answer)], {}) for at, one in enumerate(own)]
        ours, theirs = (model.log_probabilities(mismatched, of_reference) for of_reference in (False, True))
        drift = sum(float((one - other).sum(dtype=np.float64)) for one, other in zip(ours, theirs, strict=True))
        kl = max(0.0, drift / max(1, len(examples)))
        return [example._replace(values={**example.values, "kl": kl}) for example in examples]

    def loss(self, batch: Batch, logprobs: np.ndarray) -> Result:
        is_good, kl = (np.array([example.values[key] for example in batch.examples]) for key in ("label", "kl"))
        rewards = self.beta * (logprobs - batch.reference).sum(1, dtype=np.float64)
        signs = np.where(is_good, 1, -1)
        values = sigmoid(signs * (rewards - self.beta * kl))
        slopes = -signs * self.beta * values * (1 - values)
        figures = {"chosen_reward": rewards[is_good], "rejected_reward": rewards[~is_good], "kl": kl}
        return Result(1 - values, slopes[:, None] * batch.mask, figures)

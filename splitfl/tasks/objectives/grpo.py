"""Group relative policy optimisation (Shao et al., 2024), with TRL's defaults: one update for each batch of samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.text import prompts
from splitfl.data.text.answers import Reader, Written
from splitfl.data.text.records import Chat, Fields, Pair
from splitfl.data.text.sequences import Example
from splitfl.job.names import OWN_FIGURE
from splitfl.job.schema import Train
from splitfl.tasks.objectives.objective import Batch, Model, Objective, Result
from splitfl.tasks.objectives.rewards import Rewards

# TRL adds it to a group's standard deviation.
_EPSILON = 1e-4


def _read(fields: Fields, record: Mapping[str, Any]) -> list[Written]:
    asked = prompts.asked_in(fields, "data.columns")
    text = Pair(asked, "", fields.place) if isinstance(asked, str) else asked
    if isinstance(text, Chat) and [message["role"] for message in text.messages[-1:]] in ([], ["assistant"]):
        raise InputError(f"{fields.place}: a prompt should end with a message that the assistant is to answer")
    return [Written([text], {**record, "prompt": text.prompt if isinstance(text, Pair) else text.messages})]


class Grpo(Objective):
    reader = Reader(_read, has_prompts_only=True, keeps_columns=True)
    unit = "tokens"
    own_passes = 1
    learning_rates = 1e-4, 1e-6

    def __init__(self, train: Train) -> None:
        super().__init__(train)
        self.sequences, self.new_tokens = train.group_size, train.max_new_tokens

    def open(self, engine: str) -> None:
        self._rewards = Rewards(self.settings)

    def prepare(self, model: Model, examples: Sequence[Example]) -> Sequence[Example]:
        groups = model.complete(examples, self.sequences if model.training else 1)
        if not (model.is_head and groups):
            return groups
        rewards, logged = self._rewards.of(groups, model)
        pairs = zip(groups, rewards, strict=True)
        return [Example(group.sequences, {"rewards": own, "logged": logged}) for group, own in pairs]

    def count(self, example: Example, training: bool) -> int:
        return sum(len(one.answer) for one in example.sequences) if training else 1

    def loss(self, batch: Batch, logprobs: np.ndarray) -> Result:
        """In an evaluation it is the negative reward, so that the best checkpoint is the one that earns the most."""
        # By group, function and answer. A function may give an answer no reward.
        given = np.ma.masked_invalid([example.values["rewards"] for example in batch.examples])
        rewards = given.sum(1)
        figures = {"reward": rewards.compressed(), "completion_length": batch.mask.sum(1)}
        for at, name in enumerate(self._rewards.names):
            figures[f"{OWN_FIGURE}rewards/{name}"] = given[:, at].compressed()
        for name, values in batch.examples[0].values["logged"].items():
            figures[f"{OWN_FIGURE}{name}"] = np.array(values)
        drift = logprobs - batch.reference if self.beta else np.zeros_like(logprobs)
        kl = np.expm1(-drift) + drift
        if self.beta:
            figures["kl"] = kl[batch.mask]
        if not batch.training:
            return Result(-rewards.filled(0)[:, 0], drift, figures)

        spread = rewards.std(1, ddof=1, keepdims=True)
        advantages = ((rewards - rewards.mean(1, keepdims=True)) / (spread + _EPSILON)).filled(0).reshape(-1, 1)
        losses = ((self.beta * kl - advantages) * batch.mask).reshape(len(batch.examples), -1).sum(1)
        return Result(
            losses, (self.beta * drift - advantages) * batch.mask, figures | {"reward_std": spread.compressed()}
        )

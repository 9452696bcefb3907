"""Direct preference optimisation (Rafailov et al., 2023), with TRL's default loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.text import records
from splitfl.data.text.answers import Reader, Written
from splitfl.data.text.records import Fields
from splitfl.tasks.objectives.objective import Batch, Objective, Result, sigmoid


def is_pair(fields: Fields) -> bool:
    return "chosen" in fields and "rejected" in fields and (fields.has("chosen") or fields.has("rejected"))


def read_pair(fields: Fields, _: Mapping[str, Any]) -> list[Written]:
    if not is_pair(fields):
        raise InputError(
            f'{fields.place} needs a "chosen" and a "rejected" answer for DPO, but it has'
            f" {', '.join(filter(fields.has, fields)):.200}; name their columns in data.columns"
        )
    chosen, rejected = (
        records.preference(fields, "chosen", "rejected"),
        records.preference(fields, "rejected", "chosen"),
    )
    return [Written((chosen, rejected))]


class Dpo(Objective):
    reader = Reader(read_pair)
    sequences = 2

    def loss(self, batch: Batch, logprobs: np.ndarray) -> Result:
        rewards = self.beta * (logprobs - batch.reference).sum(1, dtype=np.float64)
        chosen, rejected = rewards[0::2], rewards[1::2]
        margins = chosen - rejected
        slopes = np.outer(self.beta * sigmoid(-margins), [-1, 1]).reshape(-1, 1)
        figures = {"accuracy": margins > 0, "margin": margins, "chosen_reward": chosen, "rejected_reward": rejected}
        return Result(np.logaddexp(0, -margins), slopes * batch.mask, figures)

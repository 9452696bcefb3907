"""What an audit is of: one owner's job and weights, from a checkpoint or from before the run."""

import math
from pathlib import Path
from typing import NamedTuple

from splitfl.core.tensors import Lazy
from splitfl.data.batches import batches_in
from splitfl.job.load import Settings, override
from splitfl.job.schema import DPO, KTO, SFT, Config, Federation
from splitfl.job.topology import topology_of
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.objectives import objective_of


class NoAttack(Exception):
    """splitfl has none for this model or data."""


class Effort(NamedTuple):
    # How much of the owner's text is attacked, and how many secrets are planted in it.
    tokens: int = 2048
    canaries: int = 32
    public_text: tuple[str, ...] = ()
    # Whether the findings show some of the text.
    quotes: bool = False


class Subject(NamedTuple):
    # With one route, and with the model's public weights as its `model.pretrained`.
    config: Config
    run: Path
    # The owner's, and the backbones' as far as they are known.
    weights: Lazy
    data_state: DataState | None
    # Of the weights.
    step: int
    # How many steps the provider has watched, and the fewest times that it has seen a row.
    steps_sent: int
    sendings: int = 1
    # How often a step sends each of its rows.
    copies: int = 1

    def supervised(self) -> "Subject":
        """Preferences are attacked as their prompts with the good answers. A step sends each several times."""
        objective = objective_of(self.config.train)
        if not objective:
            return self
        if self.config.train.objective not in (DPO, KTO):
            raise NoAttack("sampled answers, or on the gradients of your own loss")
        config = override(self.config, {"train.objective": SFT, "train.beta": None})
        return self._replace(config=config, copies=objective.sequences * objective.forwards)

    def epochs(self, rows: int) -> int:
        """How often the provider sees each of that many training rows."""
        return self.copies * max(
            self.sendings, math.ceil(self.steps_sent / batches_in(rows, self.config.train.batch_size))
        )


def on_this_cpu(config: Config, **local: object) -> Config:
    """The job as the audit runs it, which reads no held-out rows."""
    local |= {"device": "cpu", "precision": "fp32", "threads": None, "shared_weights": None}
    settings = {f"parties.{name}.{key}": value for name in topology_of(config).parties for key, value in local.items()}
    return override(config, settings | {"data.eval": None})


def with_data(config: Config, settings: Settings) -> Config:
    """The job as its owner's parties read it, but with other data."""
    owner = next(iter(topology_of(config).owners), None)
    first = config.party(topology_of(config).routes[0].names[0])
    parties = type(config.parties)(embedding=first)
    alone = {"owners": None, "federation": Federation(), "parties": parties}
    return override(config.as_read_by(owner).model_copy(update=alone), settings)


def as_public_data(paths: tuple[str, ...], folder: str) -> Settings:
    """The attacker's own text needs no mask."""
    unset = dict.fromkeys(("data.eval", "data.eval_fraction", "privacy.mask"))
    return unset | {"data.train": list(paths) or None, "data.cache_dir": folder}

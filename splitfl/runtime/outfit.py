"""What a party makes of its config before it joins: its data, its plan and the source of its first weights."""

import shutil
from pathlib import Path

import numpy as np

from splitfl import files
from splitfl.config.load import override
from splitfl.config.schema import Config
from splitfl.data import tokenizer
from splitfl.data.feed import Base, Feed
from splitfl.engines.stage import Plan
from splitfl.errors import InputError
from splitfl.models import hub_config, slices
from splitfl.models.hub_model import GENERATION_SETTINGS
from splitfl.models.resolve import architecture, open_pretrained, resolve
from splitfl.roles import BACKBONE, PARTIES, Role
from splitfl.tensors import Lazy, TensorType

# In the head's folder: the tokenizer and the pretrained model's settings, so that a run needs nothing outside it.
BASE = "base"


class Outfit:
    def __init__(self, config: Config, role: Role, run: Path | None) -> None:
        """Without a `run` to cache it in, no data is read."""
        self._pretrained = pretrained = open_pretrained(config, [] if role == BACKBONE else tokenizer.FILES)
        base = None
        if pretrained:
            own = pretrained.folder / tokenizer.FILE
            base = Base(str(own) if own.exists() else None, pretrained.eod_id)
        self.feed = Feed(config, run, base) if run and role != BACKBONE else None
        config = resolve(config, pretrained, self.feed.tokenizer.vocab_size if self.feed else None)
        if self.feed:
            self.feed.check_vocabulary(architecture(config).vocab_size)
            config = override(config, {"data.eod_id": self.feed.eod_id, "data.tokenizer": self.feed.tokenizer_name})
        self.config = config
        self.plan = _plan(config, role)
        self._dtypes = {
            name: pretrained.check(name, parameter.shape)
            for name, parameter in self.plan.parameters.items()
            if pretrained and not slices.is_adapter(name)
        }

    def first_weights(self) -> Lazy:
        plan = self.plan

        def read(name: str) -> np.ndarray:
            if self._pretrained and name in self._dtypes:
                return self._pretrained.read(name)
            return plan.parameters[name].initial(name, plan.seed, plan.model.hidden_size)

        shapes = {name: parameter.shape for name, parameter in plan.parameters.items()}
        return Lazy(
            {name: TensorType(self._dtypes.get(name, "float32"), shape) for name, shape in shapes.items()}, read
        )

    def keep_base(self, folder: Path) -> None:
        draft = folder / f".{BASE}"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        if self.feed and self.feed.tokenizer_name:
            self.feed.tokenizer.save(draft)
        for name in (hub_config.FILE, GENERATION_SETTINGS):
            if self._pretrained and (self._pretrained.folder / name).exists():
                shutil.copyfile(self._pretrained.folder / name, draft / name)
        for path in draft.iterdir():
            files.sync(path)
        shutil.rmtree(folder / BASE, ignore_errors=True)
        draft.rename(folder / BASE)


def _plan(config: Config, role: Role) -> Plan:
    model = architecture(config)
    held = {party: slices.parameters(model, party, config) for party in PARTIES}
    learners = [party for party in PARTIES if any(parameter.trained for parameter in held[party].values())]
    if not learners and config.train.steps != 0:
        raise InputError("train.frozen and lora.parties leave nothing to train", public=True)
    # A trained word table is the embedding's to find gradients for, wherever it is held.
    earlier = [party for party in learners if PARTIES.index(party) < PARTIES.index(role)]
    input_gradients = slices.trains_table(model, config) or bool(earlier)
    return Plan(
        role,
        model,
        slices.part_of(model, role),
        held[role],
        config.lora.scale,
        input_gradients,
        config.party(role),
        config.optimizer,
        config.party_seed(role),
    )

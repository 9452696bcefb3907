"""What a party makes of its config before it joins: its data, its plan and the source of its first weights."""

from pathlib import Path

from splitfl.config.load import override
from splitfl.config.schema import Config
from splitfl.data.feed import Feed
from splitfl.engines.stage import Plan
from splitfl.models import pangu
from splitfl.models.resolve import architecture, open_pretrained, resolve
from splitfl.roles import BACKBONE, Role
from splitfl.tensors import Tensors


class Outfit:
    def __init__(self, config: Config, role: Role, run: Path) -> None:
        self._pretrained = open_pretrained(config)
        eod_id = self._pretrained.eod_id if self._pretrained else None
        self.feed = None if role == BACKBONE else Feed(config, run, eod_id)
        config = resolve(config, self._pretrained, self.feed.tokenizer.vocab_size if self.feed else None)
        model = architecture(config)
        if self.feed:
            self.feed.check_vocabulary(model.vocab_size)
            config = override(config, {"data.eod_id": self.feed.eod_id, "data.tokenizer": self.feed.tokenizer_name})
        self.config = config
        parameters = pangu.parameters(model, role, config.optimizer.decay_final_norm)
        self.plan = Plan(role, model, parameters, config.party(role), config.optimizer, config.party_seed(role))
        if self._pretrained:
            for name, parameter in parameters.items():
                self._pretrained.check(name, parameter.shape)

    def first_weights(self) -> Tensors:
        plan = self.plan
        if self._pretrained:
            return {name: self._pretrained.read(name) for name in plan.parameters}
        return {name: p.initial(name, plan.seed, plan.model.hidden_size) for name, p in plan.parameters.items()}

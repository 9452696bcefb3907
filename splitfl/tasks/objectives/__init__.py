"""What a language model can learn from besides the next token: preferences, rewards, or a loss of the user's."""

from splitfl.job.schema import DPO, GRPO, KTO, Train
from splitfl.tasks.objectives.custom import Custom
from splitfl.tasks.objectives.dpo import Dpo
from splitfl.tasks.objectives.grpo import Grpo
from splitfl.tasks.objectives.kto import Kto
from splitfl.tasks.objectives.objective import Objective

_BY_NAME: dict[str | None, type[Objective]] = {DPO: Dpo, KTO: Kto, GRPO: Grpo}


def objective_of(train: Train) -> Objective | None:
    """None for supervised training."""
    return None if train.is_supervised else _BY_NAME.get(train.objective, Custom)(train)

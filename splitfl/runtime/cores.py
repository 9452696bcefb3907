"""How parties on one machine share its cores."""

import math
import os
from dataclasses import replace

from splitfl.config.schema import Config
from splitfl.engines.stage import Plan
from splitfl.models import slices
from splitfl.roles import PARTIES, Role


def available() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(role: Role, costs: dict[Role, float], micro_batches: int, cores: int) -> int:
    """With one micro-batch the parties take turns at all cores. In a pipeline they share them by their work."""
    if micro_batches == 1:
        return cores
    return max(1, round(cores * costs[role] / sum(costs.values())))


def with_share_of_cores(plan: Plan, config: Config) -> Plan:
    if plan.site.threads or plan.site.device != "cpu" or "OMP_NUM_THREADS" in os.environ:
        return plan
    costs = {role: _cost(plan, role, config) for role in PARTIES}
    threads = threads_for(plan.role, costs, min(config.train.micro_batches, config.wire.max_in_flight), available())
    return replace(plan, site=plan.site.model_copy(update={"threads": threads}))


def _cost(plan: Plan, role: Role, config: Config) -> float:
    """Multiplications a token: the blocks' matrices, and the table by which the head scores."""
    if config.party(role).device != "cpu":
        return 0.0
    model, part = plan.model, slices.part_of(plan.model, role)
    block = sum(map(math.prod, slices.matrices(model).values()))
    scoring = (model.num_layers - slices.block_count(model)) * block + model.vocab_size * model.hidden_size
    return 1 + len(part.blocks) * block + part.scores * scoring

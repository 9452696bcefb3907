"""How parties on one machine share its cores and its GPUs."""

import os
from collections.abc import Collection
from dataclasses import replace

from splitfl.engines.stage import StageSpec
from splitfl.job.topology import Party
from splitfl.models.partition import part_of
from splitfl.tasks.task import Task


def available() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def share_of(name: str, costs: dict[str, float], cores: list[int]) -> list[int]:
    """In proportion to the work, and at least one."""
    before, total = sum(list(costs.values())[: list(costs).index(name)]), sum(costs.values())
    first = min(len(cores) - 1, round(len(cores) * before / total))
    return cores[first : max(first + 1, round(len(cores) * (before + costs[name]) / total))]


def take_share(task: Task, neighbours: Collection[str]) -> StageSpec:
    """Binds this thread, and so the engine's, to them: an engine's idle threads spin, and would slow its neighbour.

    With one micro-batch the parties take turns, and each has all the cores.
    """
    spec, config, own_cost = task.spec, task.config, _work(task, task.party)
    if spec.local.device == "gpu" and spec.local.device_id is None and task.party.name in neighbours:
        users = [name for name in task.topology.parties if name in neighbours and config.party(name).device == "gpu"]
        # MindSpore cannot say how many devices there are, so its parties share the first unless they are told.
        number = users.index(task.party.name) if spec.local.engine != "mindspore" else None
        return replace(spec, local=spec.local.model_copy(update={"device_id": number}))
    pipelined = min(config.train.micro_batches, config.wire.max_in_flight) * len(task.topology.routes) > 1
    chosen = spec.local.threads or spec.local.device != "cpu" or "OMP_NUM_THREADS" in os.environ
    if chosen or not pipelined or own_cost is None or task.party.name not in neighbours:
        return spec
    costs = {
        name: 1 + (_work(task, party) or 0) * len(task.topology.routes_through(name))
        for name, party in task.topology.parties.items()
        if name in neighbours and config.party(name).device == "cpu"
    }
    cores = share_of(task.party.name, costs, available())
    if hasattr(os, "sched_setaffinity") and own_cost:
        os.sched_setaffinity(0, cores)
    return replace(spec, local=spec.local.model_copy(update={"threads": len(cores)}))


def _work(task: Task, party: Party) -> float | None:
    """Of a language model. In an image model, a weight's size says little of its work."""
    model = task.model
    return model.work(part_of(model, party, task.config)) if model and model.output_table else None

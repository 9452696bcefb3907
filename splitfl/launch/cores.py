"""How parties on one machine share its cores and its GPUs."""

import fcntl
import functools
import os
import statistics
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from splitfl.engines.stage import StageSpec
from splitfl.job.topology import Party
from splitfl.models.partition import part_of
from splitfl.runtime.party.scaled import Turn
from splitfl.tasks.task import Task

_TURN_FILE = ".cores.lock"
# The mean work of a core, as a share of the busiest one's.
_EVEN = 0.88


def available() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def share_of(name: str, costs: dict[str, float], cores: list[int]) -> list[int]:
    """In proportion to the work, and at least one."""
    before, total = sum(list(costs.values())[: list(costs).index(name)]), sum(costs.values())
    first = min(len(cores) - 1, round(len(cores) * before / total))
    return cores[first : max(first + 1, round(len(cores) * (before + costs[name]) / total))]


def with_device(task: Task, neighbours: Collection[str]) -> StageSpec:
    """The parties of one machine take its GPUs in turn."""
    spec, config = task.spec, task.config
    # MindSpore cannot say how many devices there are, so its parties share the first unless they are told.
    is_open = spec.local.device == "gpu" and spec.local.device_id is None and spec.local.engine != "mindspore"
    if not is_open or task.party.name not in neighbours:
        return spec
    users = [name for name in task.topology.parties if name in neighbours and config.party(name).device == "gpu"]
    return replace(spec, local=spec.local.model_copy(update={"device_id": users.index(task.party.name)}))


def take_share(task: Task, neighbours: Collection[str]) -> StageSpec:
    """If the cores are divided, it binds this thread, and so the engine's, to the party's own."""
    spec = with_device(task, neighbours)
    shares = _even_shares(task, neighbours) if _competes(task, neighbours) else None
    if not shares:
        return spec
    cores = shares[task.party.name]
    if hasattr(os, "sched_setaffinity") and _work(task, task.party):
        os.sched_setaffinity(0, cores)
    return replace(spec, local=spec.local.model_copy(update={"threads": len(cores)}))


def turn_of(task: Task, neighbours: Collection[str], run: Path) -> Turn:
    """If the cores do not divide as the work does, one party at a time computes, on all of them."""
    if not _competes(task, neighbours) or _even_shares(task, neighbours) or _work(task, task.party) == 0:
        return nullcontext
    return functools.partial(_holding, run / _TURN_FILE)


@contextmanager
def _holding(path: Path) -> Iterator[None]:
    """`filelock` polls, which would leave the cores idle between two turns."""
    with ExitStack() as stack:
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def _competes(task: Task, neighbours: Collection[str]) -> bool:
    """Whether splitfl decides how it shares the cores. With one micro-batch, no two parties compute at once."""
    local, config = task.config.party(task.party.name), task.config
    is_pipelined = min(config.train.micro_batches, config.wire.max_in_flight) * len(task.topology.routes) > 1
    is_chosen = local.threads or local.device != "cpu" or "OMP_NUM_THREADS" in os.environ
    return bool(is_pipelined and task.model and task.party.name in neighbours and not is_chosen)


def _even_shares(task: Task, neighbours: Collection[str]) -> dict[str, list[int]] | None:
    """By party. None if they would leave some core with much more work than the others."""
    if _work(task, task.party) is None:
        return None
    costs = {
        name: 1 + (_work(task, party) or 0) * len(task.topology.routes_through(name))
        for name, party in task.topology.parties.items()
        if name in neighbours and task.config.party(name).device == "cpu"
    }
    cores = available()
    shares = {name: share_of(name, costs, cores) for name in costs}
    loads = [sum(costs[name] / len(own) for name, own in shares.items() if core in own) for core in cores]
    return shares if statistics.mean(loads) >= _EVEN * max(loads) else None


def _work(task: Task, party: Party) -> float | None:
    """Of a language model. In an image model, a weight's size says little of its work."""
    model = task.model
    return model.work(part_of(model, party, task.config)) if model and model.output_table else None

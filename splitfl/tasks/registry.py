"""The table of tasks, and which of them a job is."""

import functools
import importlib
import pkgutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.data.problem_type import SINGLE_LABEL
from splitfl.engines.torch import LOCK
from splitfl.job.resolved import ResolvedJob, resolve
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.models import auto
from splitfl.models.auto import AutoModel
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.objectives import objective_of
from splitfl.tasks.spec import TaskSpec
from splitfl.tasks.task import PRETRAINED_ENDS, Dataset, Task

CUSTOM = "custom"


@functools.cache
def tasks() -> dict[str, TaskSpec]:
    """By name: the `TASK` of each file in this package that has one."""
    files = pkgutil.iter_modules([str(Path(__file__).parent)])
    modules = [importlib.import_module(f"{__package__}.{file.name}") for file in files]
    return {module.TASK.name: module.TASK for module in modules if hasattr(module, "TASK")}


def auto_models() -> dict[str, AutoModel]:
    """By the values that `model.task` can have."""
    return {name: task.auto_model for name, task in tasks().items() if task.auto_model}


def task_of(config: Config) -> TaskSpec:
    """Of a job that the parties have resolved, or that `described` has given."""
    model = config.model
    if model.task and model.task not in auto_models():
        raise InputError(f"model.task should be one of {', '.join(auto_models())}", public=True)
    task = tasks()[CUSTOM if model.is_custom else str(model.family) if model.is_tabular else model.task or CAUSAL_LM]
    if objective := objective_of(config.train):
        if task.name != CAUSAL_LM:
            raise InputError("train.objective is for a language model that continues texts; remove it", public=True)
        return replace(task, unit=objective.unit)
    return _sibling(task, model.problem_type) if model.problem_type and not model.is_custom else task


def _sibling(task: TaskSpec, problem_type: str) -> TaskSpec:
    """The task that has the same model, and labels of that kind. Only the owner knows which it is."""
    auto_class = task.auto_model and task.auto_model.auto_class
    for name, one in auto_models().items():
        if one.auto_class == auto_class and (one.problem_type or SINGLE_LABEL) == problem_type:
            return tasks()[name]
    return task


def described(config: Config) -> Config:
    """With `model.family: transformers` and a task, if that is what it needs. Only `config.json` is fetched."""
    return auto.described(config, auto_models()) if task_of(config).auto_model else config


def load_task(job: ResolvedJob, run: Path | None, data_state: DataState | None = None) -> Task:
    """One party's part in the job. Without a `run` to cache it in, no data is read.

    `data_state` is how the run's checkpoints say that it reads its data.
    """
    config, name = described(job.config), job.party.name
    # transformers imports its parts when they are first named, which fails if two parties' threads do so at once.
    with LOCK if config.model.family == TRANSFORMERS else nullcontext():
        task = task_of(config).load(resolve(config, name, job.mode), run, data_state)
    task.pretrained_ends = (
        run / name / PRETRAINED_ENDS if run and task.party.reads and config.privacy.warmup_steps else None
    )
    return task


def open_dataset(job: ResolvedJob, run: Path, data_state: DataState | None) -> Dataset:
    """What that party reads, without building the model."""
    config = described(job.config)
    return task_of(config).open_dataset(resolve(config, job.party.name, job.mode), run, data_state)

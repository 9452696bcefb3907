"""Which task a job is."""

from contextlib import nullcontext
from pathlib import Path

from splitfl.engines.torch import LOCK
from splitfl.job.resolved import ResolvedJob, resolve
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.job.terms import Terms
from splitfl.models import auto
from splitfl.tasks.custom import OwnTask
from splitfl.tasks.hub_language import HubLanguageTask
from splitfl.tasks.labelled import LabelledTask
from splitfl.tasks.language import LanguageTask
from splitfl.tasks.tabular import TabularTask
from splitfl.tasks.task import WARMED, Dataset, Task


def task_type(config: Config) -> type[LanguageTask | OwnTask | HubLanguageTask | LabelledTask]:
    """Of a job that the parties have resolved, or that `auto.described` has given."""
    model = config.model
    if model.family == TRANSFORMERS:
        return HubLanguageTask if model.task == CAUSAL_LM else LabelledTask
    return TabularTask if model.is_tabular else OwnTask if model.is_own else LanguageTask


def unit_of(config: Config) -> str:
    """What the loss of such a job is a mean over."""
    model = config.model
    return "rows" if model.is_own or model.is_tabular else auto.TASKS[model.task or CAUSAL_LM].unit


def load_task(job: ResolvedJob, run: Path | None, history: Terms | None = None) -> Task:
    """One party's part in the job. Without a `run` to cache it in, no data is read.

    `history` is how the run's checkpoints say that it reads its data.
    """
    config, name = auto.described(job.config), job.party.name
    # transformers imports its parts when they are first named, which fails if two parties' threads do so at once.
    with LOCK if config.model.family == TRANSFORMERS else nullcontext():
        task = task_type(config)(resolve(config, name, job.mode), run, history)
    task.warmed = run / name / WARMED if run and task.party.reads and config.privacy.warmup_steps else None
    return task


def open_dataset(job: ResolvedJob, run: Path, history: Terms | None) -> Dataset:
    """What that party reads, without building the model."""
    config = auto.described(job.config)
    return task_type(config).open_dataset(resolve(config, job.party.name, job.mode), run, history)

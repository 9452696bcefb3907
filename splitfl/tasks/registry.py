"""Which task a job is."""

from contextlib import nullcontext
from pathlib import Path

from splitfl.engines.torch import LOCK
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.job.terms import Terms
from splitfl.job.topology import Party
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


def load_task(
    config: Config, name: str, run: Path | None, history: Terms | None = None, predicts: bool = False
) -> Task:
    """The party `name`'s part in the job. Without a `run` to cache it in, no data is read.

    `history` is how the run's checkpoints say that it reads its data. A task that `predicts` needs no labels.
    """
    # transformers imports its parts when they are first named, which fails if two parties' threads do so at once.
    with LOCK if (config := auto.described(config)).model.family == TRANSFORMERS else nullcontext():
        task = task_type(config)(config, name, run, history, predicts)
    task.warmed = run / name / WARMED if run and task.party.reads and config.privacy.warmup_steps else None
    return task


def open_dataset(config: Config, party: Party, run: Path, history: Terms | None) -> Dataset:
    """What that party reads, without building the model."""
    return task_type(config := auto.described(config)).open_dataset(config, party, run, history)

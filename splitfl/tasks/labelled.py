"""What the tasks whose examples have labels share: from a dataset and its metrics, the whole `TaskSpec`."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from splitfl.core.errors import InputError
from splitfl.data.labelled import Labelled
from splitfl.data.problem_type import SINGLE_LABEL, OtherProblemType
from splitfl.data.text import tokenizer
from splitfl.data.text.labelled import Texts
from splitfl.data.text.pairs import Pairs
from splitfl.data.vision import pictures
from splitfl.engines import torch as engine
from splitfl.job.resolved import ResolvedJob
from splitfl.models.auto import AutoModel
from splitfl.models.resolve import open_pretrained
from splitfl.models.spec import Pretrained
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.described import DescribedTask, checked
from splitfl.tasks.export import export
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.registry import task_of
from splitfl.tasks.spec import TaskSpec
from splitfl.tasks.task import BASE, Dataset, Task, open_masker

_FILES = [*tokenizer.AUTO_FILES, pictures.SETTINGS]


def task(
    auto_model: AutoModel,
    dataset: type[Labelled],
    metrics: Callable[[Any], Metrics],
    unit: Literal["tokens", "rows"] = "rows",
    **fields: Any,
) -> TaskSpec:
    """`fields` are further ones of the `TaskSpec`."""
    return TaskSpec(
        name=auto_model.task,
        unit=unit,
        reads="text" if issubclass(dataset, Texts) else "images",
        load=functools.partial(_load, auto_model, dataset),
        open_dataset=functools.partial(_open_dataset, auto_model, dataset),
        export=export,
        metrics=lambda _, dataset: metrics(dataset),
        auto_model=auto_model,
        **fields,
    )


def _load(auto_model: AutoModel, reader: Any, job: ResolvedJob, run: Path | None, data_state: DataState | None) -> Task:
    job, reads = checked(job, "classes", "problem_type"), job.party.reads
    if not all(map(importlib.util.find_spec, auto_model.libraries)):
        name = auto_model.task
        raise InputError(f"model.task: {name} needs more libraries; run: pip install 'splitfl[{name}]'")
    files = open_pretrained(job.config, _FILES if reads else [], described=True)
    if not (run and reads):
        return DescribedTask(task_of(job.config), job, files, None)
    try:
        dataset = _read(auto_model, reader, job, run, files, data_state)
    except OtherProblemType as other:
        job = job.with_settings({"model.problem_type": other.problem_type})
        task = task_of(job.config).load(job, run, data_state)
        if reads == "labels":
            task.notes.append(_sibling_note(job))
        return task
    keeps_head, generation = True, None
    if isinstance(dataset, pictures.Pictures):
        job = job.with_settings({"data.image_processor": dataset.settings})
    if dataset.has_classes:
        job = job.with_settings({"model.classes": dataset.classes.names})
        keeps_head = dataset.keeps_head
    elif isinstance(dataset, Pairs) and reads == "labels":
        generation = dataset.generation()
    task = DescribedTask(task_of(job.config), job, files, dataset, keeps_head, generation)
    task.save_preprocessing = dataset.save
    if dataset.has_classes and reads == "labels":
        task.notes.append(_head_note(dataset.classes.names, keeps_head))
    return task


def _open_dataset(
    auto_model: AutoModel, reader: Any, job: ResolvedJob, run: Path, data_state: DataState | None
) -> Dataset:
    engine.require(f"model.task: {auto_model.task} needs the torch engine, which")
    files = open_pretrained(job.config, _FILES, described=True)
    try:
        return _read(auto_model, reader, job, run, files, data_state)
    except OtherProblemType as other:
        job = job.with_settings({"model.problem_type": other.problem_type})
        dataset = task_of(job.config).open_dataset(job, run, data_state)
        dataset.warnings.append(_sibling_note(job))
        return dataset


def _read(
    auto_model: AutoModel,
    reader: Any,
    job: ResolvedJob,
    run: Path,
    files: Pretrained | None,
    data_state: DataState | None,
) -> Labelled:
    more = [open_masker(job, run, data_state)] if issubclass(reader, Texts) else []
    known = auto_model.classes_in(files.settings if files else {})
    return reader(job, run, data_state, known, _base(job, run, files), *more)


def _base(job: ResolvedJob, run: Path, files: Pretrained | None) -> Path:
    """The pretrained model's folder, or the copy of its settings that the head keeps."""
    route, *_ = job.topology.routes_through(job.party.name).values()
    return files.folder if files else run / route.last / BASE


def _sibling_note(job: ResolvedJob) -> str:
    return (
        f"The labels are those of {task_of(job.config).name}, so that is what the model is trained for. To take each"
        f" label for one class, set model.problem_type: {SINGLE_LABEL}"
    )


def _head_note(names: list[str], keeps_head: bool) -> str:
    which = "pretrained head is kept, with its" if keeps_head else "head is new, with"
    more = ", ..." if names[8:] else ""
    count = "one output" if len(names) == 1 else f"{len(names):,} classes"
    return f"The {which} {count}: {', '.join(names[:8]):.300}{more}"

"""What the tasks whose examples have labels share: from a dataset and its metrics, the whole `TaskSpec`."""

import functools
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from splitfl.core.errors import InputError
from splitfl.data.labelled import Labelled
from splitfl.data.text import tokenizer
from splitfl.data.text.labelled import Texts
from splitfl.data.vision import pictures
from splitfl.engines import torch as engine
from splitfl.job.resolved import ResolvedJob
from splitfl.models.auto import AutoModel
from splitfl.models.model_files import GENERATION_SETTINGS, read_json
from splitfl.models.resolve import open_pretrained
from splitfl.models.spec import Pretrained
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.described import DescribedTask, checked
from splitfl.tasks.export import export
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.registry import task_of
from splitfl.tasks.spec import TaskSpec
from splitfl.tasks.task import BASE, open_masker

_FILES = [*tokenizer.AUTO_FILES, pictures.SETTINGS]
# Of a model's generation settings: all that decide a text that is not sampled, but for its greatest length.
_WRITING = re.compile(
    r"num_beams|early_stopping|min_length|min_new_tokens|.*(penalty|ngram_size|token_id|_ids|suppress_tokens)"
)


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


def _load(
    auto_model: AutoModel, reader: Any, job: ResolvedJob, run: Path | None, data_state: DataState | None
) -> DescribedTask:
    job, reads = checked(job, "classes"), job.party.reads
    if not all(map(importlib.util.find_spec, auto_model.libraries)):
        name = auto_model.task
        raise InputError(f"model.task: {name} needs more libraries; run: pip install 'splitfl[{name}]'")
    files = open_pretrained(job.config, _FILES if reads else [], described=True)
    if not (run and reads):
        return DescribedTask(task_of(job.config), job, files, None)
    dataset = _read(auto_model, reader, job, run, files, data_state)
    keeps_head, generation = True, None
    if isinstance(dataset, pictures.Pictures):
        job = job.with_settings({"data.image_processor": dataset.settings})
    if dataset.has_classes:
        job = job.with_settings({"model.classes": dataset.classes.names})
        keeps_head = dataset.classes.are(auto_model.classes_in(files.settings if files else {}))
    elif job.predicts and reads == "labels":
        generation = _generation(job, _base(job, run, files))
    task = DescribedTask(task_of(job.config), job, files, dataset, keeps_head, generation)
    task.save_preprocessing = dataset.save
    if dataset.has_classes and reads == "labels":
        task.notes.append(_head_note(dataset.classes.names, keeps_head))
    return task


def _open_dataset(
    auto_model: AutoModel, reader: Any, job: ResolvedJob, run: Path, data_state: DataState | None
) -> Labelled:
    engine.require(f"model.task: {auto_model.task} needs the torch engine, which")
    return _read(auto_model, reader, job, run, open_pretrained(job.config, _FILES, described=True), data_state)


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


def _generation(job: ResolvedJob, base: Path) -> dict[str, Any]:
    """The model's own way of writing, but never by chance."""
    own = read_json(base / GENERATION_SETTINGS) if (base / GENERATION_SETTINGS).exists() else {}
    kept = {key: value for key, value in own.items() if _WRITING.fullmatch(key)}
    return kept | {"do_sample": False, "max_new_tokens": job.data.seq_length}


def _head_note(names: list[str], keeps_head: bool) -> str:
    which = "pretrained head is kept, with its" if keeps_head else "head is new, with"
    more = ", ..." if names[8:] else ""
    count = "one output" if len(names) == 1 else f"{len(names):,} classes"
    return f"The {which} {count}: {', '.join(names[:8]):.300}{more}"

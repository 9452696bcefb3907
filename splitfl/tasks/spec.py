"""What a task is. A file of this package that sets `TASK` to a `TaskSpec` adds one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from splitfl.core.tensors import Lazy
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config
from splitfl.models.auto import AutoModel
from splitfl.models.export import Destination
from splitfl.runs.checkpoints.data_state import DataState

if TYPE_CHECKING:
    from splitfl.tasks.metrics import Metrics
    from splitfl.tasks.task import Dataset, Task


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    name: str
    # What the loss is a mean over.
    unit: Literal["tokens", "rows"]
    # A privacy defence clips each of the "rows" as one vector, and otherwise each vector along the last axis.
    reads: Literal["text", "images", "rows"]
    # Both take the run's folder and how its checkpoints say that the data is read: see `registry.load_task`.
    load: Callable[[ResolvedJob, Path | None, DataState | None], "Task"]
    open_dataset: Callable[[ResolvedJob, Path, DataState | None], "Dataset"]
    # Takes the weights, whether to write an adapter, and each party's data state. Returns the weights' file.
    export: Callable[[Destination, Config, Lazy, bool, Mapping[str, DataState]], Path]
    # From the head's job and dataset: what judges and writes its predictions. None: the loss is the only figure.
    metrics: Callable[[ResolvedJob, Any], "Metrics"] | None = None
    # How transformers builds the model. `model.task` can name only the tasks that have one.
    auto_model: AutoModel | None = None
    # Its first cut can be a narrow one: see `privacy.narrow`.
    can_be_narrow: bool = False
    # What the audit has no attack on: all that is sent, in these words, or the text that the gradients carry.
    unattacked_inputs: str | None = None
    has_unattacked_text: bool = False

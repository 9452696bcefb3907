"""The interface between the loops and a model: one party's data, stage and first weights, and what crosses its cuts."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.core.tensor_file import read_tensors
from splitfl.core.tensors import Layout, Lazy, Tensors, TensorType
from splitfl.data import rare_classes
from splitfl.data.labelled import Labelled
from splitfl.engines.stage import MicroBatch, Stage, StageSpec
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import CAUSAL_LM
from splitfl.job.topology import Edge, Party
from splitfl.models import config_json, export, first_weights
from splitfl.models.model_files import GENERATION_SETTINGS
from splitfl.models.spec import ModelSpec, Pretrained, StoredWeights
from splitfl.privacy import masking
from splitfl.privacy.dp import refusals
from splitfl.privacy.secret import Secret
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.runs.checkpoints.migrations import Reading
from splitfl.tasks.lookup import Lookup, TiedTable
from splitfl.tasks.metrics import Metrics
from splitfl.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker

# In the head's folder: the tokenizer and the pretrained model's settings, so that a run needs nothing outside it.
BASE = "base"
# In an end's folder: the weights that `privacy.warmup_steps` has given it.
PRETRAINED_ENDS = "warmup.safetensors"


class Batch(Protocol):
    @property
    def counted(self) -> np.ndarray:
        """Which of the losses count. Its first axis is the rows."""

    def targets(self, rows: range, share: float) -> Tensors:
        """What the head takes besides the activations. `share` is the weight of each loss that counts."""


class Dataset(Protocol):
    # What is not read, or is cut or dropped.
    warnings: list[str]

    def common_fingerprint(self) -> Fingerprint:
        """What owners who train one model on different rows must agree on, by a key of the job or a stable id."""

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        """For "data.train" and "data.eval": their figures, with that many "examples" as text."""

    def data_state(self) -> DataState:
        """What those who read the same rows must agree on. It stays at their site."""

    def readings(self) -> Mapping[str, Reading]:
        """By key: what its rows were made from."""

    def rows(self, key: str) -> int:
        """Of "data.train" or "data.eval"."""

    def training_batch(self, step: int) -> Any: ...

    def batch_of(self, places: np.ndarray, seed: int) -> Any:
        """Of the training rows at those places. `seed` keys any augmentation."""

    def evaluation_batch(self, index: int, size: int) -> Any: ...


class Task(ABC):
    """One party's part in a job, as a `TaskSpec` loads it."""

    spec: StageSpec
    # A tabular or a custom model has none.
    model: ModelSpec | None = None
    tied_table: TiedTable | None = None
    # It needs gradients that the job does not tell the later parties of, so it asks for them with its activations.
    asks_for_gradients = False
    # The file of the weights that take the place of the first ones.
    pretrained_ends: Path | None = None
    # Writes what turns the user's data into the model's inputs, to a folder.
    save_preprocessing: Callable[[Path], None] | None = None

    def __init__(self, kind: TaskSpec, job: ResolvedJob, files: Pretrained | None, dataset: Dataset | None) -> None:
        refusals.check_job(job)
        if job.config.privacy.dp and job.trains and isinstance(dataset, Labelled):
            known = kind.auto_model.classes_in(files.settings) if kind.auto_model and files else []
            rare_classes.refuse_in(dataset, known)
        self.kind, self.job, self.dataset, self._files = kind, job, dataset, files
        self.config, self.topology, self.party = job.config, job.topology, job.party
        self.rows_are_vectors = kind.reads == "rows"
        # What the user is shown before training.
        self.notes: list[str] = []
        # What it has worked out from its training rows and its first weights, and keeps with its checkpoints.
        self.data_state: DataState = {}
        self._pretrained = Lazy.of({})

    @abstractmethod
    def cut(self, edge: Edge, rows: int) -> Layout | int:
        """The activations that may arrive along `edge`, or if they cannot be known, the most bytes that they take."""

    @property
    @abstractmethod
    def is_sent_gradients(self) -> bool:
        """A party that has no use for them is sent empty messages, which still bound what is in flight."""

    @abstractmethod
    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        """The first value of a parameter that is not pretrained."""

    @abstractmethod
    def unsplit(self, spec: StageSpec, parts: Sequence[StageSpec]) -> StageSpec:
        """Makes `spec`, which has all their parameters, compute all of `parts`."""

    @property
    def ids(self) -> Mapping[str, Sequence[str]]:
        """By columns: those of this party's rows, in order. It then has no `spec` until `CustomTask.keep_rows`."""
        return {}

    @property
    def text_model(self) -> ModelSpec | None:
        """Set if the model can continue a text."""
        return self.model if self.kind.name == CAUSAL_LM else None

    @property
    def needs_secret(self) -> bool:
        return self.config.privacy.needs_secret and bool(self.party.reads or self.topology.by_columns)

    def metrics(self) -> Metrics:
        is_judge = self.dataset and self.party.reads == "labels"
        if not (self.kind.metrics and is_judge):
            return Metrics()
        metrics = self.kind.metrics(self.job, self.dataset)
        metrics.choose_positive(self.job.data.positive)
        return metrics

    def resume(self, data_state: DataState) -> None:
        """The stage has been loaded from the checkpoint with that data state. It is empty for the first weights."""
        return

    def inputs(self, batch: Any, tied: Tensors, stage: Stage) -> Lookup:
        """`tied` are the rows of a tied table that the head has sent for this batch."""
        return Lookup(batch)

    def context(self, inputs: Tensors) -> Tensors:
        """What goes on beside the activations, to a party that reads no data."""
        return {}

    def data_warnings(self) -> list[str]:
        return self.dataset.warnings if self.dataset else []

    def warnings(self, partner_has_seed: bool) -> list[str]:
        """What the user should know before training. The partner is the other end of this party's tie."""
        return []

    def first_weights(self, secret: Secret | None = None) -> Lazy:
        if self.pretrained_ends and not self.pretrained_ends.exists():
            raise InputError(f"{self.pretrained_ends} is missing; restore it, or choose another --out")
        layout = {name: TensorType(self._dtype(name), one.shape) for name, one in self.spec.parameters.items()}
        weights = Lazy(layout, lambda name: self._initial(name, secret)) | self._pretrained
        return weights | read_tensors(self.pretrained_ends) if self.pretrained_ends else weights

    def first_optimizer_state(self, first_weights: Lazy) -> Lazy:
        return Lazy.of({})

    def micro_batch(self, micro: MicroBatch, inputs: Tensors) -> MicroBatch:
        """As the stage is to know it, once its inputs are there."""
        return micro

    def noise_key(self, micro: MicroBatch) -> str:
        """With their values, it settles the noise on a defended cut's activations."""
        return micro.noise_key

    def with_loss(self, micro: MicroBatch, batch: Any, rows: range, share: float) -> MicroBatch:
        """At the head, whose stage otherwise takes its own loss."""
        return micro

    def save_base(self, folder: Path) -> None:
        draft = folder / f".{BASE}"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        if self.save_preprocessing:
            self.save_preprocessing(draft)
        for name in (config_json.FILE, GENERATION_SETTINGS):
            if self._files and (self._files.folder / name).exists() and not (draft / name).exists():
                shutil.copyfile(self._files.folder / name, draft / name)
        (draft / export.ORIGIN).write_text(json.dumps(export.origin(self.config)))
        for path in draft.rglob("*"):
            files.sync(path)
        shutil.rmtree(folder / BASE, ignore_errors=True)
        draft.rename(folder / BASE)
        if (mask := self.config.privacy.mask) and mask.terms:  # Not in the base, which an export copies.
            files.make_folder((folder / masking.TERMS).parent)
            with files.replacing(folder / masking.TERMS) as copy:
                copy.touch(0o600)
                copy.write_bytes(Path(mask.terms).expanduser().read_bytes())

    def _dtype(self, name: str) -> str:
        """That of what `_initial` gives."""
        return "float32"

    def _start_from(self, stored: StoredWeights | None, names: Collection[str]) -> None:
        """Those parameters take their first values from `stored`, unless they are left out."""
        if stored:
            parameters = {name: one for name, one in self.spec.parameters.items() if name in names}
            added = dict.fromkeys(self.model.token_tables, self.model.added_rows) if self.model else {}
            self._pretrained = first_weights.pretrained(stored, parameters, self.config.model.leave_out, added)

    def _spec_fields(self, learners: Collection[Party]) -> dict[str, Any]:
        """What every `StageSpec` has. `learners` are the parties in which anything is trained."""
        config, name = self.config, self.party.name
        if not learners and self.job.trains:
            raise InputError("train.frozen and lora.parties leave nothing to train", public=True)
        return {
            "party": self.party,
            "input_gradients": any(party in learners for party in self.topology.upstream(name)),
            "local": config.party(name),
            "optimizer": config.optimizer,
            "seed": config.party_seed(name),
        }


def open_masker(job: ResolvedJob, run: Path, data_state: DataState | None) -> "Masker | None":
    """The two ends of a route share the table that is in the head's folder."""
    if not job.config.privacy.mask:
        return None
    from splitfl.privacy.masking.masker import Masker  # Its libraries take a moment to import.

    route, *_ = job.topology.routes_through(job.party.name).values()
    return Masker(job.config.privacy.mask, run / route.last, data_state)

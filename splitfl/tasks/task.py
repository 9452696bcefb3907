"""The interface between the loops and a model: one party's data, plan and first weights, and what crosses its cuts."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.core.tensor_file import read_tensors
from splitfl.core.tensors import Layout, Lazy, Tensors, TensorType
from splitfl.engines.stage import Plan, Stage
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config
from splitfl.job.terms import Terms
from splitfl.job.topology import Edge, Party
from splitfl.models import export, hub_config, slices
from splitfl.models.hub_model import GENERATION_SETTINGS
from splitfl.models.spec import Pretrained
from splitfl.privacy import masking
from splitfl.privacy.secret import Secret
from splitfl.tasks.metrics import Quality

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker

# In the head's folder: the tokenizer and the pretrained model's settings, so that a run needs nothing outside it.
BASE = "base"
# In an end's folder: the weights that `privacy.warmup_steps` has given it.
WARMED = "warmup.safetensors"


class Batch(Protocol):
    @property
    def counted(self) -> np.ndarray:
        """Which of the losses count. Its first axis is the rows."""

    def targets(self, rows: range, share: float) -> Tensors:
        """What the head takes besides the activations. `share` is the weight of each loss that counts."""


class Dataset(Protocol):
    # What is not read, or is cut or dropped.
    warnings: list[str]

    def common_terms(self) -> Terms:
        """What owners who train one model on different rows must agree on. Each key completes "they differ on"."""

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        """For "data.train" and "data.eval": their figures, with that many "examples" as text."""

    def terms(self) -> Terms:
        """What those who read the same rows must agree on. It stays at their site."""

    def rows(self, key: str) -> int:
        """Of "data.train" or "data.eval"."""

    def training_batch(self, step: int) -> Any: ...

    def evaluation_batch(self, index: int, size: int) -> Any: ...


class Inputs(Protocol):
    """A batch as the first stage takes it."""

    def inputs(self, rows: range) -> Tensors: ...

    def add(self, rows: range, gradients: Tensors) -> None:
        """Keeps the gradients of those inputs."""

    def row_gradients(self) -> Tensors:
        """Those of the embedding table's rows, if the inputs come from a table that is trained."""


class TextModel(NamedTuple):
    vocab_size: int
    # Zero: any number.
    max_positions: int
    # Of the embedding table, which the head holds if it is tied.
    width: int
    is_tied: bool
    # Its first stage wants the ids too, and its cuts carry tensors of its own choosing.
    takes_ids: bool = False


class Task(ABC):
    """The methods that have a body here suit a model without an embedding table."""

    # Whether a privacy defence clips each row as one vector, or each vector along the last axis.
    rows_are_vectors: ClassVar[bool]
    # Whether a job without data runs on the demo's.
    has_demo: ClassVar[bool] = False

    plan: Plan
    # Of a model that can continue a text.
    text_model: TextModel | None = None
    # The gradients of the rows that the head lends go back to it.
    returns_rows = False
    # It needs gradients that the job does not tell the later parties of, so it asks for them with its activations.
    asks_for_gradients = False
    # The file of the weights that take the place of the first ones.
    warmed: Path | None = None

    def __init__(self, job: ResolvedJob, pretrained: Pretrained | None) -> None:
        # A subclass fills in what the job leaves to the model or the data.
        self.config = job.config
        self.job, self.topology, self.party = job, job.topology, job.party
        self.dataset: Dataset | None = None
        self._pretrained = pretrained
        self._pretrained_types: dict[str, str] = {}

    @classmethod
    @abstractmethod
    def open_dataset(cls, job: ResolvedJob, run: Path, history: Terms | None) -> Dataset:
        """What that party reads, without building the model. See `load_task` for `history`."""

    @abstractmethod
    def cut(self, edge: Edge, rows: int) -> Layout | int:
        """The activations that may arrive along `edge`, or if they cannot be known, the most bytes that they take."""

    @property
    @abstractmethod
    def is_sent_gradients(self) -> bool:
        """A party that has no use for them is sent empty messages, which still bound what is in flight."""

    @abstractmethod
    def inputs(self, batch: Any, loan: Tensors, stage: Stage) -> Inputs:
        """`loan` is what the other end of the route's tie has lent for this batch."""

    @abstractmethod
    def _initial(self, name: str, secret: Secret | None) -> np.ndarray:
        """The first value of a parameter that is not pretrained."""

    @staticmethod
    @abstractmethod
    def unsplit(plan: Plan, parts: Sequence[Plan]) -> Plan:
        """Makes `plan`, which has all their parameters, compute all of `parts`."""

    @staticmethod
    @abstractmethod
    def export(
        destination: export.Destination, config: Config, weights: Lazy, adapter: bool, fitted: Mapping[str, Terms]
    ) -> Path:
        """Returns the file that holds the weights. `fitted` has the terms in each party's checkpoint."""

    @property
    def ids(self) -> Mapping[str, Sequence[str]]:
        """By columns: those of this party's rows, in order. Such a party has no plan until `keep_rows` is called."""
        return {}

    def keep_rows(self, shared: dict[str, np.ndarray] | None) -> None:  # noqa: B027
        """`shared` says which of `ids` all owners have."""

    def fitted(self) -> Terms:
        """What it has worked out from its training rows, and keeps with its checkpoints."""
        return {}

    @property
    def needs_secret(self) -> bool:
        return self.config.privacy.needs_secret and bool(self.party.reads or self.topology.by_columns)

    def quality(self) -> Quality:
        return Quality()

    def data_notes(self) -> list[str]:
        """What the user is shown of the data before training."""
        return []

    def context(self, inputs: Tensors) -> Tensors:
        """What goes on beside the activations, to a party that reads no data."""
        return {}

    def loan(self, batch: Any, stage: Stage) -> Tensors:
        return {}

    def loan_layout(self, batch: Any) -> Layout:
        return {}

    def table_gradients(self, batch: Any, gradients: Tensors) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the gradients in what `Inputs.row_gradients` gave."""
        raise AssertionError("this model has no embedding table")

    def cost(self, party: Party) -> float | None:
        """A party's work, in any unit, if that is known. Parties on one machine share its cores by it."""
        return None

    def common_terms(self) -> Terms:
        return self.dataset.common_terms() if self.dataset else {}

    def data_warnings(self) -> list[str]:
        return self.dataset.warnings if self.dataset else []

    def warnings(self, partner_has_seed: bool) -> list[str]:
        """What the user should know before training. The partner is the other end of this party's tie."""
        return []

    def first_weights(self, secret: Secret | None = None) -> Lazy:
        def read(name: str) -> np.ndarray:
            if self._pretrained and name in self._pretrained_types:
                return self._from_pretrained(name, self._pretrained.read(name))
            return self._initial(name, secret)

        types = self._initial_types() | self._pretrained_types
        layout = {name: TensorType(types.get(name, "float32"), p.shape) for name, p in self.plan.parameters.items()}
        if self.warmed and not self.warmed.exists():
            raise InputError(f"{self.warmed} is missing; restore it, or choose another --out")
        return Lazy(layout, read) | (read_tensors(self.warmed) if self.warmed else Lazy.of({}))

    def save_base(self, folder: Path) -> None:
        draft = folder / f".{BASE}"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        self._save_preprocessing(draft)
        for name in (hub_config.FILE, GENERATION_SETTINGS):
            if self._pretrained and (self._pretrained.folder / name).exists():
                shutil.copyfile(self._pretrained.folder / name, draft / name)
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

    def _initial_types(self) -> dict[str, str]:
        """Of the first values that are not FP32."""
        return {}

    def _save_preprocessing(self, folder: Path) -> None:  # noqa: B027
        """Writes what turns the user's data into the model's inputs."""

    def _pretrained_shape(self, name: str) -> tuple[int, ...]:
        return self.plan.parameters[name].shape

    def _from_pretrained(self, name: str, value: np.ndarray) -> np.ndarray:
        """Brings a pretrained value to its parameter's shape."""
        return value

    def _check_pretrained(self, new: Collection[str] = ()) -> None:
        """Once the plan is made. The `new` parameters start afresh."""
        self._pretrained_types = {
            name: self._pretrained.check(name, self._pretrained_shape(name))
            for name in self.plan.parameters
            if self._pretrained
            and name not in new
            and not slices.is_adapter(name)
            and not slices.is_left_out(name, self.config.model.leave_out)
        }

    def _plan_fields(self, learners: Collection[Party]) -> dict[str, Any]:
        """What every plan has. `learners` are the parties in which anything is trained."""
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


def open_masker(job: ResolvedJob, run: Path, history: Terms | None) -> "Masker | None":
    """The two ends of a route share the table that is in the head's folder."""
    if not job.config.privacy.mask:
        return None
    from splitfl.privacy.masking.masker import Masker  # Its libraries take a moment to import.

    route, *_ = job.topology.routes_through(job.party.name).values()
    return Masker(job.config.privacy.mask, run / route.last, history)


def check_left_out(patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not any(slices.is_left_out(name, [pattern]) for name in names):
            raise InputError(f"model.leave_out: the model has no parameter {pattern}", public=True)

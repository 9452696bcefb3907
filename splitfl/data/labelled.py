"""What the labelled tasks share. By default a row has one class.

A task whose labels are of another kind overrides `read_labels` and `encode_labels`, and perhaps `has_classes`.
"""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from splitfl.core.tensors import IDS, WEIGHTS, Tensors
from splitfl.data.classes import Classes, name_of
from splitfl.data.dataset import RowDataset, digest
from splitfl.data.files.discovery import File
from splitfl.data.files.schema import Field, Row, Schema, mapped_fields
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import DataState

# Into the head: each row's place in its dataset.
PLACES = "places"


class Example(NamedTuple):
    content: Any
    # What `read_labels` gave, such as the names of its classes. None where there are no labels.
    labels: Sequence[Any] | None
    # Where it stands, for a message.
    place: str
    id: str | None = None


@dataclass(frozen=True)
class LabelledBatch:
    """A micro-batch is read, and padded to its own longest row, only when it is asked for."""

    dataset: "Labelled"
    key: str
    places: list[int]
    # None in an evaluation, whose rows are not augmented.
    step: int | None
    counted: np.ndarray

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """The distinct input ids, in order."""
        return np.unique(self.read(range(len(self.places)))[IDS])

    def read(self, rows: range) -> Tensors:
        return self.dataset.inputs(self.key, self.places[rows.start : rows.stop], self.step)

    def targets(self, rows: range, share: float) -> Tensors:
        places, weights = self.places[rows.start : rows.stop], self.counted[rows.start : rows.stop] * np.float32(share)
        return self.dataset.targets(self.key, places, self.step) | {WEIGHTS: weights, PLACES: np.array(places)}


class Labelled(RowDataset[list[Example], LabelledBatch]):
    # Each field of a record, and the names that its column may have. `data.columns` gives another.
    fields: ClassVar[dict[str, tuple[str, ...]]]
    has_classes: ClassVar[bool] = True

    def __init__(self, job: ResolvedJob, run: Path, data_state: DataState | None, known: Sequence[str]) -> None:
        """`known` are the classes of the pretrained head."""
        self._schema = _schema(job, self.fields | {"id": ("id",)})
        super().__init__(job, run, data_state)
        self._prepare()
        self._digests = {
            key: digest(repr((self._identity(example), example.labels)) for example in examples)
            for key, examples in self.contents.items()
        }
        self.keep()
        # By key and place.
        self.examples_of = {key: [self.contents[key][row] for row in rows] for key, rows in self.kept.items()}
        everything, stated = list(itertools.chain(*self.examples_of.values())), job.config.model.classes
        self.classes = Classes(stated or known)
        if self.has_classes and everything and not stated:
            self.classes = self._fit_classes(everything, known)
        for example in everything if self.has_classes else ():
            self.numbers(example)

    @abstractmethod
    def inputs(self, key: str, places: list[int], step: int | None) -> Tensors:
        """What the embedding takes of those rows."""

    @abstractmethod
    def targets(self, key: str, places: list[int], step: int | None) -> Tensors:
        """What the head takes."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes what turns the user's data into the model's inputs, as transformers reads it."""

    @abstractmethod
    def _example(self, row: Row, path: Path) -> Example:
        """Of a table's row, without its labels."""

    def read_labels(self, cell: Any, place: str) -> Sequence[Any]:
        """Of a row's field "label". They are the names of classes, if the task `has_classes`."""
        return [name_of(cell, place)]

    def encode_labels(self, key: str, places: list[int]) -> np.ndarray:
        """As the head's loss takes them. The examples of a job that predicts have none."""
        return np.array([(self.numbers(self.examples_of[key][place]) or [0])[0] for place in places])

    def numbers(self, example: Example) -> list[int]:
        return [self.classes.number(label, example.place) for label in example.labels or ()]

    def read(self, files: list[File], key: str) -> list[Example]:
        return [example for file in files for example in self._read_file(file, key)]

    def encode(self, key: str, places: np.ndarray, step: int | None) -> LabelledBatch:
        return LabelledBatch(self, key, places.tolist(), step, self._counted(key, places.tolist()))

    def written_ids(self, key: str) -> list[str]:
        return [example.id or "" for example in self.contents[key]]

    def data_state(self) -> DataState:
        held_out = {"data.eval": "none", "data.eval_fraction": str(self.job.data.eval_fraction or 0)}
        return super().data_state() | held_out | self._digests

    def common_fingerprint(self) -> Fingerprint:
        return {"classes": digest([repr(self.classes.names)])}

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        classes = {"classes": len(self.classes.names)} if self.has_classes else {}
        return {key: figures | classes for key, figures in super().describe(examples).items()}

    def show(self, key: str, places: range) -> list[str]:
        return [self._shown(self.examples_of[key][place]) for place in places]

    def _prepare(self) -> None:
        """Changes the examples as they were read, before they are hashed."""

    def _counted(self, key: str, places: list[int]) -> np.ndarray:
        return np.ones(len(places), bool)

    def _fit_classes(self, examples: list[Example], known: Sequence[str]) -> Classes:
        return Classes.fitting((label for example in examples for label in example.labels or ()), known)

    def _shown(self, example: Example) -> str:
        return f"{example.content!s:.500}\n-> {' '.join(map(str, example.labels or ())):.500}"

    def _identity(self, example: Example) -> Any:
        """Stands for its content, wherever the files are."""
        return example.content

    def _read_file(self, file: File, key: str) -> Iterator[Example]:
        for record in self._schema.records(file.path, self.note):
            row = Row(self._schema, record.value, record.place(file.path))
            example = self._example(row, file.path)
            if not self.job.predicts:
                example = example._replace(labels=self.read_labels(row["label"], row.place))
            yield example._replace(id=str(row["id"])) if "id" in row else example


def _schema(job: ResolvedJob, usual: dict[str, tuple[str, ...]]) -> Schema:
    data, key = job.data, job.key("data.columns")
    fields = {field: Field(names, f"name it, as in {key}: {{{field}: COLUMN}}") for field, names in usual.items()}
    if data.labels != ["labels"]:
        fields["label"] = Field.named(data.labels[0], job.key("data.labels"))
    fields |= mapped_fields(job, usual)
    if data.id:
        fields["id"] = Field.named(data.id[0], job.key("data.id"))
    return Schema(fields, remedy=f"name your own columns in {key}")

"""What the labelled tasks share. By default a row has one class.

A task whose labels are of another kind overrides `read_labels` and `encode_labels`, and perhaps `has_classes`.
"""

import functools
import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import IDS, WEIGHTS, Tensors
from splitfl.data import label_checks
from splitfl.data.classes import Classes, covers, is_empty, name_of
from splitfl.data.dataset import RowDataset, digest
from splitfl.data.fields import ID, LABEL, Fields
from splitfl.data.files.discovery import EVAL, TRAIN, File
from splitfl.data.files.record import REQUEST, Record
from splitfl.data.files.schema import Row
from splitfl.data.labelled_tables import LabelledTables
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import DataState

# Into the head: each row's place in its dataset.
PLACES = "places"
_CLASSES_SHOWN = 20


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
    # See `Fields` for these.
    fields: ClassVar[dict[str, tuple[str, ...]]]
    further_fields: ClassVar[tuple[str, ...]] = ()
    pairs: ClassVar[tuple[tuple[str, str], ...]] = ()
    telling_columns: ClassVar[tuple[str, ...]] = ()
    has_classes: ClassVar[bool] = True

    def __init__(self, job: ResolvedJob, run: Path, data_state: DataState | None, known: Sequence[str]) -> None:
        """`known` are the classes of the pretrained head."""
        self._known, self._stated = known, job.config.model.classes
        fields = Fields(self.fields, self.further_fields, self.pairs, self.telling_columns)
        self._tables = LabelledTables(job, fields, data_state, known if self.has_classes else None, self.note)
        super().__init__(job, run, data_state)
        self._prepare()
        self._digests = {
            key: digest(repr((self._identity(example), example.labels)) for example in examples)
            for key, examples in self.contents.items()
        }
        self.keep()
        # By key and place.
        self.examples_of = {key: [self.contents[key][row] for row in rows] for key, rows in self.kept.items()}
        everything = list(itertools.chain(*self.examples_of.values()))
        self.classes = Classes(self._stated or known)
        if self.has_classes and everything and not self._stated:
            self.classes = self._fit_classes(everything, known)
        for example in everything if self.has_classes else ():
            self.numbers(example)
        are_numbered = bool(self._class_names) or all(str(label).isdecimal() for label in _counts(everything))
        self.keeps_head = self.classes.are(known)
        if not self.began_earlier:
            self.keeps_head |= self.classes.stand_for(known, are_numbered)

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

    def read_labels(self, cell: Any, place: str) -> Sequence[Any] | None:
        """Of a row's field "label". They are the names of classes, if the task `has_classes`."""
        return None if is_empty(cell) else [name_of(cell, place)]

    def encode_labels(self, key: str, places: list[int]) -> np.ndarray:
        """As the head's loss takes them. The examples of a job that predicts have none."""
        return np.array([(self.numbers(self.examples_of[key][place]) or [0])[0] for place in places])

    def numbers(self, example: Example) -> list[int]:
        return [self.classes.number(label, example.place) for label in example.labels or ()]

    def read(self, files: list[File], key: str) -> list[Example]:
        examples: list[Example] = []
        for file in files:
            examples += self._read_file(file, key)
        self._tables.finish(key)
        return examples

    def usable_rows(self, key: str) -> np.ndarray:
        """Those that have a label and something to predict it from."""
        examples = self.contents[key]
        is_usable = np.ones(len(examples), bool)
        if self.job.predicts:
            return np.flatnonzero(is_usable)
        for what, lacks in (("label", self._lacks_label), ("text", self._lacks_text)):
            lacking = [row for row, example in enumerate(examples) if is_usable[row] and lacks(example)]
            is_usable[lacking] = False
            if lacking:
                first = examples[lacking[0]]
                mark = f"{first.labels[0]!r:.40} in " if first.labels and what == "label" else ""
                found = f"{self.job.key(key)}: {len(lacking):,} of {len(examples):,} rows have no {what}"
                if not is_usable.any():
                    raise InputError(f"{found} (first: {mark}{first.place}); give it rows that have one")
                self.note(f"{found}, and are dropped (first: {mark}{first.place})")
        return np.flatnonzero(is_usable)

    def encode(self, key: str, places: np.ndarray, step: int | None) -> LabelledBatch:
        return LabelledBatch(self, key, places.tolist(), step, self._counted(key, places.tolist()))

    def parse(self, records: Sequence[Record]) -> list[Any]:
        """The rows of a request, as `use` takes them."""
        columns, _ = self._tables.open(REQUEST, records, EVAL)
        self._tables.finish(EVAL)
        self.contents[EVAL] = [_with_id(self._example(row, REQUEST), row) for row in columns.rows()]
        self._prepare()
        self.warnings.clear()
        return self.contents.pop(EVAL)

    def use(self, rows: Sequence[Any]) -> None:
        """They take the place of the held-out rows."""
        self.contents[EVAL] = self.examples_of[EVAL] = list(rows)
        self.kept[EVAL] = np.arange(len(rows))

    def written_ids(self, key: str) -> list[str]:
        return [example.id or "" for example in self.contents[key]]

    def data_state(self) -> DataState:
        held_out = {"data.eval": "none", "data.eval_fraction": str(self.job.data.eval_fraction or 0)}
        return super().data_state() | held_out | self._digests | self._tables.data_state()

    def common_fingerprint(self) -> Fingerprint:
        return {"classes": digest([repr(self.classes.names), self.job.config.model.problem_type or ""])}

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        found = super().describe(examples)
        for key, figures in found.items():
            figures["columns"] = self._tables.describe(key)
            if self.has_classes:
                figures["classes"] = len(self.classes.names)
                counts = Counter(number for example in self.examples_of[key] for number in self.numbers(example))
                common = [(number, count) for number, count in counts.most_common(_CLASSES_SHOWN) if number >= 0]
                figures["labels"] = {self.classes.names[number]: count for number, count in common}
        return found

    def show(self, key: str, places: range) -> list[str]:
        return [self._shown(self.examples_of[key][place]) for place in places]

    def _prepare(self) -> None:
        """Changes the examples as they were read, before they are hashed."""

    def _counted(self, key: str, places: list[int]) -> np.ndarray:
        return np.ones(len(places), bool)

    def _fit_classes(self, examples: list[Example], known: Sequence[str]) -> Classes:
        counts = _counts(examples)
        if self.began_earlier:
            return Classes.fitting(counts, known)
        numbered = list(self._class_names.values())
        stray = None if covers(known, counts) or covers(numbered, counts) else label_checks.stray(counts)
        if stray:
            place = next(example.place for example in examples if stray[0] in (example.labels or ()))
            raise InputError(
                f"{place}: the label {stray[0]!r:.60} looks like a spelling of {stray[1]!r:.60}; correct it, or"
                " list the classes in model.classes"
            )
        if len(known) == 2 and counts.keys() == {"-1", "0", "1"}:
            raise InputError(
                "the label -1 may be a class, or may mark rows that have no label; set model.classes to [-1, 0, 1],"
                f" or to [{', '.join(known):.200}] to drop those rows and keep the pretrained head"
            )
        if self.job.data.eval and self.examples_of.keys() == {TRAIN, EVAL} and not covers(known, counts):
            self._refuse_other_held_out_classes()
        return self._named_classes(counts, known).in_order_of(known)

    def _refuse_other_held_out_classes(self) -> None:
        """As when one file has the classes' names, and the other their numbers."""
        trained, held_out = (list(_counts(self.examples_of[key])) for key in (TRAIN, EVAL))
        if trained and held_out and set(map(str.casefold, trained)).isdisjoint(map(str.casefold, held_out)):
            raise InputError(
                f"{self.job.key(EVAL)} has none of the training classes ({', '.join(trained):.120}), only"
                f" {', '.join(held_out):.120}; label both alike, or list the classes in model.classes"
            )

    def _named_classes(self, labels: Collection[str], known: Sequence[str]) -> Classes:
        """Unless the pretrained head knows them, those that the files name stay in the order of their numbers."""
        numbered = list(self._class_names.values())
        if numbered and covers(numbered, labels) and not covers(known, labels):
            return Classes(numbered)
        return Classes.fitting(labels, known)

    def _shown(self, example: Example) -> str:
        return f"{example.content!s:.500}\n-> {' '.join(map(str, example.labels or ())):.500}"

    def _identity(self, example: Example) -> Any:
        """Stands for its content, wherever the files are."""
        return example.content

    def _lacks_text(self, example: Example) -> bool:
        return False

    def _lacks_label(self, example: Example) -> bool:
        if example.labels is None:
            return True
        return bool(example.labels) and all(label in self._marks_for_none for label in example.labels)

    @functools.cached_property
    def _marks_for_none(self) -> set[str]:
        """Such as -1. A label that the job lists as a class is one."""
        if not self.has_classes or (self.began_earlier and not self._stated):
            return set()
        labels = {label for examples in self.contents.values() for label in _counts(examples) if isinstance(label, str)}
        marks = set(filter(label_checks.may_mean_none, labels))
        if self._stated:
            return {label for label in marks if not covers(self._stated, [label])}
        first = _counts(self.contents.get(TRAIN) or next(iter(self.contents.values())))
        found = (marks - first.keys()) | (label_checks.unlabelled(first) if marks else set())
        return {label for label in found if not covers([*self._known, *self._class_names.values()], [label])}

    @property
    def _class_names(self) -> dict[str, str]:
        return self._tables.training.class_names

    def _records(self, path: Path, key: str) -> list[Record]:
        return self._tables.records(path)

    def _check_labels(self, cells: list[Any], path: Path) -> None:
        """Those of one of the training files, before they are read."""

    def _read_file(self, file: File, key: str) -> Iterator[Example]:
        columns, names = self._tables.open(file.path, self._records(file.path, key), key)
        names = names or self._class_names
        if self._tables.are_first:
            self._check_labels(columns.cells(LABEL), file.path)
        for row in columns.rows():
            example = self._example(row, file.path)
            if not self.job.predicts:
                example = _named(example._replace(labels=self.read_labels(row[LABEL], row.place)), names)
            yield _with_id(example, row)


def _with_id(example: Example, row: Row) -> Example:
    return example._replace(id="" if row[ID] is None else str(row[ID])) if ID in row else example


def _named(example: Example, names: dict[str, str]) -> Example:
    """With those names in place of its classes' numbers."""
    if not (names and example.labels):
        return example
    return example._replace(labels=[names.get(label, label) for label in example.labels])


def _counts(examples: Sequence[Example]) -> Counter[Any]:
    return Counter(label for example in examples for label in example.labels or ())

"""What the labelled tasks share: finding the files, holding rows out, and the batch of a step."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from splitfl.core.errors import InputError, NoFiles
from splitfl.core.tensors import IDS, WEIGHTS, Tensors
from splitfl.data import holdout
from splitfl.data.batches import rows_of_step, rows_of_whole_batch
from splitfl.data.files import discovery, tables, unpacking
from splitfl.data.labelled.classes import Classes
from splitfl.job.resolved import ResolvedJob
from splitfl.job.terms import Terms
from splitfl.privacy import masking
from splitfl.runs.checkpoints import migrations

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker

# Into the head: each row's place in its dataset.
PLACES = "places"


class Example(NamedTuple):
    content: Any
    # The names of its classes: one, or one for each word or object. None where there are no labels.
    labels: Sequence[str] | None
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


class Labelled(ABC):
    # Each field of a record, and the names that its column may have. `data.columns` gives another.
    fields: ClassVar[dict[str, tuple[str, ...]]]
    has_classes: ClassVar[bool] = True

    def __init__(self, job: ResolvedJob, run: Path, known: Sequence[str], masker: "Masker | None" = None) -> None:
        """`known` are the classes of the pretrained head."""
        config, data = job.config, job.data
        self._job, self._config, self._predicts, self.masker = job, config, job.predicts, masker
        self.warnings: list[str] = []
        if unknown := sorted(set(data.columns or ()) - self.fields.keys() - {"id"}):
            raise InputError(
                f"data.columns has the key {unknown[0]:.80}; this task's keys are {', '.join(self.fields)}"
            )
        keys = discovery.keys_to_read(job, has_demo=False)
        if job.trains and not data.train:
            raise InputError(f"model.task: {config.model.task} needs data.train")
        self.examples_of = {key: self._read_all(discovery.patterns(job, run, key), key) for key in keys}
        self._tallies: dict[str, Any] = {}
        self._readings: dict[str, migrations.Reading] = {}
        for key, examples in self.examples_of.items():
            if masker:
                examples[:] = [self._masked(example, masker) for example in examples]
                tally = masker.take_tally()
                self._tallies[key] = {"masked": masker.with_values(tally)}
                self._readings[key] = migrations.Reading(is_masked_by_context=masking.JUDGED in tally)
        self._digests = {key: self._digest(examples) for key, examples in self.examples_of.items()}
        if "data.train" in keys and data.eval_fraction:
            whole = self.examples_of["data.train"]
            parts = holdout.split(np.arange(len(whole)), data.eval_fraction)
            self.examples_of = {
                key: [whole[i] for i in part] for key, part in zip(("data.train", "data.eval"), parts, strict=True)
            }
        if "data.train" in keys and job.trains and not self.rows("data.train"):
            raise InputError(
                f"{job.key('data.train')} has fewer rows than train.batch_size ({config.train.batch_size})"
            )
        everything = [example for examples in self.examples_of.values() for example in examples]
        self.classes = Classes(config.model.classes or known)
        if self.has_classes and everything and not config.model.classes:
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
    def _example(self, fields: dict[str, Any], place: str, path: Path) -> Example:
        """From a record's cells, under the names of `fields`."""

    def numbers(self, example: Example) -> list[int]:
        return [self.classes.number(label, example.place) for label in example.labels or ()]

    def rows(self, key: str) -> int:
        """Training takes whole batches only."""
        count = len(self.examples_of.get(key, ()))
        return count - count % self._config.train.batch_size if key == "data.train" else count

    def training_batch(self, step: int) -> LabelledBatch:
        config, key = self._config, "data.train"
        seed = config.seed if config.data.shuffle else None
        places = rows_of_whole_batch(step, len(self.examples_of[key]), config.train.batch_size, seed)
        return LabelledBatch(self, key, places, step, self._counted(key, places))

    def evaluation_batch(self, index: int, size: int) -> LabelledBatch:
        places = rows_of_step(index + 1, self.rows(key := "data.eval"), size, None)
        return LabelledBatch(self, key, places, None, self._counted(key, places))

    def examples(self) -> tuple[np.ndarray, list[str] | None]:
        """The held-out rows' places in their files, and their ids if they have any."""
        ids = [example.id for example in self.examples_of["data.eval"]]
        return np.arange(len(ids)), [id_ or "" for id_ in ids] if any(ids) else None

    def terms(self) -> Terms:
        mask = self.masker.terms() if self.masker else {}
        return (
            mask
            | {"data.eval": "none", "data.eval_fraction": str(self._config.data.eval_fraction or 0)}
            | self._digests
        )

    def readings(self) -> dict[str, migrations.Reading]:
        """By key: what its rows were made from, if they are masked."""
        return self._readings

    def common_terms(self) -> Terms:
        key = "their classes; list all of them in model.classes, at every owner"
        return {key: hashlib.sha256(repr(self.classes.names).encode()).hexdigest()}

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        classes = {"classes": len(self.classes.names)} if self.has_classes else {}
        return {
            key: {"rows": len(rows), "examples": list(map(self._shown, rows[:examples]))}
            | classes
            | self._tallies.get(key, {})
            for key, rows in self.examples_of.items()
        }

    def _masked(self, example: Example, masker: "Masker") -> Example:
        raise NotImplementedError("only a dataset of texts is given a masker")

    def _counted(self, key: str, places: list[int]) -> np.ndarray:
        return np.ones(len(places), bool)

    def _fit_classes(self, examples: list[Example], known: Sequence[str]) -> Classes:
        return Classes.fitting((label for example in examples for label in example.labels or ()), known)

    def _shown(self, example: Example) -> str:
        return f"{example.content!s:.500}\n-> {' '.join(example.labels or ()):.500}"

    def _digest(self, examples: list[Example]) -> str:
        digest = hashlib.sha256()
        for example in examples:
            digest.update(repr((self._identity(example), example.labels)).encode())
        return digest.hexdigest()

    def _identity(self, example: Example) -> Any:
        """Stands for its content, wherever the files are."""
        return example.content

    def _read_all(self, patterns: list[str], key: str) -> list[Example]:
        found: list[Example] = []
        for pattern in patterns:
            if not (paths := discovery.matches(pattern)):
                raise NoFiles(f"{self._job.key(key)}: no data file matches {pattern}")
            found += [example for path in paths for example in self._read(path, key)]
        if not found:
            raise InputError(f"{self._job.key(key)} is empty: {', '.join(patterns)} holds no example")
        return found

    def _read(self, path: Path, key: str) -> Iterator[Example]:
        read, unread = discovery.in_folder(self._job, path, key, is_table) if path.is_dir() else ([path], [])
        self.warnings += discovery.describe_unread(self._job.key(key), unread) + discovery.describe_suspects(
            self._job, key, read * path.is_dir()
        )
        for file in read:
            yield from self._table(file)

    def _table(self, path: Path) -> Iterator[Example]:
        data, fields = self._job.data, self.fields | {"id": ("id",)}
        chosen = dict(data.columns or {}) | ({"id": data.id[0]} if data.id else {})
        chosen = ({"label": data.labels[0]} if data.labels != ["labels"] else {}) | chosen
        names = {field: (chosen[field].strip().lower(),) if field in chosen else own for field, own in fields.items()}
        if not is_table(path):
            raise InputError(
                f"{path} is no table; give {', '.join(tables.TEXT_SUFFIXES + tables.BINARY_SUFFIXES)} files"
            )
        tables.check(path)
        for record in tables.Table(path, {name for own in names.values() for name in own}, self._note).records():
            place = f"{path}, {record.unit} {record.number}"
            if not isinstance(record.value, dict):
                raise InputError(f"{place} should be an object with the keys {' and '.join(self.fields)}")
            cells = {name.strip().lower(): cell for name, cell in record.value.items()}
            found = {
                field: cells[present[0]] for field, own in names.items() if (present := [n for n in own if n in cells])
            }
            try:
                yield self._example(found, place, path)._replace(**{"id": str(found["id"])} if "id" in found else {})
            except KeyError as error:
                (field,) = error.args
                raise InputError(
                    f"{place} has no column {names[field][0]}, only {', '.join(cells):.200};"
                    f" name it, as in data.columns: {{{field}: COLUMN}}"
                ) from None

    def _note(self, note: str) -> None:
        self.warnings += [note] * (note not in self.warnings)


def is_table(path: Path) -> bool:
    return unpacking.format_suffix(path) in tables.TEXT_SUFFIXES + tables.BINARY_SUFFIXES

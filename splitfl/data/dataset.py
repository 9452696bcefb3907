"""A dataset of rows. A task says which files it reads, how to `read` them, and how to `encode` a batch of them."""

import functools
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence, Sized
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data import held_out, ids, sampler
from splitfl.data.files import tables
from splitfl.data.files.discovery import EVAL, TABLES, TRAIN, File, FileKind, find_files, keys_to_read
from splitfl.data.sampler import LastBatch, Sampler
from splitfl.job.resolved import ResolvedJob
from splitfl.privacy.dp import refusals
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState

Contents = TypeVar("Contents", bound=Sized)
Batch = TypeVar("Batch")
# Beside the flags of the rows that all owners have: which of the shared training rows are held out.
HELD_OUT = "held_out"


class RowDataset(ABC, Generic[Contents, Batch]):
    """A `key` is "data.train" or "data.eval". A row is numbered in its files, and has a place among the kept rows."""

    last_batch = LastBatch.DROPPED

    def __init__(self, job: ResolvedJob, run: Path, data_state: DataState | None, fits: bool = False) -> None:
        """It is ready once `keep` has been called. One that `fits` reads the training rows in every mode."""
        self.job = job
        self.began_earlier = migrations.began_earlier(data_state)
        self._marks = migrations.reader_marks(data_state)
        # The keys whose files hold something that an earlier release misread.
        self.corrected: set[str] = set()
        # What is not read, or is cut or dropped.
        self.warnings: list[str] = []
        keys = keys_to_read(job, has_demo=False)
        if fits and TRAIN not in keys:
            keys.insert(0, TRAIN)
        if TRAIN in keys and not job.data.train:
            raise InputError(f"{job.key(TRAIN)} is not set; give this model {self.file_kind().description}")
        self.contents: dict[str, Contents] = {}
        self._paths: dict[str, set[Path]] = {}
        for key in keys:
            files = find_files(job, run, key, self.file_kind(), self.note).files
            self._paths[key] = {file.path.resolve() for file in files}
            if self.began_earlier and any(tables.is_tab_separated(file.path) for file in files):
                self.corrected.add(key)
            self.contents[key] = self.read(files, key)
            if not len(self.contents[key]):
                names = ", ".join(str(file.path) for file in files)
                raise InputError(f"{job.key(key)} is empty: there is no row in {names:.400}")
        self._usable = {key: self.usable_rows(key) for key in keys}

    def file_kind(self) -> FileKind:
        return TABLES

    @abstractmethod
    def read(self, files: list[File], key: str) -> Contents:
        """Its length is the number of rows."""

    @abstractmethod
    def encode(self, key: str, places: np.ndarray, step: int | None) -> Batch:
        """An evaluation has no `step`."""

    def usable_rows(self, key: str) -> np.ndarray:
        return np.arange(len(self.contents[key]))

    def written_ids(self, key: str) -> Sequence[str]:
        """Each row's id as its file has it, if the rows have ids."""
        return ()

    def normalised_ids(self, key: str, rows: np.ndarray) -> list[str]:
        written = self.written_ids(key)
        return [ids.normalised([written[row]]) for row in rows.tolist()]

    def identities(self, key: str, rows: np.ndarray) -> Sequence[Hashable]:
        """Rows with equal ones are one example, which is never both held out and trained on."""
        return [(key, row) for row in rows.tolist()]

    def data_state(self) -> DataState:
        return self._marks

    def readings(self) -> dict[str, migrations.Reading]:
        """Rows that are held out of the training files were read with them."""
        sources = {key: key if self.job.data.eval else TRAIN for key in self.kept}
        return {key: migrations.Reading(is_corrected=source in self.corrected) for key, source in sources.items()}

    def show(self, key: str, places: range) -> list[str]:
        """Those rows as `splitfl data` prints them."""
        return []

    def note(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    @functools.cached_property
    def ids(self) -> dict[str, list[str]]:
        """By key: those of the usable rows, by which owners match them."""
        return {key: self.normalised_ids(key, rows) for key, rows in self._usable.items()}

    def keep(self, shared: dict[str, np.ndarray] | None = None) -> None:
        """`shared` says which of `ids` all owners have. Without it, every usable row is kept."""
        job = self.job
        self.before_hold_out = {key: rows[shared[key]] if shared else rows for key, rows in self._usable.items()}
        self.kept = dict(self.before_hold_out)
        if job.data.eval_fraction and not job.data.eval:
            self._hold_out(job.data.eval_fraction, self.chosen_hold_out(shared))
        elif self.kept.keys() == {TRAIN, EVAL} and job.trains:
            self._leave_out_held_out()
        if TRAIN in self.kept and not len(self.kept[TRAIN]):
            raise InputError(f"{job.key(TRAIN)} has no row left to train on")
        if job.config.privacy.dp and TRAIN in self.kept:
            self._leave_out_copies()
        # DP-SGD draws its own batches, from every row.
        last_batch = LastBatch.SHORT if job.config.privacy.dp else self.last_batch
        self._sampler = Sampler.of(job, len(self.kept.get(TRAIN, ())), last_batch)
        if job.trains and not self.rows(TRAIN):
            raise InputError(f"{job.key(TRAIN)} has fewer rows than train.batch_size ({job.config.train.batch_size})")

    def chosen_hold_out(self, shared: dict[str, np.ndarray] | None) -> np.ndarray | None:
        """Which of the shared training rows are held out, if the labels' owner chooses that."""
        return (shared or {}).get(HELD_OUT)

    def rows(self, key: str) -> int:
        return self._sampler.rows_an_epoch if key == TRAIN else len(self.kept.get(key, ()))

    def training_batch(self, step: int) -> Batch:
        return self.encode(TRAIN, self._sampler.rows_of_step(step), step)

    def batch_of(self, places: np.ndarray, seed: int) -> Batch:
        return self.encode(TRAIN, places, seed)

    def evaluation_batch(self, index: int, size: int) -> Batch:
        return self.encode(EVAL, sampler.rows_in_order(index, size, self.rows(EVAL)), None)

    def examples(self) -> tuple[np.ndarray, list[str] | None]:
        """The held-out rows' numbers, and their ids if they have any."""
        rows, written = self.kept[EVAL], self.written_ids(EVAL)
        return rows, [written[row] for row in rows] if any(written) else None

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        return {
            key: {"rows": len(rows), "examples": self.show(key, range(min(examples, len(rows))))}
            for key, rows in self.kept.items()
        }

    def _hold_out(self, fraction: float, chosen: np.ndarray | None) -> None:
        rows = self.kept[TRAIN]
        identities = self.identities(TRAIN, rows)
        if chosen is not None:
            is_held = chosen
        elif self.job.config.privacy.dp:
            is_held = held_out.share_by_content(identities, fraction)
        else:
            is_held = held_out.share_of(range(len(rows)) if self.began_earlier else identities, fraction)
        self.kept[TRAIN], self.kept[EVAL] = rows[~is_held], rows[is_held]
        self.contents[EVAL], self.before_hold_out[EVAL] = self.contents[TRAIN], self.before_hold_out[TRAIN]
        if self.began_earlier:
            trained = list(itertools.compress(identities, ~is_held))
            self._note_trained_on(held_out.are_among(list(itertools.compress(identities, is_held)), trained))
        elif not self.job.config.privacy.dp and (copies := len(rows) - len(set(identities))):
            self.note(
                f"{self.job.key(TRAIN)}: {copies:,} of {len(rows):,} rows repeat an earlier one, and are held out"
                " with it or trained on with it"
            )

    def _leave_out_held_out(self) -> None:
        """The held-out files stay whole, so that `splitfl eval` needs no others to give an honest figure."""
        rows, train, eval_ = self.kept[TRAIN], self.job.key(TRAIN), self.job.key(EVAL)
        trained, held = self.identities(TRAIN, rows), self.identities(EVAL, self.kept[EVAL])
        # By columns, a partner may name one file for both, and each owner must come to the same rows.
        is_meant = set(trained) == set(held) if self.job.config.by_columns else self._paths[TRAIN] == self._paths[EVAL]
        if is_meant:
            refusals.check_evaluation_of_training_rows(self.job)
            self.note(f"{eval_} is {train}, so nothing is held out, and the figures are those of training data")
            return
        if self.began_earlier:
            self._note_trained_on(held_out.are_among(held, trained))
            return
        is_held = held_out.are_among(trained, held)
        if is_held.all():
            raise InputError(
                f"{eval_} repeats every row of {train}, so none is left to train on; hold out other rows, or set"
                " data.eval_fraction in its place"
            )
        self.kept[TRAIN] = rows[~is_held]
        if is_held.any():
            self.note(f"{train}: {is_held.sum():,} of {len(rows):,} rows are also in {eval_}, and are not trained on")

    def _leave_out_copies(self) -> None:
        """A record that stood twice in the files would have twice the say that the budget allows for."""
        rows, firsts = self.kept[TRAIN], dict[Hashable, int]()
        for row, identity in zip(rows.tolist(), self.identities(TRAIN, rows), strict=True):
            firsts.setdefault(identity, row)
        self.kept[TRAIN] = np.array(list(firsts.values()), rows.dtype)
        if len(firsts) < len(rows):
            remedy = (
                "; if they are different people's, name their ids in data.id"
                if self.job.config.model.is_tabular
                else ""
            )
            self.note(
                f"{self.job.key(TRAIN)}: {len(rows) - len(firsts):,} of {len(rows):,} rows repeat an earlier one, and"
                f" under privacy.dp are not trained on{remedy}"
            )

    def _note_trained_on(self, are_trained_on: np.ndarray) -> None:
        if are_trained_on.any():
            self.note(
                f"{are_trained_on.sum():,} of this run's {len(are_trained_on):,} held-out rows repeat training rows, so"
                " its figures are too good; a new run keeps the two apart"
            )


def digest(parts: Iterable[Any]) -> str:
    """Of texts and buffers, one after another."""
    found = hashlib.sha256()
    for part in parts:
        found.update(part.encode() if isinstance(part, str) else part)
    return found.hexdigest()

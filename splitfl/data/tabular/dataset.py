"""One party's view of its owner's table: the embedding reads the features, and the head the labels."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data import ids
from splitfl.data.dataset import RowDataset, digest
from splitfl.data.examples import ExampleBatch
from splitfl.data.files.discovery import EVAL, TABLES, TRAIN, File, FileKind
from splitfl.data.files.schema import Field, Schema
from splitfl.data.files.tables import column_name
from splitfl.data.labels import Labels
from splitfl.data.sampler import LastBatch
from splitfl.data.tabular import preprocessing
from splitfl.data.tabular.columns import Column, Columns, Request
from splitfl.data.tabular.numbers import DOUBTFUL_DATE
from splitfl.data.tabular.preprocessing import Preprocessing
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import ROW_IDS, DataState, values_id

FEATURES, LABELS = "features", "labels"


class Tabular(RowDataset[Columns, ExampleBatch]):
    last_batch = LastBatch.FILLED

    def __init__(self, job: ResolvedJob, run: Path, data_state: DataState | None) -> None:
        config, data = job.config, job.data
        if data.labels[1:]:
            raise InputError(f"{job.key('data.labels')} names several columns; a tabular model predicts one")
        if config.by_columns and not data.id:
            raise InputError(f"{job.key('data.id')} is not set; name the column by which the owners' rows are matched")
        self._id, self._label = list(map(column_name, data.id or ())), column_name(data.labels[0])
        self._types = {column_name(name): kind for name, kind in (data.types or {}).items()}
        self._has_labels = config.labels_owner in (None, job.party.owner)
        # Training fits them anew, and is refused if that gives other inputs than its checkpoint was trained on.
        self._stored = self.kept_in(data_state) if data_state and not job.trains else None
        super().__init__(job, run, data_state, fits=not self._stored)

    def keep(self, shared: dict[str, np.ndarray] | None = None) -> None:
        super().keep(shared)
        self._fitted = self._stored or self._fit()
        self._values = {key: self._values_of(key) for key in self.kept}
        self._data_state = {ROW_IDS[EVAL]: "none"}
        for key, rows in self.kept.items():
            self._data_state[ROW_IDS[key]] = digest(["\n".join(self.normalised_ids(key, rows)) or rows.data])
            self._data_state[values_id(key, self.job.party.reads)] = digest([self._values[key].tobytes()])

    @property
    def labels(self) -> Labels:
        assert isinstance(self._fitted, Labels)
        return self._fitted

    @property
    def width(self) -> int:
        """Of the embedding's inputs, or of the head's scores."""
        return self._fitted.width if isinstance(self._fitted, Preprocessing) else len(self._fitted.classes) or 1

    def data_state(self) -> DataState:
        return super().data_state() | self._data_state

    def kept_data_state(self) -> DataState:
        return self._fitted.stored()

    @staticmethod
    def kept_in(data_state: DataState) -> Preprocessing | Labels | None:
        return Preprocessing.kept_in(data_state) or Labels.kept_in(data_state)

    def common_fingerprint(self) -> Fingerprint:
        return {"preprocessing": digest([self._fitted.model_dump_json()])}

    def columns(self) -> list[str]:
        """A line on each that this party reads."""
        if isinstance(self._fitted, Labels):
            return preprocessing.aligned([(self.job.data.labels[0], preprocessing.describe_labels(self._fitted))])
        return preprocessing.aligned((feature.name, feature.describe()) for feature in self._fitted.features.values())

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        shown = super().describe(examples)
        for figures in list(shown.values())[:1]:
            figures["columns"] = self.columns()
        return shown

    def sample(self, count: int) -> np.ndarray:
        """The embedding's inputs for up to that many training rows."""
        rows = self.rows(TRAIN)
        return self.encode(TRAIN, np.arange(0, rows, math.ceil(rows / count)), None).arrays[FEATURES]

    def file_kind(self) -> FileKind:
        return TABLES._replace(reads_twice_if_named_twice=False)

    def read(self, files: list[File], key: str) -> Columns:
        found, request = Columns(), self._request()
        for file in files:
            found.add_file(file.path, request)
        return found

    def encode(self, key: str, places: np.ndarray, step: int | None) -> ExampleBatch:
        values = self._values[key][places]
        if isinstance(self._fitted, Preprocessing):
            return ExampleBatch({FEATURES: self._fitted.encode(values)}, np.ones(len(values), bool))
        return ExampleBatch({LABELS: values}, np.ones(len(values), bool))

    def written_ids(self, key: str) -> list[str]:
        return [id_.replace("\t", "|") for id_ in self.contents[key].ids]

    def normalised_ids(self, key: str, rows: np.ndarray) -> list[str]:
        written = self.contents[key].ids
        return [ids.normalised(written[row].split("\t")) for row in rows.tolist()] if self._id else []

    def _request(self) -> Request:
        job, data, stored = self.job, self.job.data, self._stored
        reads_features = job.party.reads == "inputs"

        def named(columns: Iterable[str], key: str) -> dict[str, Field]:
            return {column_name(name): Field.named(name, job.key(key)) for name in columns}

        def wants(name: str) -> bool:
            if name == self._label and reads_features and not (self._has_labels or stored or data.features):
                self.note(f"{job.key(TRAIN)}: the column {name:.80} is not used, because it is named as the labels are")
            return reads_features and not stored and data.features is None and name != self._label

        needed = named(self._id, "data.id")
        if self._has_labels and not job.predicts:
            needed |= named([self._label], "data.labels")
        used = list(stored.used) if isinstance(stored, Preprocessing) else []
        if reads_features and stored:
            needed |= {name: Field((name,), "the model was trained on it") for name in used}
        elif reads_features:
            needed |= named(data.features or (), "data.features")
            needed |= named([name for name in self._types if name not in needed], "data.types")
        header = stored.header if isinstance(stored, Labels) else ()
        remedy = next((f"it needs {name:.80}; {field.remedy}" for name, field in needed.items()), "")
        schema = Schema(needed, [self._label, *used, *header], remedy, every_column=True)
        fitted = stored.features if isinstance(stored, Preprocessing) else self.contents.get(TRAIN, Columns()).by_name
        marks = {name: one.decimal for name, one in fitted.items()}
        return Request(self._id, schema, wants, data.decimal, job.key("data.decimal"), self.note, marks)

    def usable_rows(self, key: str) -> np.ndarray:
        """Those that have a label. By columns they are in the order of their ids, and otherwise in their files'."""
        table = self.contents[key]
        rows = np.arange(len(table))
        if self._id:
            order = ids.in_order(self.normalised_ids(key, rows), self.job.key(key), table.place)
            rows = order if self.job.config.by_columns else rows
        if self._has_labels and not self.job.predicts:
            column = table.by_name[self._label]
            is_empty = np.isin(column.codes, self._no_labels(column))
            if is_empty.any():
                row = int(is_empty.argmax())
                first = f"{column.text(row)!r:.40} in {table.place(row)}"
                self.note(
                    f"{self.job.key(key)}: {is_empty.sum():,} rows have no label, and are dropped (first: {first})"
                )
            rows = rows[~is_empty[rows]]
        return rows

    def _no_labels(self, column: Column) -> list[int]:
        """Among numbers, ? or - is no label. Among words, NA may be a class, and is one under `types`."""
        if self._types.get(self._label) == "category":
            return [code for code, text in enumerate(column.texts) if not text]
        if len(column.rows_with_words(np.arange(len(column.codes)))):
            return [code for code, value in enumerate(column.keys) if not value]
        return np.flatnonzero(np.isnan(column.numbers)).tolist()

    def _fit(self) -> Preprocessing | Labels:
        by_name, rows, data = self.contents[TRAIN].by_name, self.kept[TRAIN], self.job.data
        if self.job.party.reads == "labels":
            labels = preprocessing.fit_labels(
                by_name[self._label], rows, self._types.get(self._label), self.job.key("data.labels")
            )
            return labels.model_copy(update={"header": () if self._id else tuple(self.contents[TRAIN].names)})
        names = by_name if data.features is None else map(column_name, data.features)
        left_out = {*self._id, self._label if self._has_labels else ""}
        left_out |= {name for name, kind in self._types.items() if kind == "ignore"}
        return Preprocessing.fit({name: by_name[name] for name in names if name not in left_out}, rows, self._types)

    def _values_of(self, key: str) -> np.ndarray:
        table, rows, fitted = self.contents[key], self.kept[key], self._fitted
        if isinstance(fitted, Labels):
            return np.zeros(len(rows), fitted.layout[LABELS][0]) if self.job.predicts else self._targets(key, fitted)
        if absent := [feature.name for name, feature in fitted.used.items() if name not in table.by_name]:
            raise InputError(f"{self.job.key(key)} has no column {absent[0]:.80}, which {self.job.key(TRAIN)} has")
        for column in (table.by_name[name] for name, feature in fitted.used.items() if feature.is_number):
            odd = column.rows_with_words(rows)
            if len(odd):
                self.note(f"{self._cells(key, column, odd)} hold no number, and count as empty")
        places = fitted.places(table.by_name, rows)
        if key == TRAIN:
            self._warn_of_dates(table)
        for feature, unknown in zip(fitted.used.values(), np.isnan(places).sum(0), strict=True):
            known_in_training = 1 - feature.empty if feature.is_number else feature.known
            if unknown > len(rows) * (1 - known_in_training / 2):
                share = f"{unknown / len(rows):.0%} of {feature.name:.80}"
                self.note(f"{self.job.key(key)}: {share} is empty or new to the model, far more than in training")
        return places

    def _warn_of_dates(self, table: Columns) -> None:
        for column in table.by_name.values():
            if np.mean([bool(DOUBTFUL_DATE.match(text.decode())) for text in column.texts[:100]]) > 0.5:
                self.note(
                    f"{self.job.key(TRAIN)}: {column.name:.80} seems to hold dates, which are read as categories;"
                    " write them as 2026-12-31"
                )

    def _targets(self, key: str, labels: Labels) -> np.ndarray:
        column, rows = self.contents[key].by_name[self._label], self.kept[key]
        found = preprocessing.targets(labels, column, rows)
        odd = rows[np.isnan(found) if labels.is_regression else found < 0]
        if len(odd) and labels.is_regression:
            raise InputError(f"{self._cells(key, column, odd)} hold no number; empty or correct them")
        if len(odd):
            self.note(f"{self._cells(key, column, odd)} hold a class that training lacks, and count as wrong")
        return found

    def _cells(self, key: str, column: Column, rows: np.ndarray) -> str:
        first = int(rows.min())
        example = f"{column.text(first)!r:.60} in {self.contents[key].place(first)}"
        return f"{self.job.key(key)}: {len(rows):,} cells of {column.name:.80}, such as {example},"

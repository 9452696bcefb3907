"""One party's view of its owner's table: the embedding reads the features, and the head the labels."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.data import holdout, ids
from splitfl.data.examples import ExampleBatch
from splitfl.data.files import discovery
from splitfl.data.labels import Labels
from splitfl.data.tabular import columns, preprocessing
from splitfl.data.tabular.columns import Column, Columns, Request
from splitfl.data.tabular.numbers import DOUBTFUL_DATE
from splitfl.data.tabular.preprocessing import Preprocessing
from splitfl.job.resolved import ResolvedJob
from splitfl.job.terms import Terms

FEATURES, LABELS = "features", "labels"
_TRAIN, _EVAL = "data.train", "data.eval"


class Tabular:
    def __init__(self, job: ResolvedJob, run: Path, history: Terms | None) -> None:
        """It is ready once `keep` has been called."""
        config, party, data = job.config, job.party, job.data
        self._job, self._config, self._party, self._predicts = job, config, party, job.predicts
        if data.labels[1:]:
            raise InputError(f"{job.key('data.labels')} names several columns; a tabular model predicts one")
        if config.by_columns and not data.id:
            raise InputError(f"{job.key('data.id')} is not set; name the column by which the owners' rows are matched")
        self._id, self._label = [name.strip().lower() for name in data.id or ()], data.labels[0].strip().lower()
        self._types = {name.strip().lower(): kind for name, kind in (data.types or {}).items()}
        self._has_labels = config.labels_owner in (None, party.owner)
        # Training fits them anew, and is refused if that gives other inputs than its checkpoint was trained on.
        self._kept = self.fitted_in(history) if history and not job.trains else None
        keys = dict.fromkeys([*[_TRAIN] * (not self._kept), *discovery.keys_to_read(job, has_demo=False)])
        if _TRAIN in keys and not data.train:
            raise InputError("a tabular model needs data.train: CSV or Parquet files")
        self._notes: dict[str, None] = {}
        self._files: dict[str, Columns] = {}
        for key in keys:
            self._files[key] = columns.read(job, discovery.patterns(job, run, key), key, self._request())
        self._usable = {key: self._usable_rows(key) for key in keys}
        self.warnings: list[str] = []

    @functools.cached_property
    def ids(self) -> dict[str, list[str]]:
        return {key: self._ids(key, rows) for key, rows in self._usable.items()}

    def keep(self, shared: dict[str, np.ndarray] | None = None) -> None:
        """`shared` says which of `ids` all owners have. Without it, every row is kept."""
        self._rows = {key: rows[shared[key]] if shared else rows for key, rows in self._usable.items()}
        self._tables, data = dict(self._files), self._job.data
        if _TRAIN in self._rows and data.eval_fraction and not data.eval:
            self._rows[_TRAIN], self._rows[_EVAL] = holdout.split(self._rows[_TRAIN], data.eval_fraction)
            self._tables[_EVAL] = self._tables[_TRAIN]
        if not (self._kept or self.rows(_TRAIN)):
            raise InputError(f"{self._job.key(_TRAIN)} has no row left to train on")
        self._fitted, self.warnings = self._kept or self._fit(), list(self._notes)
        self._values = {key: self._encode(key) for key in self._rows}
        self._terms = {f"{_EVAL} (row ids)": "none"}
        for key, rows in self._rows.items():
            self._terms[f"{key} (row ids)"] = _digest("\n".join(self._ids(key, rows)).encode() or rows.data)
            self._terms[f"{key} ({self._party.reads})"] = _digest(self._values[key].tobytes())
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)

    @property
    def labels(self) -> Labels:
        assert isinstance(self._fitted, Labels)
        return self._fitted

    @property
    def width(self) -> int:
        """Of the embedding's inputs, or of the head's scores."""
        return self._fitted.width if isinstance(self._fitted, Preprocessing) else len(self._fitted.classes) or 1

    def terms(self) -> Terms:
        return self._terms

    def fitted(self) -> Terms:
        return self._fitted.stored()

    @staticmethod
    def fitted_in(history: Terms) -> Preprocessing | Labels | None:
        return Preprocessing.kept_in(history) or Labels.kept_in(history)

    def common_terms(self) -> Terms:
        remedy = "the preprocessing that each has fitted to its own rows; set federation.ends: private"
        return {remedy: _digest(self._fitted.model_dump_json().encode())}

    def columns(self) -> list[str]:
        """A line on each that this party reads."""
        if isinstance(self._fitted, Labels):
            return preprocessing.aligned([(self._job.data.labels[0], preprocessing.describe_labels(self._fitted))])
        return preprocessing.aligned((feature.name, feature.describe()) for feature in self._fitted.features.values())

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        shown = {key: {"rows": len(rows), "examples": []} for key, rows in self._rows.items()}
        return shown | {key: figures | {"columns": self.columns()} for key, figures in list(shown.items())[:1]}

    def rows(self, key: str) -> int:
        return len(self._rows.get(key, ()))

    def examples(self) -> tuple[np.ndarray, list[str] | None]:
        """The held-out rows' places in their files, and their ids as they are written there."""
        rows, written = self._rows[_EVAL], self._tables[_EVAL].ids
        return rows, [written[row].replace("\t", "|") for row in rows] if self._id else None

    def training_batch(self, step: int) -> ExampleBatch:
        """One epoch runs on into the next, so every batch is full."""
        size, count = self._config.train.batch_size, self.rows(_TRAIN)
        first, skip = divmod((step - 1) * size, count)
        parts = [self._order(first)[skip : skip + size]]
        for epoch in range(first + 1, first + 1 + (skip + size - 1) // count):
            parts.append(self._order(epoch)[: skip + size - (epoch - first) * count])
        return self._batch(self._values[_TRAIN][np.concatenate(parts)])

    def sample(self, count: int) -> np.ndarray:
        """The embedding's inputs for up to that many training rows."""
        return self._batch(self._values[_TRAIN][:: -(-self.rows(_TRAIN) // count)]).arrays[FEATURES]

    def evaluation_batch(self, index: int, size: int) -> ExampleBatch:
        return self._batch(self._values[_EVAL][index * size : (index + 1) * size])

    def _shuffled(self, epoch: int) -> np.ndarray:
        if not self._job.data.shuffle:
            return np.arange(self.rows(_TRAIN))
        draws = seeds.generator(self._config.seed, "order", epoch).bit_generator.random_raw(self.rows(_TRAIN))
        return np.argsort(draws, kind="stable")

    def _batch(self, values: np.ndarray) -> ExampleBatch:
        if isinstance(self._fitted, Preprocessing):
            return ExampleBatch({FEATURES: self._fitted.encode(values)}, np.ones(len(values), bool))
        return ExampleBatch({LABELS: values}, np.ones(len(values), bool))

    def _request(self) -> Request:
        data, reads_features = self._job.data, self._party.reads == "inputs"
        needed = dict.fromkeys(self._id, self._job.key("data.id"))
        needed |= {self._label: self._job.key("data.labels")} if self._has_labels and not self._predicts else {}
        known = list(self._kept.used) if isinstance(self._kept, Preprocessing) else []
        if reads_features and self._kept:
            needed |= dict.fromkeys(known, "the model was trained on it")
        elif reads_features:
            needed |= {name.strip().lower(): self._job.key("data.features") for name in data.features or ()}
            needed |= {name: self._job.key("data.types") for name in self._types if name not in needed}

        def wants(name: str) -> bool:
            if name == self._label and reads_features and not (self._has_labels or self._kept or data.features):
                self._note(
                    f"{self._job.key(_TRAIN)}: the column {name:.80} is not used, because it is named as the labels are"
                )
            return reads_features and not self._kept and data.features is None and name != self._label

        fitted = (
            self._kept.features if isinstance(self._kept, Preprocessing) else self._files.get(_TRAIN, Columns()).by_name
        )
        marks = {name: one.decimal for name, one in fitted.items()}
        header = self._kept.header if isinstance(self._kept, Labels) else ()
        return Request(
            self._id,
            needed,
            wants,
            data.decimal,
            self._job.key("data.decimal"),
            self._note,
            [self._label, *known, *header],
            marks,
        )

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def _usable_rows(self, key: str) -> np.ndarray:
        """Those that have a label. By columns they are in the order of their ids, and otherwise in their files'."""
        table = self._files[key]
        rows = np.arange(len(table))
        if self._id:
            order = ids.in_order(self._ids(key, rows), self._job.key(key), table.place)
            rows = order if self._config.by_columns else rows
        if self._has_labels and not self._predicts:
            column = table.by_name[self._label]
            is_empty = np.isin(column.codes, self._no_labels(column))
            if is_empty.any():
                first = f"{column.text(row := int(is_empty.argmax()))!r:.40} in {table.place(row)}"
                self._note(
                    f"{self._job.key(key)}: {is_empty.sum():,} rows have no label, and are dropped (first: {first})"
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

    def _ids(self, key: str, rows: np.ndarray) -> list[str]:
        written = self._files.get(key, self._files.get(_TRAIN, Columns())).ids
        return [ids.normalised(written[row].split("\t")) for row in rows.tolist()] if self._id else []

    def _fit(self) -> Preprocessing | Labels:
        by_name, rows, data = self._tables[_TRAIN].by_name, self._rows[_TRAIN], self._job.data
        if self._party.reads == "labels":
            labels = preprocessing.fit_labels(
                by_name[self._label], rows, self._types.get(self._label), self._job.key("data.labels")
            )
            return labels.model_copy(update={"header": () if self._id else tuple(self._tables[_TRAIN].names)})
        names = by_name if data.features is None else [name.strip().lower() for name in data.features]
        left_out = {*self._id, self._label if self._has_labels else ""}
        left_out |= {name for name, kind in self._types.items() if kind == "ignore"}
        return Preprocessing.fit({name: by_name[name] for name in names if name not in left_out}, rows, self._types)

    def _encode(self, key: str) -> np.ndarray:
        table, rows, fitted = self._tables[key], self._rows[key], self._fitted
        if isinstance(fitted, Labels):
            return np.zeros(len(rows), fitted.layout[LABELS][0]) if self._predicts else self._targets(key, fitted)
        if absent := [feature.name for name, feature in fitted.used.items() if name not in table.by_name]:
            raise InputError(f"{self._job.key(key)} has no column {absent[0]:.80}, which {self._job.key(_TRAIN)} has")
        for column in (table.by_name[name] for name, feature in fitted.used.items() if feature.is_number):
            if len(odd := column.rows_with_words(rows)):
                self.warnings.append(f"{self._cells(key, column, odd)} hold no number, and count as empty")
        places = fitted.places(table.by_name, rows)
        if key == _TRAIN:
            self._warn_of_dates(table)
        for feature, unknown in zip(fitted.used.values(), np.isnan(places).sum(0), strict=True):
            known_in_training = 1 - feature.empty if feature.is_number else feature.known
            if unknown > len(rows) * (1 - known_in_training / 2):
                share = f"{unknown / len(rows):.0%} of {feature.name:.80}"
                self.warnings.append(
                    f"{self._job.key(key)}: {share} is empty or new to the model, far more than in training"
                )
        return places

    def _warn_of_dates(self, table: Columns) -> None:
        for column in table.by_name.values():
            if np.mean([bool(DOUBTFUL_DATE.match(text.decode())) for text in column.texts[:100]]) > 0.5:
                self.warnings.append(
                    f"{self._job.key(_TRAIN)}: {column.name:.80} seems to hold dates, which are read as categories;"
                    " write them as 2026-12-31"
                )

    def _targets(self, key: str, labels: Labels) -> np.ndarray:
        column, rows = self._tables[key].by_name[self._label], self._rows[key]
        found = preprocessing.targets(labels, column, rows)
        if labels.is_regression and len(odd := rows[np.isnan(found)]):
            raise InputError(f"{self._cells(key, column, odd)} hold no number; empty or correct them")
        if not labels.is_regression and len(odd := rows[found < 0]):
            self.warnings.append(
                f"{self._cells(key, column, odd)} hold a class that training lacks, and count as wrong"
            )
        return found

    def _cells(self, key: str, column: Column, rows: np.ndarray) -> str:
        first = int(rows.min())
        example = f"{column.text(first)!r:.60} in {self._tables[key].place(first)}"
        return f"{self._job.key(key)}: {len(rows):,} cells of {column.name:.80}, such as {example},"


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()

"""One party's view of its owner's table, as it is read and fitted: the embedding has features, and the head labels."""

from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import LABELS
from splitfl.data import ids
from splitfl.data.dataset import RowDataset, digest
from splitfl.data.examples import ExampleBatch
from splitfl.data.files.discovery import EVAL, TABLES, TRAIN, File, FileKind
from splitfl.data.files.schema import Field, Schema, unused_note
from splitfl.data.files.tables import column_name
from splitfl.data.files.unpacking import TextEncoding
from splitfl.data.labels import Labels
from splitfl.data.sampler import LastBatch
from splitfl.data.tabular import (
    earlier,
    fitting,
    identities,
    inputs,
    pooled,
    preprocessing,
    public,
    special_columns,
    targets,
)
from splitfl.data.tabular.columns import Column
from splitfl.data.tabular.places import Places
from splitfl.data.tabular.preprocessing import Preprocessing
from splitfl.data.tabular.table import Request, Table
from splitfl.data.tabular.targets import NoLabels
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.privacy.dp import refusals
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import ROW_IDS, DataState, values_id


class FittedTable(RowDataset[Table, ExampleBatch]):
    last_batch = LastBatch.FILLED

    def __init__(self, job: ResolvedJob, run: Path, data_state: DataState | None) -> None:
        config, data = job.config, job.data
        refusals.check_sharing(config)
        if data.labels[1:]:
            raise InputError(f"{job.key('data.labels')} names several columns; a tabular model predicts one")
        if config.by_columns and not data.id:
            raise InputError(f"{job.key('data.id')} is not set; name the column by which the owners' rows are matched")
        self._id, self._label = list(map(column_name, data.id or ())), column_name(data.labels[0])
        self._types = {column_name(name): kind for name, kind in (data.types or {}).items()}
        self._features = None if data.features is None else set(map(column_name, data.features))
        self._has_labels = config.labels_owner in (None, job.party.owner)
        self._reads_features = job.party.reads == "inputs"
        special = {"data.weight": data.weight, "data.split_by": data.split_by} if self._has_labels else {}
        self._special = {key: column_name(name) for key, name in special.items() if name}
        if "data.split_by" in self._special and job.trains and not data.eval_fraction:
            raise InputError(f"{job.key('data.split_by')} holds out the latest data.eval_fraction; set that too")
        # Owners with one model of their rows fit their preprocessing together.
        self.is_pooled = bool(job.topology.row_owners[1:]) and job.topology.ends_are_common and not config.privacy.dp
        # Training fits them anew, and is refused if that gives other inputs than its checkpoint was trained on.
        keeps = not job.trains or self.is_pooled or migrations.began_earlier(data_state)
        self._stored = self.kept_in(data_state) if data_state and keeps else None
        self._no_labels = NoLabels.kept_in(data_state) if self._stored else None
        super().__init__(job, run, data_state, fits=not self._stored)
        self._warnings_on_reading = len(self.warnings)

    def keep(self, shared: dict[str, np.ndarray] | None = None) -> None:
        super().keep(shared)
        self._fitted = self._stored or self._fit()
        if self.job.trains and isinstance(self._stored, Preprocessing):
            self._check_settings(self._stored)
        self._values = {key: self._values_of(key) for key in self.kept}
        is_weighted = "data.weight" in self._special and not (self._reads_features or self.job.predicts)
        self._weights = {key: self._weights_of(key) for key in self.kept if is_weighted}
        self._data_state = {ROW_IDS[EVAL]: "none"}
        for key, rows in self.kept.items():
            values = self._values[key]
            self._data_state[ROW_IDS[key]] = digest(["\n".join(self.normalised_ids(key, rows)) or rows.data])
            buffers = values.buffers() if isinstance(values, Places) else [values]
            buffers = [*buffers, self._weights[key]] if is_weighted else buffers
            self._data_state[values_id(key, self.job.party.reads)] = digest(buffers)

    @property
    def labels(self) -> Labels:
        assert isinstance(self._fitted, Labels)
        return self._fitted

    @property
    def preprocessing(self) -> Preprocessing:
        assert isinstance(self._fitted, Preprocessing)
        return self._fitted

    @property
    def is_agreed(self) -> bool:
        """Whether a table that `is_pooled` has the preprocessing of all the owners, and no longer its own."""
        return self._stored is not None

    def fit_together(self, pool: pooled.Pool) -> None:
        job, table, rows = self.job, self.contents[TRAIN], self.kept[TRAIN]
        del self.warnings[self._warnings_on_reading :]  # The others were about this owner's own preprocessing.
        if isinstance(self._fitted, Labels):
            column, kind = table.column(self._label), self._types.get(self._label)
            self._stored = pooled.labels(job, column, rows, self._fitted, kind, pool)
        else:
            self._stored = pooled.features(job, table, list(self._fitted.features), rows, self._types, pool, self.note)

    def adopt(self, data_state: DataState) -> None:
        """Takes another owner's preprocessing, which all have agreed on. This one's files may be written otherwise."""
        theirs, own = self.kept_in(data_state), self._fitted
        if isinstance(theirs, Preprocessing) and isinstance(own, Preprocessing):
            self._stored = pooled.as_written_here(theirs, own)
        elif isinstance(theirs, Labels) and isinstance(own, Labels):
            self._stored = theirs.model_copy(update={"header": own.header})

    def chosen_hold_out(self, shared: dict[str, np.ndarray] | None) -> np.ndarray | None:
        if "data.split_by" not in self._special or TRAIN not in self._usable or self.job.data.eval:
            return super().chosen_hold_out(shared)
        rows = self._usable[TRAIN][shared[TRAIN]] if shared else self._usable[TRAIN]
        return special_columns.latest(self.job, self.contents[TRAIN], rows)

    @property
    def width(self) -> int:
        """Of the embedding's inputs, or of the head's scores."""
        return self._fitted.width if isinstance(self._fitted, Preprocessing) else len(self._fitted.classes) or 1

    def data_state(self) -> DataState:
        return super().data_state() | self._data_state

    def kept_data_state(self) -> DataState:
        return self._fitted.stored() | (self._no_labels.stored() if self._no_labels else {})

    @staticmethod
    def kept_in(data_state: DataState) -> Preprocessing | Labels | None:
        return Preprocessing.kept_in(data_state) or Labels.kept_in(data_state)

    def common_fingerprint(self) -> Fingerprint:
        return {"preprocessing": digest([pooled.common_form(self._fitted)])}

    def columns(self) -> list[str]:
        """A line on each that this party reads, and on each that nothing reads."""
        if isinstance(self._fitted, Labels):
            lines = [(self.job.data.labels[0], targets.describe(self._fitted))]
        else:
            lines = [
                (feature.name, self._fitted.describe(name, self.is_pooled and self.is_agreed))
                for name, feature in self._fitted.features.items()
            ]
        if TRAIN in self.contents:
            lines += [(name, f"not used: {reason}") for name, reason in self._unused(self.contents[TRAIN]).items()]
        return preprocessing.aligned(lines)

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        shown = super().describe(examples)
        for figures in list(shown.values())[:1]:
            figures["columns"] = self.columns()
        return shown

    def file_kind(self) -> FileKind:
        return TABLES._replace(reads_twice_if_named_twice=False)

    def read(self, files: list[File], key: str) -> Table:
        request = self._request(key)
        table = Table(((file.path, request.schema.records(file.path, self.note)) for file in files), request)
        if table.has_other_spellings:
            self.corrected.add(key)
        return table

    def written_ids(self, key: str) -> list[str]:
        return [id_.replace("\t", "|") for id_ in self._ids_of(key)]

    def _ids_of(self, key: str) -> Sequence[str]:
        return self.contents[key].ids

    def normalised_ids(self, key: str, rows: np.ndarray) -> list[str]:
        written = self._ids_of(key)
        return [ids.normalised(written[row].split("\t")) for row in rows.tolist()] if self._id else []

    def identities(self, key: str, rows: np.ndarray) -> Sequence[Hashable]:
        """By columns, the owners have only the ids in common. Otherwise an id and all the cells make a row."""
        if not self._compares_cells:
            return self.normalised_ids(key, rows) or super().identities(key, rows)
        found = self.contents[key].identities[rows]
        if self._id:
            found += identities.of_texts(self.normalised_ids(key, rows))
        return found.tolist()

    def usable_rows(self, key: str) -> np.ndarray:
        """Those that have a label. By columns they are in the order of their ids, and otherwise in their files'."""
        table = self.contents[key]
        rows = np.arange(len(table))
        if self._id:
            order = ids.in_order(self.normalised_ids(key, rows), self.job.key(key), table.place)
            rows = order if self.job.config.by_columns else rows
        if not self._has_labels or self.job.predicts:
            return rows
        column = table.column(self._label)
        is_empty = self._has_no_label(column)[column.codes]
        if is_empty.any():
            first = table.cell(column, int(is_empty.argmax()))
            self.note(f"{self.job.key(key)}: {is_empty.sum():,} rows have no label, and are dropped (first: {first})")
        rows = rows[~is_empty[rows]]
        if key == TRAIN and not (self._stored or self._label in self._types or table.class_names):
            targets.refuse_stray(table, column, rows, (), self.job.key("data.types"))
        return rows

    def _has_no_label(self, column: Column) -> np.ndarray:
        """By code. The training files come first, and settle it for the held-out files."""
        kind = self._types.get(self._label)
        if self.began_earlier:
            return earlier.has_no_label(column, kind)
        self._no_labels = self._no_labels or NoLabels.fit(column)
        return self._no_labels.among(column, kind)

    @property
    def _compares_cells(self) -> bool:
        """Ids are unique among the files of one key, so there they tell the rows apart."""
        data = self.job.data
        may_repeat = bool(data.eval or ((data.eval_fraction or self.job.config.privacy.dp) and not self._id))
        return may_repeat and not (self.job.config.by_columns or self.job.predicts or self.began_earlier)

    def _request(self, key: str) -> Request:
        job, data, stored = self.job, self.job.data, self._stored
        needed = self._needed(key)
        trained = stored.features if isinstance(stored, Preprocessing) else {}
        used = list(stored.used) if isinstance(stored, Preprocessing) else []
        header = stored.header if isinstance(stored, Labels) else ()
        remedy = next((f"it needs {name:.80}; {field.remedy}" for name, field in needed.items()), "")
        known = [self._label, *used, *header]
        marked = self.contents[TRAIN].by_name if TRAIN in self.contents else trained

        def wants(name: str) -> bool:
            if stored and not job.trains:
                return False
            if self.began_earlier:  # They show their decimal marks to the others, used or not.
                return self._reads_features and self._features is None and name != self._label
            return self._reads_features and not self._reason_to_leave_out(name)

        required = (*self._id, self._label, *self._special.values())
        not_numbers = [name for name, kind in self._types.items() if kind != "number"]
        not_numbers += [name for name, feature in trained.items() if feature.as_typed or feature.is_date]
        return Request(
            id=self._id,
            schema=Schema(needed, known, remedy, every_column=True, encoding=TextEncoding.of(job)),
            wants=wants,
            decimal=data.decimal,
            decimal_key=job.key("data.decimal"),
            on_note=self.note,
            earlier_marks={name: one.decimal for name, one in marked.items()},
            not_numbers=() if self.began_earlier else not_numbers,
            optional=[name for name in needed if name not in required] if key == EVAL else (),
            label=self._label if self._has_labels and not (self.began_earlier or job.predicts) else None,
            wants_identities=self._compares_cells,
            column_type=earlier.EarlierColumn if self.began_earlier else Column,
        )

    def _needed(self, key: str) -> dict[str, Field]:
        job = self.job

        def named(columns: Iterable[str], key: str) -> dict[str, Field]:
            return {name: Field.named(name, job.key(key)) for name in columns}

        needed = named(self._id, "data.id")
        if self._has_labels and not job.predicts:
            needed |= named([self._label], "data.labels")
            for special, name in self._special.items():
                if key == TRAIN or special == "data.weight":
                    needed |= named([name], special)
        if isinstance(self._stored, Preprocessing):
            return needed | {name: Field((name,), "the model was trained on it") for name in self._stored.used}
        if self._reads_features:
            needed |= named(map(column_name, job.data.features or ()), "data.features")
        if self._reads_features and key == TRAIN:
            needed |= named([name for name in self._types if name not in needed], "data.types")
        return needed

    def _reason_to_leave_out(self, name: str) -> str | None:
        """Why a column is no feature."""
        if name in self._id:
            return "it is the id"
        if name == self._label and (self._has_labels or self._features is None):
            return "it is named as the labels are"
        for special, own in self._special.items():
            if name == own and name not in (self._features or ()):
                return f"it is {self.job.key(special)}"
        if self._types.get(name) == "ignore":
            return f"{self.job.key('data.types')} says to ignore it"
        if self._features is not None and name not in self._features:
            return f"{self.job.key('data.features')} does not list it"
        return None

    def _unused(self, table: Table) -> dict[str, str]:
        """By their spelling, with the reason. An owner without features may have no embedding, so its head tells."""
        if self._reads_features == (self._features == set() and self._has_labels):
            return {}
        read = {*self._id, *(self._fitted.features if isinstance(self._fitted, Preprocessing) else ())}
        return {
            spelling: self._reason_to_leave_out(name) or "the run began without it"
            for name, spelling in sorted(table.names.items())
            if name not in read and not (name == self._label and self._has_labels)
        }

    def _fit(self) -> Preprocessing | Labels:
        job, table, rows = self.job, self.contents[TRAIN], self.kept[TRAIN]
        if self._reads_features:
            names = [name for name in table.names if not self._reason_to_leave_out(name)]
            if self._label in table.names and self._label not in names and not self._has_labels:
                self.note(
                    f"{job.key(TRAIN)}: the column {self._label:.80} is not used, because it is named as the labels are"
                )
            if job.config.privacy.dp:
                return public.features(job, table, names, self._types)
            return fitting.fit(job, table, names, rows, self._types)
        column, kind = table.column(self._label), self._types.get(self._label)
        if job.config.privacy.dp:
            labels = public.labels(job, table, column, rows, kind)
        else:
            fewest = 1 if self.is_pooled else 2
            labels = targets.fit(column, rows, kind, table.class_names, job.key("data.labels"), fewest)
        return labels.model_copy(update={"header": () if self._id else tuple(sorted(table.names))})

    def _check_settings(self, stored: Preprocessing) -> None:
        """A run that keeps its preprocessing cannot follow a change to them."""
        changed = [name for name in sorted(self._features or ()) if name not in stored.features]
        changed = [name for name in changed if not self._reason_to_leave_out(name)]
        for name, feature in stored.used.items():
            kind = self._types.get(name)
            if self._reason_to_leave_out(name) or (kind and (kind != "category") != feature.is_number):
                changed.append(name)
        if changed:
            raise InputError(
                f"this run was started with another use of the column {changed[0]:.80}; restore"
                f" {self.job.key('data.features')} and {self.job.key('data.types')}, or choose another --out"
            )

    def _weights_of(self, key: str) -> np.ndarray:
        found = special_columns.weights(self.job, self.contents[key], self.kept[key])
        return (found / found.mean()).astype(np.float32)

    def _values_of(self, key: str) -> np.ndarray | Places:
        job, table, rows, fitted = self.job, self.contents[key], self.kept[key], self._fitted
        if isinstance(fitted, Labels):
            return np.zeros(len(rows), fitted.layout[LABELS][0]) if job.predicts else self._targets(key, fitted)
        found = inputs.Inputs(job, key, table, fitted)
        if self._is_checked(key):
            found.check(self.began_earlier)
        if key == EVAL and job.data.eval:
            others = [
                name for name in table.names if name not in fitted.features and not self._reason_to_leave_out(name)
            ]
            if others:
                self.note(unused_note(table.files[0].path, [table.names[name] for name in others]))
        # The digests that the earlier releases stored are of all the places.
        return found.places(rows, self.began_earlier, self.note)

    def _is_checked(self, key: str) -> bool:
        """Against training. No such check stops a run that began without it."""
        return key == EVAL and bool(self.job.data.eval) and not (self.began_earlier and self.job.trains)

    def _targets(self, key: str, labels: Labels) -> np.ndarray:
        table, rows = self.contents[key], self.kept[key]
        column = table.column(self._label)
        found = targets.encode(labels, column, rows)
        odd = rows[np.isnan(found) if labels.is_regression else found < 0]
        if not len(odd):
            return found
        example = table.cell(column, int(odd.min()))
        cells = f"{self.job.key(key)}: {len(odd):,} cells of {column.name:.80}, such as {example},"
        if labels.is_regression:
            raise InputError(f"{cells} hold no number; empty or correct them")
        if key == TRAIN and self.is_pooled:
            raise InputError(f"{cells} hold none of the classes that the owners began this run with")
        if key == TRAIN:
            raise InputError(f"{cells} hold none of the classes; list them all in privacy.dp.categories")
        if self.is_pooled and not self.is_agreed:  # Another owner may have those classes.
            return found
        if self._is_checked(key) and not self.began_earlier:
            if len(odd) > 1 and 2 * len(odd) > len(rows):
                classes = ", ".join(labels.classes)
                raise InputError(f"{cells} hold none of the classes ({classes:.200}); spell them as in training")
            if self._label not in self._types:
                targets.refuse_stray(table, column, odd, labels.classes, self.job.key("data.types"))
        self.note(f"{cells} hold a class that training lacks, and count as wrong")
        return found

"""A table's batches: of its training, validation and held-out rows, of their variants, and of a request's rows."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.tensors import BINS, CATEGORIES, FEATURES, LABELS, ROW_KEYS, ROW_WEIGHTS, Tensors
from splitfl.data import held_out, sampler
from splitfl.data.examples import ExampleBatch
from splitfl.data.files.discovery import EVAL, TRAIN
from splitfl.data.files.record import REQUEST, Record
from splitfl.data.files.schema import Row
from splitfl.data.files.tables import column_name
from splitfl.data.labels import Labels
from splitfl.data.sampler import Sampler
from splitfl.data.tabular import (
    inputs,
    pooled,
    special_columns,
)
from splitfl.data.tabular.fitted_table import FittedTable
from splitfl.data.tabular.table import Request, Table
from splitfl.data.tabular.view import Blocks, Variants

# With fewer training rows, those that were set aside would be too few to judge by.
_LEAST_ROWS_TO_VALIDATE = 500


class Asked(NamedTuple):
    """A row that is to be scored."""

    id: str
    places: np.ndarray


class Tabular(FittedTable):
    # These two say what the next evaluation goes through.
    is_validating = False
    variants = Variants()
    _owner_weight = 1.0
    _asked_ids: Sequence[str] = ()

    def keep(self, shared: dict[str, np.ndarray] | None = None) -> None:
        super().keep(shared)
        self._set_aside_validation()

    def weigh_against_owners(self, pool: pooled.Pool) -> None:
        """Every owner gives a step as many rows. So that each row counts alike, a small owner's must weigh less."""
        is_weighted = "data.weight" in self._special
        rows = self.kept[TRAIN][self._trained]
        own = special_columns.weights(self.job, self.contents[TRAIN], rows).sum() if is_weighted else len(rows)
        owners, total = pool.total(np.array([1, own]))
        self._owner_weight = float(own * owners / total)

    @property
    def validation_rows(self) -> int:
        return len(self._validation)

    def rows(self, key: str) -> int:
        """Of "data.eval", it counts what the next evaluation goes through."""
        if key == TRAIN:
            return super().rows(key)
        return self.validation_rows if self.is_validating else super().rows(key) * (1 + self.variants.copies)

    def training_batch(self, step: int) -> ExampleBatch:
        return self.encode(TRAIN, self._trained[self._sampler.rows_of_step(step)], step)

    def evaluation_batch(self, index: int, size: int) -> ExampleBatch:
        positions = sampler.rows_in_order(index, size, self.rows(EVAL))
        if self.is_validating:
            return self.encode(TRAIN, self._validation[positions], None)
        is_blank = None
        if self._reads_features and self.variants.copies:
            is_blank = self.variants.blank_blocks(positions)[:, None] == self.blocks().of_places
        return self.encode(EVAL, positions // (1 + self.variants.copies), None, is_blank)

    def sample(self, count: int | None = None) -> Tensors:
        """What this party takes of up to that many training rows, or of all."""
        stride = math.ceil(len(self._trained) / count) if count else 1
        return self.encode(TRAIN, self._trained[::stride], None).arrays

    def encode(
        self, key: str, places: np.ndarray, step: int | None, is_blank: np.ndarray | None = None
    ) -> ExampleBatch:
        """`is_blank` is by row and by feature."""
        values, fitted, counted = self._values[key][places], self._fitted, np.ones(len(places), bool)
        if isinstance(fitted, Labels):
            arrays, scale = {LABELS: values}, self._owner_weight if step else 1.0
            if key in self._weights or scale != 1:
                own = self._weights[key][places] if key in self._weights else counted
                arrays[ROW_WEIGHTS] = (own * scale).astype(np.float32)
            return ExampleBatch(arrays, counted)
        is_blank = np.zeros(values.shape, bool) if is_blank is None else is_blank
        if self.job.config.model.is_scorecard:
            arrays = {BINS: fitted.bins(values, is_blank)}
            if not self._has_labels:
                digests = b"".join(seeds.digest(id_)[:8] for id_ in self.normalised_ids(key, self.kept[key][places]))
                arrays[ROW_KEYS] = np.frombuffer(digests, np.int64)
            return ExampleBatch(arrays, counted)
        arrays = {FEATURES: fitted.encode(values, is_blank)}
        if fitted.embedded:
            arrays[CATEGORIES] = fitted.table_rows(values, is_blank)
        return ExampleBatch(arrays, counted)

    def blocks(self) -> Blocks:
        """Each column is one. Those that a partner does not show are one together, which has its name."""
        job, fitted = self.job, self.preprocessing
        owner, shown = job.party.owner, list(fitted.used)
        if not self._has_labels and job.data.explain is not True:
            shown = list(map(column_name, job.data.explain or ()))
            if unknown := [name for name in shown if name not in fitted.features]:
                raise InputError(f"{job.key('data.explain')} names {unknown[0]:.80}, which is no feature of the model")
            shown = [name for name in fitted.used if name in shown]
        names = [fitted.used[name].name if self._has_labels else f"{owner}: {fitted.used[name].name}" for name in shown]
        hides = len(shown) < len(fitted.used)
        if hides:
            names.append(f"{owner}: other columns" if shown else str(owner))
        numbers = {name: number for number, name in enumerate(shown)}
        return Blocks(names, np.array([numbers.get(name, len(shown)) for name, _ in fitted.encoded], int), hides)

    def parse(self, records: Sequence[Record]) -> list[Asked]:
        """The rows of a request. A key that is left out is more likely mistyped than empty, so it is refused."""
        request = self._request(EVAL)
        if not self.job.config.by_columns:
            fields = {name: field for name, field in request.schema.fields.items() if name not in self._id}
            request.id, request.schema = [], request.schema._replace(fields=fields)
        for record in records:
            _check_cells(record, request)
        table, rows = Table([(REQUEST, iter(records))], request), np.arange(len(records))
        cells = [{column_name(name): cell for name, cell in record.value.items()} for record in records]
        written = table.ids or ["\t".join(str(own[name]) for name in self._id if name in own) for own in cells]
        if not self._reads_features:
            return [Asked(id_, np.empty(0)) for id_ in written]
        found = inputs.Inputs(self.job, EVAL, table, self.preprocessing)
        found.check(self.began_earlier)
        found.refuse_unreadable()
        return list(map(Asked, written, found.places(rows, True, lambda _: None)[rows]))

    def asked(self, rows: Sequence[int]) -> list[Asked]:
        """The held-out rows at those places."""
        written, numbers = self.contents[EVAL].ids, self.kept[EVAL][list(rows)]
        return list(map(Asked, (written[number] for number in numbers), self._values[EVAL][np.array(rows, int)]))

    def use(self, rows: Sequence[Asked]) -> None:
        """They take the place of the held-out rows."""
        self.kept[EVAL], self._asked_ids = np.arange(len(rows)), [row.id for row in rows]
        if isinstance(self._fitted, Labels):
            self._values[EVAL] = np.zeros(len(rows), self._fitted.layout[LABELS][0])
        else:
            self._values[EVAL] = np.array([row.places for row in rows], np.float32)

    def _set_aside_validation(self) -> None:
        """Both ends and all owners choose the same places among the training rows."""
        rows, fraction = self.kept.get(TRAIN, np.empty(0, int)), self.job.config.train.validation_fraction
        is_aside = np.zeros(len(rows), bool)
        if fraction and len(rows) >= _LEAST_ROWS_TO_VALIDATE and not self.began_earlier:
            is_aside = held_out.share_of(self.identities(TRAIN, rows), fraction)
        self._trained, self._validation = np.flatnonzero(~is_aside), np.flatnonzero(is_aside)
        if is_aside.any():
            self._sampler = Sampler.of(self.job, len(self._trained), self.last_batch)

    def _ids_of(self, key: str) -> Sequence[str]:
        return super()._ids_of(key) if key in self.contents else self._asked_ids


def _check_cells(record: Record, request: Request) -> None:
    row = Row(request.schema, record.value, record.place(REQUEST))
    row.require(request.schema.fields)
    for name, cell in row.items():
        is_empty_id = name in request.id and (cell is None or not str(cell).strip())
        if is_empty_id or isinstance(cell, list | dict):
            raise InputError(f"{row.place}: {name:.80} should be a text or a number, not {json.dumps(cell):.40}")

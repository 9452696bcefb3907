"""The embedding's side of a table: it reads each set of rows as the fitted features say."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files.discovery import TRAIN
from splitfl.data.files.record import column_name
from splitfl.data.tabular import scoring
from splitfl.data.tabular.columns import Column
from splitfl.data.tabular.date_order import DateOrder
from splitfl.data.tabular.dates import Order
from splitfl.data.tabular.places import Places
from splitfl.data.tabular.preprocessing import Feature, Preprocessing
from splitfl.data.tabular.table import Table
from splitfl.job.resolved import ResolvedJob

# A warning names a column of which less is known than this share of what was in training.
_STILL_KNOWN = 0.7


class Inputs:
    """The features in the files of one key."""

    def __init__(self, job: ResolvedJob, key: str, table: Table, fitted: Preprocessing) -> None:
        self._job, self._key, self._table, self._features = job, key, table, fitted.used
        self._encoded = fitted.encoded
        trained = {name: feature.date_order for name, feature in self._features.items() if feature.is_date}
        self._orders: Mapping[str, Order | None] = DateOrder.of_job(job).of(table, trained, trained)

    def places(self, rows: np.ndarray, is_dense: bool, on_note: Callable[[str], None]) -> Places:
        def each() -> Iterator[tuple[np.ndarray, float]]:
            for name, feature in self._encoded:
                column = self._table.column(name)
                by_code = feature.places(column, self._orders.get(name))
                if not feature.part:
                    self._warn(feature, column, rows, np.isnan(by_code), on_note)
                yield by_code[column.codes[rows]], by_code[0]

        return Places(each(), len(rows), is_dense)

    def check(self, began_earlier: bool) -> None:
        """Refuses a column that is not what it was in training. Each file may have a fault of its own."""
        unchecked = {column_name(name) for name in self._job.data.unchecked or ()}
        for name, feature in self._features.items():
            column, order = self._table.column(name), self._orders.get(name)
            values = feature.values(column, order) if feature.is_number else feature.places(column, order)
            texts, codes = column.texts, column.codes
            if name not in self._table.names and not scoring.may_be_left_out(feature, len(codes)):
                raise self._refusal(
                    f"{self._table.files[0].path} has no column {name:.80}; the model was trained on it"
                )
            for file in () if name in unchecked else self._table.files:
                fault = scoring.Scored(feature, column, texts, values, codes[file.rows]).mismatch(began_earlier)
                if fault:
                    remedy = f"If those values are meant, list it in {self._job.key('data.unchecked')}"
                    raise self._refusal(f"{file.path}: the column {feature.name:.80} {fault}. {remedy}")

    def refuse_unreadable(self) -> None:
        """Among a file's rows, such a cell counts as empty under a warning. Nobody would see that of a request."""
        for name, feature in self._features.items():
            column = self._table.column(name)
            if feature.is_number:
                is_odd = (np.isnan(feature.values(column, self._orders.get(name))) & ~column.is_blank)[column.codes]
                if is_odd.any():
                    cell, kind = self._table.cell(column, int(is_odd.argmax())), "date" if feature.is_date else "number"
                    raise InputError(f"{feature.name:.80} holds no {kind}: {cell}; correct it, or give null")

    def _refusal(self, message: str) -> InputError:
        party = self._job.party.name
        return InputError(
            message, public=f"a column of the {party}'s rows is not as in training; its site is told which"
        )

    def _warn(
        self, feature: Feature, column: Column, rows: np.ndarray, is_unknown: np.ndarray, note: Callable[[str], None]
    ) -> None:
        """`is_unknown` is by code."""
        key, codes = self._job.key(self._key), column.codes[rows]
        odd = rows[(is_unknown & ~column.is_blank)[codes]]
        if feature.is_number and len(odd):
            note(
                f"{key}: {len(odd):,} cells of {column.name:.80}, such as {self._table.cell(column, odd.min())},"
                f" hold no {'date' if feature.is_date else 'number'}, and count as empty"
            )
        unknown = np.count_nonzero(is_unknown[codes])
        known_in_training = 1 - feature.empty if feature.is_number else feature.known
        if self._key != TRAIN and unknown > len(rows) * (1 - _STILL_KNOWN * known_in_training):
            share = f"{unknown / len(rows):.0%} of {feature.name:.80}"
            note(f"{key}: {share} is empty or new to the model, far more than in training")

"""Fits an owner's features to its training rows."""

from collections.abc import Iterable, Mapping

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.tabular import preprocessing
from splitfl.data.tabular.columns import Column
from splitfl.data.tabular.date_order import DateOrder
from splitfl.data.tabular.preprocessing import BINS, Feature, Preprocessing, Resolution
from splitfl.data.tabular.table import Table
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config

# A network's few columns need fine bins, and its many would be learnt by heart through them.
_NETWORK_INPUTS, _MOST_BINS, _ROWS_A_BIN = 192, 64, 100
# Over all of an owner's columns. Each one-hot category costs an input, and each of a scorecard's a product.
_EMBEDDED_CATEGORIES, _OTHER_CATEGORIES = 1 << 15, 2048
_SCORECARD_BINS, _FEWEST_BINS = 2048, 4


def fit(
    job: ResolvedJob, table: Table, names: Iterable[str], rows: np.ndarray, types: Mapping[str, str]
) -> Preprocessing:
    kinds = {name: preprocessing.kind_of(table.column(name), rows, types.get(name)) for name in sorted(names)}
    features = unfitted(job, table, kinds, rows)
    counts = [
        count
        for name, feature in features.items()
        if not feature.is_number
        for count in table.column(name).counts_by_key(rows, feature.as_typed).values()
    ]
    resolution = resolution_of(job.config, features.values(), len(rows), counts)
    fitted, parts = {}, {}
    for name, feature in features.items():
        column = table.column(name)
        feature = feature.fit(column, rows, resolution)
        fitted[name] = feature.centred(feature.totals(column, rows))
        if own := feature.parts(has_times(feature, column, rows)):
            if job.config.model.is_scorecard:  # Points for 31 days would mostly fit noise.
                own.pop("day", None)
            parts[name] = {key: part.centred(part.totals(column, rows)) for key, part in own.items()}
    return Preprocessing(features=fitted, date_parts=parts)


def unfitted(job: ResolvedJob, table: Table, kinds: Mapping[str, str], rows: np.ndarray) -> dict[str, Feature]:
    dated = [name for name, kind in kinds.items() if kind == "date"]
    for column in map(table.column, dated):
        odd = rows[(~column.dates.are_dates & ~column.is_blank)[column.codes[rows]]]
        if len(odd) and not column.holds_dates(column.counts(rows)):
            raise InputError(
                f"{job.key('data.types')} says that {column.name:.80} holds dates, but"
                f" {table.cell(column, odd.min())} is none; write it as 2026-12-31"
            )
    orders = DateOrder.of_job(job).of(table, dated, {})
    return {name: Feature.unfitted(table.column(name), rows, kind, orders.get(name)) for name, kind in kinds.items()}


def resolution_of(config: Config, features: Iterable[Feature], rows: int, category_counts: list[int]) -> Resolution:
    """`category_counts` are the rows of each category of each column."""
    numeric = max(1, sum(feature.is_number for feature in features))
    if config.model.is_scorecard:
        bins = min(BINS, max(_FEWEST_BINS, _SCORECARD_BINS // numeric))
    else:
        bins = max(BINS, min(_MOST_BINS, _NETWORK_INPUTS // numeric, rows // _ROWS_A_BIN))
    # A narrow cut's penalty is on what the inputs' numbers can be rebuilt from.
    embeds = not (config.model.is_scorecard or config.privacy.narrow)
    beyond = sorted(category_counts, reverse=True)[_EMBEDDED_CATEGORIES if embeds else _OTHER_CATEGORIES :]
    return Resolution(bins, max([1, *beyond[:1]]) + 1, embeds)


def has_times(feature: Feature, column: Column, rows: np.ndarray) -> bool:
    if not feature.is_date:
        return False
    days = feature.values(column, feature.date_order)[column.codes[rows]]
    return len(np.unique(days[~np.isnan(days)] % 1)) > 2

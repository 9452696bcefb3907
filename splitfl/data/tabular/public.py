"""A table's preprocessing under `privacy.dp`. An export holds it, so it follows from the job, and not from the rows."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import TypeVar

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data import rare_classes
from splitfl.data.files.tables import column_name
from splitfl.data.labels import Labels
from splitfl.data.tabular import numbers, targets
from splitfl.data.tabular.columns import Column, category
from splitfl.data.tabular.preprocessing import Feature, Preprocessing
from splitfl.data.tabular.table import Table
from splitfl.job.dp import Dp
from splitfl.job.resolved import ResolvedJob

T = TypeVar("T")
# Each bin's weights get noise, so a stated range has few.
_BINS = 6
_YEARS = range(1900, 2101, 2)


def features(job: ResolvedJob, table: Table, names: Iterable[str], types: Mapping[str, str]) -> Preprocessing:
    settings = _checked(job, table)
    ranges, categories = _by_column(settings.ranges), _by_column(settings.categories)
    found = {}
    for name in sorted(names):
        kind = types.get(name)
        if name in categories:
            keys = tuple(dict.fromkeys(map(_key, categories[name])))
            found[name] = Feature(name=name, is_number=False, categories=keys, means=(0.0,) * len(keys))
        elif kind == "date":
            found[name] = _dates(name, job, ranges.get(name))
        elif name in ranges:
            edges = np.linspace(*ranges[name], _BINS + 1).tolist()
            found[name] = _binned(Feature(name=name, is_number=True, decimal=job.data.decimal), edges)
        else:
            found[name] = Feature.for_any_value(name, job.data.decimal)
    return Preprocessing(features=found)


def labels(job: ResolvedJob, table: Table, column: Column, rows: np.ndarray, kind: str | None) -> Labels:
    settings, name = _checked(job, table), column_name(job.data.labels[0])
    if bounds := _by_column(settings.ranges).get(name):
        mean, deviation = sum(bounds) / 2, (bounds[1] - bounds[0]) / 4
        return Labels(is_regression=True, mean=mean, deviation=deviation, layout={"labels": ("float32", ())})
    if classes := _by_column(settings.categories).get(name):
        return Labels(classes=tuple(classes))
    fitted = targets.fit(column, rows, kind, table.class_names, job.key("data.labels"))
    if fitted.is_regression:
        raise InputError(
            f"under privacy.dp, the labels' mean cannot be taken from the rows; give the range of {column.name:.80},"
            f" as in privacy.dp.ranges: {{{column.name:.80}: [0, 100]}}"
        )
    counts = np.bincount(targets.encode(fitted, column, rows), minlength=len(fitted.classes))
    rare_classes.refuse(dict(zip(fitted.classes, counts.tolist(), strict=True)), "privacy.dp.categories")
    return fitted


def _checked(job: ResolvedJob, table: Table) -> Dp:
    settings = job.config.privacy.dp
    assert settings
    for key, stated in (("ranges", settings.ranges), ("categories", settings.categories)):
        for name in stated or ():
            if column_name(name) not in table.names:
                raise InputError(f"privacy.dp.{key} names {name:.80}, which is no column of {job.key('data.train')}")
    return settings


def _by_column(stated: Mapping[str, T] | None) -> dict[str, T]:
    return {column_name(name): value for name, value in (stated or {}).items()}


def _key(name: str) -> str:
    return category(name, numbers.parse(name.lower(), "."))


def _dates(name: str, job: ResolvedJob, years: tuple[float, float] | None) -> Feature:
    """A range is of years."""
    epoch = date(1970, 1, 1)
    edges = [float((date(year, 1, 1) - epoch).days) for year in _YEARS]
    if years:
        edges = ((np.linspace(years[0], years[1] + 1, _BINS + 1) - epoch.year) * 365.25).tolist()
    feature = Feature(name=name, is_number=True, is_date=True, date_order=job.data.date_order, first_year=1950)
    return _binned(feature, edges)


def _binned(feature: Feature, edges: Sequence[float]) -> Feature:
    """Each input is centred as if the values were spread evenly."""
    bins = len(edges) - 1
    means = tuple(1 - (step + 0.5) / bins for step in range(bins))
    return feature.model_copy(update={"edges": tuple(edges), "means": means})

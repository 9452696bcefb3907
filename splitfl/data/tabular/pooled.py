"""Owners with the same columns fit one preprocessing, from sums over all their rows.

Each makes the same calls to the pool, and so comes to the same result. No sum shows a value that few rows have: a
category is named only by an owner that has it often, and a range of numbers is split only while it holds many rows.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.data.dataset import digest
from splitfl.data.files.record import column_name
from splitfl.data.labels import Labels
from splitfl.data.tabular import fitting, preprocessing, targets
from splitfl.data.tabular.columns import Column
from splitfl.data.tabular.preprocessing import MAX_ONE_HOT, Feature, Preprocessing
from splitfl.data.tabular.table import Table
from splitfl.job.resolved import ResolvedJob

# An owner names a category that has this many of its rows. A range of numbers needs as many, over all the owners.
COMMON_ROWS = 10
_BLUR = 3
_KINDS = ("number", "date", "category")
# The ranges that are found are about this many times finer than the bins.
_RANGES_A_BIN = 4
# Unnamed categories share hashed slots, with at least this many rows in each on average.
_ROWS_A_SLOT, _FEWEST_SLOTS, _MOST_SLOTS = 2, 64, 8192
_SIGN, _KEYS_OF_TWO_DOUBLINGS = np.uint64(1 << 63), 1 << 53
# How an owner's own files write a column. The owners need not agree on that.
_LOCAL_FIELDS = {"name", "decimal", "is_percent", "negates_debits", "date_order", "first_year"}


class Pool(Protocol):
    def total(self, numbers: np.ndarray) -> np.ndarray:
        """The sum of all owners', in float64. Whole numbers add up exactly."""

    def union(self, texts: Collection[str]) -> list[str]:
        """All owners' texts, in order. It does not show whose each is."""


def features(
    job: ResolvedJob,
    table: Table,
    names: list[str],
    rows: np.ndarray,
    types: Mapping[str, str],
    pool: Pool,
    on_note: Callable[[str], None],
) -> Preprocessing:
    _check_columns(names, pool)
    names = sorted(names)
    columns = {name: table.column(name) for name in names}
    found = fitting.unfitted(job, table, _kinds(columns, rows, types, pool), rows)
    _check_per_cents(job, found, pool)
    all_rows = int(pool.total(np.array([len(rows)]))[0])
    resolution = fitting.resolution_of(job.config, found.values(), all_rows, [])
    found |= _with_edges({n: one for n, one in found.items() if one.is_number}, columns, rows, resolution.bins, pool)
    parts = {}
    for name, column in columns.items():
        if not found[name].is_number:
            found[name] = _with_categories(found[name], column, rows, resolution.embeds, pool)
            if _stands_apart(found[name].categories, _common(column, rows, found[name].as_typed), pool):
                on_note(
                    f"No other owner has {job.party.owner}'s common values of {column.name:.80}; check their spelling"
                )
        feature = found[name] = found[name].centred(pool.total(found[name].totals(column, rows)))
        has_times = feature.is_date and pool.total(np.array([fitting.has_times(feature, column, rows)]))[0] > 0
        if own := feature.parts(has_times):
            parts[name] = {key: part.centred(pool.total(part.totals(column, rows))) for key, part in own.items()}
    return Preprocessing(features=found, date_parts=parts)


def labels(job: ResolvedJob, column: Column, rows: np.ndarray, own: Labels, kind: str | None, pool: Pool) -> Labels:
    """`own` were fitted to this owner's rows. A small owner's numbers may be few enough to look like classes."""
    if not pool.total(np.array([own.is_regression]))[0]:
        classes = targets.merged(pool.union(own.classes))
        if not 2 <= len(classes) <= targets.MAX_CLASSES:
            key = job.key("data.labels")
            raise InputError(f"the owners' labels have {len(classes):,} different values; check {key}", public=True)
        agreed = own.model_copy(update={"classes": classes})
        numbers = {str(number) for number in targets.encode(agreed, column, rows).tolist()}
        if _stands_apart(list(map(str, range(len(classes)))), numbers, pool) and kind != "category":
            raise InputError(
                f"no other owner has any of {job.party.owner}'s classes ({', '.join(own.classes):.200}); spell them"
                f" as the others do, or if they do differ, give {column.name:.80} the type category",
                public=f"no other owner has any of {job.party.owner}'s classes; all must spell them alike",
            )
        return agreed
    values = column.numbers[column.codes[rows]]
    values = values[~np.isnan(values)]
    count, total = pool.total(np.array([len(values), values.sum()]))
    variance = pool.total(np.array([np.square(values - total / count).sum()]))[0] / count
    return targets.regression(total / count, math.sqrt(variance)).model_copy(update={"header": own.header})


def common_form(fitted: Preprocessing | Labels) -> str:
    """What all owners must have alike."""
    if isinstance(fitted, Labels):
        return fitted.model_dump_json(exclude={"header"})
    return repr([(name, feature.model_dump(exclude=_LOCAL_FIELDS)) for name, feature in fitted.encoded])


def as_written_here(agreed: Preprocessing, own: Preprocessing) -> Preprocessing:
    if odd := sorted(agreed.features.keys() ^ own.features.keys()):
        raise InputError(f"the owners differ on the column {odd[0]:.80}; give all the same columns", public=True)

    def local(name: str, feature: Feature) -> Feature:
        return feature.model_copy(update={field: getattr(own.features[name], field) for field in _LOCAL_FIELDS})

    return Preprocessing(
        features={name: local(name, feature) for name, feature in agreed.features.items()},
        date_parts={
            name: {key: local(name, part) for key, part in parts.items()} for name, parts in agreed.date_parts.items()
        },
    )


def _check_columns(names: list[str], pool: Pool) -> None:
    everyones = pool.union(names)
    holders = pool.total(np.array([1, *(name in names for name in everyones)]))
    for name, count in zip(everyones, holders[1:], strict=True):
        if count < holders[0]:
            raise InputError(
                f"only {count:.0f} of the {holders[0]:.0f} owners have the column {name:.80}; give all the same"
                " columns, list those in data.features, or set federation.ends: private",
                public=True,
            )


def _check_per_cents(job: ResolvedJob, features: Mapping[str, Feature], pool: Pool) -> None:
    """85% is 0.85, and an owner that writes 85 means the same."""
    owners, *counts = pool.total(np.array([1, *(feature.is_percent for feature in features.values())]))
    unchecked = set(map(column_name, job.data.unchecked or ()))
    for name, count in zip(features, counts, strict=True):
        if 0 < count < owners and name not in unchecked:
            raise InputError(
                f"only some owners write {name:.80} with a per cent sign; write it alike, or if the others have"
                " fractions, list it in data.unchecked",
                public=True,
            )


def _stands_apart(agreed: Sequence[str], own: Collection[str], pool: Pool) -> bool:
    """Whether this owner has several of the `agreed` values, and no other owner has any of those."""
    has = np.array([bool(value) and value in own for value in agreed], bool)
    holders = pool.total(has)
    return bool(1 < has.sum() < np.count_nonzero(holders) and (holders[has] == 1).all())


def _kinds(columns: Mapping[str, Column], rows: np.ndarray, types: Mapping[str, str], pool: Pool) -> dict[str, str]:
    """What most of a column's filled cells are taken for, by their owners."""
    votes = np.zeros((len(columns), len(_KINDS)))
    for own, (name, column) in zip(votes, columns.items(), strict=True):
        kind = preprocessing.kind_of(column, rows, types.get(name))
        own[_KINDS.index(kind)] = column.counts(rows)[~column.is_blank].sum()
    return {name: _KINDS[own.argmax()] for name, own in zip(columns, pool.total(votes), strict=True)}


def _common(column: Column, rows: np.ndarray, as_typed: bool) -> set[str]:
    return {key for key, count in column.counts_by_key(rows, as_typed).items() if count >= COMMON_ROWS}


def _with_categories(feature: Feature, column: Column, rows: np.ndarray, embeds: bool, pool: Pool) -> Feature:
    feature = feature.model_copy(update={"as_typed": bool(pool.total(np.array([feature.as_typed]))[0])})
    counts = column.counts_by_key(rows, feature.as_typed)
    named = pool.union(_common(column, rows, feature.as_typed))
    unnamed = counts.keys() - set(named)
    own = [len(rows), counts[""], sum(counts[key] for key in unnamed), sum(counts[key] > 1 for key in unnamed)]
    all_rows, empty, rare_rows, repeated = pool.total(np.array(own))
    slots = min(_MOST_SLOTS, int(rare_rows) // _ROWS_A_SLOT) if embeds and repeated >= _FEWEST_SLOTS else 0
    found = {
        "categories": tuple(named) if named[1:] or rare_rows else (),
        "empty": float(empty / all_rows),
        "known": float(1 - rare_rows / all_rows),
        "rare_slots": slots,
        "is_embedded": embeds and len(named) + slots > MAX_ONE_HOT,
    }
    return feature.model_copy(update=found)


def _with_edges(
    features: Mapping[str, Feature], columns: Mapping[str, Column], rows: np.ndarray, bins: int, pool: Pool
) -> dict[str, Feature]:
    keys = []
    for name, feature in features.items():
        values = feature.values(columns[name], feature.date_order)[columns[name].codes[rows]]
        keys.append(np.sort(_ordered_bits(values[~np.isnan(values)])))
    owners, all_rows, *filled = pool.total(np.array([1, len(rows), *map(len, keys)]))
    ranges = _ranges(keys, [count / (bins * _RANGES_A_BIN) for count in filled], int(owners), pool)
    found = {}
    for (name, feature), count, own in zip(features.items(), filled, ranges, strict=True):
        values, counts = np.array(own).reshape(-1, 2).T
        edges = preprocessing.quantiles(values, counts, bins)
        found[name] = feature.model_copy(update={"edges": edges, "empty": float(1 - count / all_rows)})
    return found


def _ranges(keys: list[np.ndarray], enough: list[float], owners: int, pool: Pool) -> list[list[tuple[float, float]]]:
    """For each column: a number that stands for each of its ranges, and about how many rows that has.

    A range is halved until it has no more than `enough` rows. Each owner blurs its counts, by draws that follow from
    its own rows, so that a range with one row looks like one with none.
    """
    draws = seeds.generator("blur", digest(keys))
    fewest = max(COMMON_ROWS, 2.5 * _BLUR * math.sqrt(owners))
    # A range is its column and its first key.
    crowded = [(column, 0) for column in range(len(keys))]
    found: list[list[tuple[float, float]]] = [[] for _ in keys]
    for bit in reversed(range(64)):
        size = 1 << bit
        halves = [(column, start) for column, first in crowded for start in (first, first + size)]
        own = np.array([_count(keys[column], first, first + size - 1) for column, first in halves])
        counts = pool.total(own + draws.integers(-_BLUR, _BLUR + 1, len(own))) if halves else own
        crowded = []
        for (column, first), count in zip(halves, counts, strict=True):
            if bit and count > max(2 * fewest, enough[column]):
                crowded.append((column, first))
            elif count >= fewest:
                ends = _ends(first, size)
                found[column] += [(end, count / len(ends)) for end in ends]
    return found


def _count(keys: np.ndarray, first: int, last: int) -> int:
    return int(np.searchsorted(keys, np.uint64(last), "right") - np.searchsorted(keys, np.uint64(first)))


def _ordered_bits(values: np.ndarray) -> np.ndarray:
    """Whole numbers that sort as `values` do."""
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def _ends(first: int, size: int) -> list[float]:
    """Of a range of keys. The end that is further from 0 is left out where it may be absurdly far."""
    sign = 1 if first >= int(_SIGN) else -1
    near = first - int(_SIGN) if sign > 0 else int(_SIGN) - first - size
    ends = np.array([near, near + size] if 1 < size <= _KEYS_OF_TWO_DOUBLINGS else [near], np.uint64).view(np.float64)
    return [sign * end if end > 1e-30 else 0.0 for end in ends.tolist() if math.isfinite(end)]

"""Reads a `datasets.Dataset`, a pandas DataFrame or a list of dicts, a record at a time.

Neither library is imported here: whoever has such an object has imported its library already.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files.record import column_name


class Records(NamedTuple):
    # The key or the argument that they were given as.
    key: str
    rows: Iterable[Mapping[Any, Any]]
    # By column: the names of its classes. None for a list, whose records need not have the same columns.
    classes: dict[str, list[str]] | None = None


def are_records(value: object) -> bool:
    """Also true of the kinds of dataset that `read` refuses with a remedy."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and not are_records(value[0])
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return _is_a(value, "pandas", "DataFrame") or any(_is_a(value, "datasets", kind) for kind in kinds)


def listed(value: Any) -> list[Any]:
    """A list of dicts is one dataset."""
    is_several = isinstance(value, list | tuple) and not are_records(value)
    return list(value) if is_several else [value]


def read(value: Any, key: str) -> Records:
    if isinstance(value, list | tuple):
        for number, row in enumerate(value, 1):
            if not isinstance(row, Mapping):
                raise InputError(f"{key}, record {number} is a {type(row).__name__}; make every record a dict")
        return Records(key, value)
    if isinstance(value, Mapping):
        raise InputError(f"{key} has the splits {', '.join(map(str, value)):.200}; give one, as in dataset['train']")
    if _is_a(value, "datasets", "IterableDataset"):
        raise InputError(f"{key} is a stream, which may never end; give a part of it, as in list(dataset.take(10_000))")
    if not len(value):
        raise InputError(f"{key} is empty; give it at least one record")
    return _of_frame(value, key) if _is_a(value, "pandas", "DataFrame") else _of_dataset(value, key)


def _is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def _of_frame(frame: Any, key: str) -> Records:
    """An index that has a name is a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{key} has the column {twice!s:.80} twice; rename one of them")

    def rows() -> Iterator[dict[Any, Any]]:
        columns = list(frame.columns)
        for cells in frame.itertuples(index=False, name=None):
            yield dict(zip(columns, map(_frame_cell, cells), strict=True))

    return Records(key, rows(), {})


def _frame_cell(cell: Any) -> Any:
    """A list that has come through Arrow is an array, and its objects have nulls for the keys of all the others."""
    return _without_nulls(cell) if isinstance(cell, np.ndarray) else cell


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(map(_without_nulls, value))
    return value


def _of_dataset(dataset: Any, key: str) -> Records:
    """With its transform, if it has one. A format such as torch's chooses the columns, and changes no value."""
    chosen = dataset.format
    if chosen["type"] != "custom":
        dataset = dataset.with_format(None)
        if not chosen["output_all_columns"]:
            dataset = dataset.select_columns(chosen["columns"])
        for name, feature in dataset.features.items():
            if _is_a(feature, "datasets", "Image"):  # An image's file is copied as it is.
                dataset = dataset.cast_column(name, type(feature)(decode=False))
    features = dataset.features
    rows = ({name: _as_written(cell, features.get(name)) for name, cell in row.items()} for row in dataset)
    classes = {column_name(name): _class_names(feature) for name, feature in features.items()}
    return Records(key, rows, {name: names for name, names in classes.items() if names})


def _as_written(value: Any, feature: Any) -> Any:
    """Arrow gives every object the keys that any other in its column has. A `Json` feature is kept as it was."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: _as_written(inner, feature.get(name)) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_as_written(inner, _element(feature)) for inner in value]
    return value


def _element(feature: Any) -> Any:
    """The feature of a list's elements, or None."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)


def _class_names(feature: Any) -> list[str]:
    if _is_a(feature, "datasets", "ClassLabel"):
        return [str(name).strip() for name in feature.names]
    return [] if feature is None else _class_names(_element(feature))

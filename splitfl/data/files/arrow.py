"""Parquet and Arrow files."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.data.files.record import Record, column_name
from splitfl.data.files.unpacking import OnProgress

_BATCH_ROWS = 256


def records(path: Path, is_used: Callable[[str], bool], on_progress: OnProgress | None) -> Iterator[Record]:
    """A column that is not used is there without its values."""
    numbers = itertools.count(1)
    try:
        for batch in map(_in_microseconds, batches(path, on_progress)):
            empty = dict.fromkeys(batch.schema.names)
            used = [index for index, name in enumerate(batch.schema.names) if is_used(column_name(name))]
            for row in batch.select(used).to_pylist() or [{}] * len(batch):
                yield Record(empty | _without_nulls(row), "record", next(numbers))
    except UnicodeDecodeError:
        raise InputError(f"{path} holds text that is not UTF-8") from None


def class_names(path: Path) -> dict[str, list[str]]:
    """Those of each column that `datasets` wrote as a ClassLabel, or as a list of them."""
    first = next(batches(path, None), None)
    stated = (first.schema.metadata or {}).get(b"huggingface") if first is not None else None
    if not stated:
        return {}
    try:
        features = json.loads(stated)["info"].get("features") or {}
        found = {column_name(column): _names_in(feature) for column, feature in features.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} describes its columns otherwise than the datasets library does") from None
    return {column: names for column, names in found.items() if names}


def _names_in(feature: Any) -> list[str]:
    if isinstance(feature, list):
        return _names_in(feature[0])
    if "feature" in feature:
        return _names_in(feature["feature"])
    return [str(name).strip() for name in feature["names"]] if feature.get("_type") == "ClassLabel" else []


def batches(path: Path, on_progress: OnProgress | None) -> Iterator[Any]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow; run: pip install 'splitfl[parquet]'") from None
    try:
        with pa.OSFile(str(path)) as file:
            if path.suffix.lower() == ".parquet":
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                done = 0
                for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
                    done += len(batch)
                    if on_progress:
                        on_progress(file.size() * done // parquet.metadata.num_rows)
                    yield batch
                return
            is_feather = file.read(6) == b"ARROW1"
            file.seek(0)
            reader = pa.ipc.open_file(file) if is_feather else pa.ipc.open_stream(file)
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader:
                if on_progress:
                    on_progress(file.tell())
                yield batch
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _in_microseconds(batch: Any) -> Any:
    """Python's times hold no more."""
    import pyarrow as pa

    for index, field in enumerate(batch.schema):
        if pa.types.is_timestamp(field.type) and field.type.unit == "ns":
            batch = batch.set_column(
                index, field.name, batch[index].cast(pa.timestamp("us", field.type.tz), safe=False)
            )
    return batch


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys that any other in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value

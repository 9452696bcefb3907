"""Writes records as the files that every reader takes: JSON Lines with their images, or arrays for a custom model."""

import datetime
import hashlib
import io
import json
import math
import os
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from splitfl.api.records import Records, are_records, read
from splitfl.core import files
from splitfl.core.errors import InputError, write_error
from splitfl.data.files import copies

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_PLAIN = (str, int, type(None))
_WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, uuid.UUID)


def as_path(data: Any, key: str, parent: Path, as_arrays: bool) -> str:
    """A path stays as it is, and records are copied into `parent`."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if not are_records(data):
        raise InputError(f"{key} takes a path, a Dataset, a DataFrame or a list of dicts, not {type(data).__name__}")
    return str(_write(read(data, key), parent, as_arrays))


def held_in(parent: Path) -> list[Path]:
    """The copies' folders."""
    return sorted((parent.absolute() / copies.FOLDER).glob("[!.]*"))


def _write(records: Records, parent: Path, as_arrays: bool) -> Path:
    """Returns the file to read. A copy that `parent` has already is left as it is, so its cached tokens stay valid."""
    home = parent.absolute() / copies.FOLDER
    files.make_folder(parent)
    files.make_folder(home, 0o700)
    name = records.key.rpartition(".")[2] + (".npz" if as_arrays else ".jsonl")
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as scratch:
            draft = Path(scratch, "copy")
            draft.mkdir()
            if as_arrays:
                _write_arrays(records, draft / name)
            else:
                _write_lines(records, draft / name)
            folder = home / _digest(draft)
            if not folder.exists():
                for path in (*draft.iterdir(), draft):
                    files.sync(path)
                draft.rename(folder)
                files.sync(home)
    except OSError as error:
        raise write_error(f"the records of {records.key} to {home}", error) from None
    return folder / name


def _digest(folder: Path) -> str:
    listing = [(path.name, files.sha256(path)) for path in sorted(folder.iterdir())]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]


def _write_lines(records: Records, path: Path) -> None:
    """In ASCII, which reads the same under any `data.encoding` that the job has for its other files."""
    with path.open("w", encoding="ascii") as file:
        for number, row in enumerate(records.rows, 1):
            line = {}
            for name, cell in row.items():
                try:
                    line[str(name)] = _as_json(cell, path.parent)
                except TypeError as error:
                    raise InputError(
                        f"{records.key}, record {number}: {name!s:.80} holds a {error}; make it text, or remove it"
                    ) from None
            file.write(json.dumps(line) + "\n")
    if records.classes is not None:
        path.with_name(copies.CLASSES).write_text(json.dumps(records.classes))


def _as_json(value: Any, folder: Path) -> Any:
    """As a Parquet file's cell is read. An image is written to `folder`, and its file's name takes its place."""
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        if value.keys() == {"bytes", "path"}:  # An image of `datasets`.
            return _image_file(value["bytes"], folder) if value["bytes"] else str(Path(value["path"]).absolute())
        return {str(name): _as_json(inner, folder) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(inner, folder) for inner in value]
    if isinstance(value, Image.Image):
        return _image_file(_encoded(value), folder)
    return _as_json(_simpler(value), folder)


def _simpler(value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if pandas and isinstance(value, pandas.Timestamp):
        return value.to_pydatetime(warn=False)
    if pandas and isinstance(value, pandas.Interval | pandas.Period):
        return str(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "Mm":
        # In nanoseconds, they would come out as plain numbers.
        return value.astype(f"{value.dtype.kind}8[us]").tolist()
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    if hasattr(value, "tolist") and not isinstance(value, np.complexfloating):  # NumPy's values, and tensors.
        return value.tolist()
    raise TypeError(type(value).__name__)


def _encoded(image: Image.Image) -> bytes:
    """Without loss, and with its orientation."""
    file = io.BytesIO()
    image.save(file, "PNG" if image.mode in _PNG_MODES else "TIFF", exif=image.getexif())
    return file.getvalue()


def _image_file(data: bytes, folder: Path) -> str:
    name = hashlib.sha256(data).hexdigest()[:32]
    (folder / name).write_bytes(data)
    return name


def _write_arrays(records: Records, path: Path) -> None:
    rows = list(records.rows)
    for number, row in enumerate(rows, 1):
        if row.keys() != rows[0].keys():
            raise InputError(f"{records.key}, record {number} has other keys than the first; make them alike")
    with zipfile.ZipFile(path, "w") as archive:
        for name in rows[0]:
            try:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, np.stack([np.asarray(row[name]) for row in rows]), allow_pickle=False)
            except ValueError:
                raise InputError(
                    f"{records.key}: a model of your own reads arrays; give {name!s:.80} numbers of one shape in every"
                    " record, or remove it"
                ) from None

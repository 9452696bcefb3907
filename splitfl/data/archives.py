"""The arrays of a .npz file, each with a row for each example."""

import hashlib
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import Tensors
from splitfl.data.files.unpacking import NUMPY_HEADER

IDS = "ids"
MAX_BYTES = 16 << 30


class Archive(NamedTuple):
    # Of all its arrays but the ids.
    names: list[str]
    # Those that were asked for.
    arrays: Tensors
    ids: list[str] | None


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read(path: Path, choose: Callable[[list[str]], Iterable[str]]) -> Archive:
    """`choose` takes the names of its arrays, and gives those to load."""
    try:
        with NUMPY_HEADER, np.lib.npyio.NpzFile(cast(Any, path)) as archive:
            if sum(entry.file_size for entry in archive.zip.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
            names = sorted(set(archive) - {IDS})
            arrays = {name: np.atleast_1d(archive[name]) for name in choose(names)}
            given = [str(id_) for id_ in archive[IDS].reshape(-1)] if IDS in archive else None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a .npz file of plain arrays: {error}") from None
    return Archive(names, arrays, given)


def checked(path: Path, arrays: Tensors, rows: int) -> Tensors:
    """As a model takes them: floating-point numbers have 32 bits."""
    found, remedy = {}, f'every array but "{IDS}" goes to the model, so remove any that should not'
    for name, array in arrays.items():
        if not name.isidentifier() or array.dtype.kind not in "fiub":
            raise InputError(f"{path}: {name} should be numbers under a Python name; {remedy}")
        if len(array) != rows:
            counts = ", ".join(f"{other} has {len(one):,}" for other, one in arrays.items())
            raise InputError(f"{path}: its arrays should be alike, with {rows} rows, but {counts:.400}; {remedy}")
        with np.errstate(over="ignore"):
            found[name] = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        if not np.isfinite(found[name]).all():
            raise InputError(f"{path}: {name} holds a value that is not finite")
    return found


def form_of(array: Any) -> str:
    """The type and the shape of one row."""
    return f"{array.dtype.name} {list(array.shape[1:])}"


def row_digests(arrays: Tensors) -> list[bytes]:
    """Rows with equal values have equal ones, however wide their integers are."""
    flat = [array.reshape(len(array), math.prod(array.shape[1:])) for _, array in sorted(arrays.items())]
    digests = []
    for parts in zip(*flat, strict=True):
        found = hashlib.blake2b(digest_size=16)
        for part in parts:
            found.update(part.astype(np.float32 if part.dtype.kind == "f" else np.int64))
        digests.append(found.digest())
    return digests

"""Frozen weights as files that any number of processes map, so that a machine holds each of them once."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from splitfl.core import files
from splitfl.core.tensors import Lazy, TensorType
from splitfl.runs.checkpoints.store import writing


def mapped(weights: Lazy, folder: Path, dtype_of: Callable[[TensorType], str]) -> Lazy:
    """Each in the type that the stage holds it in. A file is named for its content, so no job can change another's."""

    def read(name: str) -> np.ndarray:
        dtype, shape = layout[name]
        data = np.ascontiguousarray(weights[name], dtype).reshape(-1).view(np.uint8)
        path = folder / (digest := hashlib.sha256(data.data).hexdigest())
        if not (path.exists() and files.sha256(path) == digest):
            _publish(path, data)
        # A write would go to a private copy of its page.
        return np.memmap(path, dtype, "c", shape=shape)

    layout = {name: TensorType(dtype_of(kind), kind.shape) for name, kind in weights.layout.items()}
    return Lazy(layout, read)


def _publish(path: Path, data: np.ndarray) -> None:
    """Of two processes that write it at once, the first wins, and both map that one."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".draft") as draft:
            draft.write(data.data)
            draft.flush()
            if path.exists() and files.sha256(path) != path.name:
                path.unlink(missing_ok=True)
            try:
                os.link(draft.name, path)
            except FileExistsError:
                return

"""safetensors files, read and written a tensor at a time."""

import hashlib
import json
from pathlib import Path

import numpy as np
from safetensors import safe_open

from splitfl.core.tensors import Lazy, TensorType

_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL"}
_CODES |= {f"{kind}int{bits}": f"{code}{bits}" for kind, code in (("", "I"), ("u", "U")) for bits in (8, 16, 32, 64)}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def write_tensors(path: Path, tensors: Lazy) -> str:
    """Returns the file's SHA-256. The library's own writer needs all the tensors in memory at once."""
    # The widest types go first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-np.dtype(tensors.layout[name].dtype).itemsize, name))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape = tensors.layout[name]
        start, end = end, end + tensors.layout[name].size
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    digest = hashlib.sha256()
    with path.open("wb") as file:

        def write(data: bytes | memoryview) -> None:
            digest.update(data)
            file.write(data)

        write(len(header).to_bytes(8, "little") + header)
        for name in names:
            write(np.ascontiguousarray(tensors[name], tensors.layout[name].dtype).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def read_tensors(path: Path) -> Lazy:
    def read(name: str) -> np.ndarray:
        # Mapped anew for each tensor: the pages of one long-lived map would pile up in the process.
        with safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    with safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        codes = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    return Lazy({name: TensorType(_DTYPES.get(code, code), shape) for name, (code, shape) in codes.items()}, read)

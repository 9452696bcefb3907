"""safetensors files, read and written a tensor at a time."""

import hashlib
import io
import json
from pathlib import Path
from typing import cast

import numpy as np
from safetensors import SafetensorError, safe_open

from splitfl.core import vault
from splitfl.core.tensors import Lazy, TensorType

_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL"}
_CODES |= {f"{kind}int{bits}": f"{code}{bits}" for kind, code in (("", "I"), ("u", "U")) for bits in (8, 16, 32, 64)}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000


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
    with vault.create(path) as file:

        def write(data: bytes | memoryview) -> None:
            digest.update(data)
            file.write(data)

        write(len(header).to_bytes(8, "little") + header)
        for name in names:
            array, dtype = tensors[name], tensors.layout[name].dtype
            # By its name, NumPy may find MindSpore's bfloat16, to which it cannot cast.
            array = np.ascontiguousarray(array, None if array.dtype.name == dtype else dtype)
            write(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def read_tensors(path: Path) -> Lazy:
    if vault.holding(path):
        return _read_sealed(path)

    def read(name: str) -> np.ndarray:
        # Mapped anew for each tensor: the pages of one long-lived map would pile up in the process.
        with safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    with safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        codes = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    return Lazy({name: TensorType(_DTYPES.get(code, code), shape) for name, (code, shape) in codes.items()}, read)


def _read_sealed(path: Path) -> Lazy:
    """The library maps a file, so it cannot read one that is decrypted as it is read."""

    def read(name: str) -> np.ndarray:
        start, end = entries[name]["data_offsets"]
        data = np.empty(end - start, np.uint8)
        with vault.open_to_read(path) as file:
            file.seek(8 + header_bytes + start)
            if cast(io.BufferedReader, file).readinto(data.data) != data.size:
                raise SafetensorError(f"{name} ends after its file")
        return data.view(layout[name].dtype).reshape(layout[name].shape)

    with vault.open_to_read(path) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = file.read(min(header_bytes, _MAX_HEADER_BYTES))
    try:
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        codes = {name: (entries[name]["dtype"], tuple(entries[name]["shape"])) for name in sorted(entries)}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SafetensorError("its header is damaged") from None
    layout = {name: TensorType(_DTYPES.get(code, code), shape) for name, (code, shape) in codes.items()}
    return Lazy(layout, read)

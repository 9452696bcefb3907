"""Tensors as a header and chunks, so that their size is no limit."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from splitfl.errors import ProtocolError
from splitfl.tensors import Layout, Tensors, TensorType
from splitfl.wire import splitfl_pb2 as pb
from splitfl.wire.frames import CHUNK_BYTES


def header(tensors: Tensors, scale: float) -> pb.Tensors:
    return pb.Tensors(
        tensors=[pb.TensorHeader(name=name, dtype=a.dtype.name, shape=a.shape) for name, a in tensors.items()],
        scale=scale,
    )


def split(tensors: Tensors) -> Iterator[bytes]:
    for array in tensors.values():
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, data.size, CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES].tobytes()


def assemble(head: pb.Tensors, expected: Layout, next_chunk: Callable[[], bytes], peer: str) -> Tensors:
    """Nothing is allocated unless the header announces exactly the tensors that the receiver expects."""
    if not (math.isfinite(head.scale) and head.scale >= 1):
        raise ProtocolError(peer, f"tensors with the scale {head.scale}")
    announced = {entry.name: TensorType(entry.dtype, tuple(entry.shape)) for entry in head.tensors}
    if len(head.tensors) != len(expected) or announced != expected:
        raise ProtocolError(peer, f"tensors {_describe(announced):.200} in place of {_describe(expected)}")
    return {name: _fill(np.empty(shape, dtype), next_chunk, peer) for name, (dtype, shape) in announced.items()}


def _fill(array: np.ndarray, next_chunk: Callable[[], bytes], peer: str) -> np.ndarray:
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, data.size, CHUNK_BYTES):
        target = data[start : start + CHUNK_BYTES]
        chunk = next_chunk()
        if len(chunk) != target.size:
            raise ProtocolError(peer, f"a chunk of {len(chunk):,} bytes in place of {target.size:,}")
        target[:] = np.frombuffer(chunk, np.uint8)
    return array


def _describe(layout: Layout) -> str:
    return ", ".join(f"{name}: {dtype}{list(shape)}" for name, (dtype, shape) in layout.items()) or "(none)"

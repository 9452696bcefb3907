"""Tensors as a header and chunks, so that their size is no limit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import Layout, Tensors, TensorType
from splitfl.transport.wire import codecs
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.codecs import RAW
from splitfl.transport.wire.frames import CHUNK_BYTES, Chunk

MAX_TENSORS, MAX_RANK = 64, 8
_PLAIN_DTYPES = {"bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))}
_PLAIN_DTYPES |= {"float16", "float32", "float64"}


class Coding(NamedTuple):
    """The codec that the job sets for a message."""

    name: str = RAW
    gradients: bool = False
    # The receiver's stage decodes it, so it is delivered as `Coded`.
    on_device: bool = False

    def suits(self, kind: TensorType) -> bool:
        return self.name != RAW and kind.dtype == "float32" and len(kind.shape) > 1 and 0 not in kind.shape

    @property
    def varies(self) -> bool:
        """Whether its bytes depend on the values."""
        return self.name.startswith(codecs.ENTROPY)

    def usual_bytes(self, kind: TensorType) -> int:
        sizes = [part.size for part in (self.codec.parts(*kind.shape) if self.suits(kind) else [kind])]
        if self.varies and self.suits(kind):
            sizes[-1] = round(math.prod(kind.shape) * float(self.name.removeprefix(codecs.ENTROPY)) / 8)
        return sum(sizes)

    @property
    def codec(self) -> codecs.Codec:
        return codecs.named(self.name, self.gradients)


@dataclass(frozen=True)
class Coded:
    """In place of an FP32 tensor that has arrived: its code. Only finite tensors are sent so."""

    codec: codecs.Codec
    parts: list[np.ndarray]
    shape: tuple[int, ...]
    factor: float = 1.0
    dtype = np.dtype(np.float32)

    def __mul__(self, factor: float) -> "Coded":
        return replace(self, factor=self.factor * float(factor))

    def decoded(self, arrays: codecs.Arrays) -> codecs.Array:
        parts = [arrays.from_host(part) for part in self.parts]
        with np.errstate(all="ignore"):
            values = self.codec.decode(parts, *codecs.matrix_shape(self.shape), arrays).reshape(self.shape)
        return values if self.factor == 1 else values * self.factor


@dataclass(frozen=True)
class Pending:
    """In place of a tensor that is to be sent, while a device is still computing it, encoding it and copying it."""

    dtype: np.dtype
    shape: tuple[int, ...]
    # Waits for it. Gives what its codec's `encode` gave, or else the array.
    result: Callable[[], list[np.ndarray] | np.ndarray]


class Packed(NamedTuple):
    header: pb.Tensors
    # For each tensor, the arrays that stand for it.
    parts: list[list[np.ndarray]]

    def chunks(self) -> Iterator[Chunk]:
        """Each tensor's parts run on from one another, and are cut every `CHUNK_BYTES`."""
        for parts in self.parts:
            flat = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]
            data = flat[0] if len(flat) == 1 else np.concatenate(flat)
            for start in range(0, data.size, CHUNK_BYTES):
                yield data[start : start + CHUNK_BYTES].data


def wait_for(tensors: dict[str, Any]) -> None:
    for tensor in tensors.values():
        if isinstance(tensor, Pending):
            tensor.result()


def pack(tensors: dict[str, Any], scale: float, coding: Coding) -> Packed:
    """Of arrays, or of tensors that are `Pending`."""
    packed = Packed(pb.Tensors(scale=scale), [])
    for name, tensor in tensors.items():
        encoded = tensor.result() if isinstance(tensor, Pending) else _encoded(tensor, coding)
        coded = isinstance(encoded, list)
        entry = packed.header.tensors.add(name=name, dtype=tensor.dtype.name, shape=tensor.shape, coded=coded)
        packed.parts.append(coding.codec.compress(encoded) if isinstance(encoded, list) else [encoded])
        if coded and coding.varies:
            entry.code_bytes = packed.parts[-1][-1].size
    return packed


def _encoded(array: np.ndarray, coding: Coding) -> list[np.ndarray] | np.ndarray:
    """A tensor that is not finite goes raw, so that it arrives as it is."""
    if coding.suits(TensorType(array.dtype.name, array.shape)) and np.isfinite(array).all():
        return coding.codec.encode(array.reshape(codecs.matrix_shape(array.shape)), codecs.HOST)
    return array


def assemble(head: pb.Tensors, expected: Layout, coding: Coding, next_chunk: Callable[[], Chunk], peer: str) -> Packed:
    """Nothing is allocated unless the header announces exactly the tensors that the receiver expects."""
    if not (math.isfinite(head.scale) and head.scale >= 1):
        raise ProtocolError(peer, f"tensors with the scale {head.scale}")
    if len(head.tensors) != len(expected) or announced(head) != expected:
        raise ProtocolError(peer, f"tensors {describe(announced(head)):.200} in place of {describe(expected)}")
    packed = Packed(head, [])
    for entry in head.tensors:
        kind = expected[entry.name]
        if entry.coded and not coding.suits(kind):
            raise ProtocolError(peer, f"{entry.name} in a codec, in place of raw")
        kinds = coding.codec.parts(*codecs.matrix_shape(kind.shape)) if entry.coded else [kind]
        if entry.coded and coding.varies:
            if entry.code_bytes > kinds[-1].size:
                raise ProtocolError(peer, f"{entry.name} in a code that is longer than any of its shape")
            kinds[-1] = TensorType("uint8", (entry.code_bytes,))
        sizes = [part.size for part in kinds]
        pieces = np.split(_fill(sum(sizes), next_chunk, peer), np.cumsum(sizes[:-1], dtype=int))
        packed.parts.append(
            [piece.view(dtype).reshape(shape) for piece, (dtype, shape) in zip(pieces, kinds, strict=True)]
        )
    return packed


def within(head: pb.Tensors, limit: int, peer: str, names: Callable[[str], bool] = str.isidentifier) -> Layout:
    """What the header announces, if that is a few plain tensors of at most `limit` bytes in all."""
    layout = announced(head)
    plain = all(
        names(name) and dtype in _PLAIN_DTYPES and len(shape) <= MAX_RANK for name, (dtype, shape) in layout.items()
    )
    if not plain or len(layout) > MAX_TENSORS:
        raise ProtocolError(peer, f"tensors {describe(layout):.200}, which a cut cannot carry")
    # An empty tensor's other dimensions count too: NumPy refuses those that are absurd.
    size = sum(TensorType(dtype, tuple(max(1, n) for n in shape)).size for dtype, shape in layout.values())
    if size > limit:
        raise ProtocolError(peer, f"tensors of {size:,} bytes; the limit is {limit:,} (max_cut_bytes)")
    return layout


def unpack(packed: Packed, coding: Coding, peer: str = "peer") -> Tensors:
    def decoded(parts: list[np.ndarray], shape: tuple[int, ...]) -> Any:
        try:
            coded = Coded(coding.codec, coding.codec.expand(parts, *codecs.matrix_shape(shape)), shape)
        except ValueError:
            raise ProtocolError(peer, "a code that is not one of its tensor's shape") from None
        return coded if coding.on_device else coded.decoded(codecs.HOST)

    return {
        entry.name: decoded(parts, tuple(entry.shape)) if entry.coded else parts[0]
        for entry, parts in zip(packed.header.tensors, packed.parts, strict=True)
    }


def as_received(tensors: Tensors, coding: Coding) -> Tensors:
    return unpack(pack(tensors, 1.0, coding), coding)


def announced(head: pb.Tensors) -> Layout:
    return {entry.name: TensorType(entry.dtype, tuple(entry.shape)) for entry in head.tensors}


def describe(layout: Layout) -> str:
    return ", ".join(f"{name}: {dtype}{list(shape)}" for name, (dtype, shape) in layout.items()) or "(none)"


def _fill(size: int, next_chunk: Callable[[], Chunk], peer: str) -> np.ndarray:
    data = np.empty(size, np.uint8)
    for start in range(0, size, CHUNK_BYTES):
        target = data[start : start + CHUNK_BYTES]
        chunk = next_chunk()
        if len(chunk) != target.size:
            raise ProtocolError(peer, f"a chunk of {len(chunk):,} bytes in place of {target.size:,}")
        target[:] = np.frombuffer(chunk, np.uint8)
    return data

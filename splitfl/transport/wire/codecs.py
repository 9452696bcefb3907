"""Lossy forms of a finite FP32 matrix with a row for each token. Each rounds to the nearest, so a replay is exact."""

import functools
import math
import zlib
from typing import Protocol

import numpy as np

from splitfl.core import seeds
from splitfl.core.tensors import BFLOAT16, TensorType

RAW, ENTROPY = "raw", "entropy:"
_BLOCK = 64
# With fewer tokens than this, a channel's centre and spread cost more than they save.
_MIN_TOKENS = 32
_SAMPLE = 128
# Too few to fit a step to, or to be worth it.
_FEW_VALUES = 1024
# Of the largest value. A token that is smaller still is sent as zeros.
_SMALLEST = np.float32(1e-18)


class Codec(Protocol):
    def parts(self, rows: int, width: int) -> list[TensorType]:
        """What `encode` gives. It follows from the shape, so a receiver knows what to allocate.

        An entropy code's last part is usually shorter, and the tensor's header says by how much.
        """

    def encode(self, matrix: np.ndarray) -> list[np.ndarray]: ...

    def decode(self, parts: list[np.ndarray], rows: int, width: int) -> np.ndarray: ...


class Half:
    """A 16-bit float, after a power of two has brought each row's largest value to just under 2**15."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def parts(self, rows: int, width: int) -> list[TensorType]:
        return [TensorType("int16", (rows, 1)), TensorType(self._dtype, (rows, width))]

    def encode(self, matrix: np.ndarray) -> list[np.ndarray]:
        exponents = np.frexp(np.abs(matrix).max(1, keepdims=True))[1] - 15
        return [exponents.astype(np.int16), _shifted(matrix, -exponents).astype(self._dtype)]

    def decode(self, parts: list[np.ndarray], rows: int, width: int) -> np.ndarray:
        return _shifted(parts[1].astype(np.float32), parts[0])


class Blocks:
    """Each 64 values have their own step, after a rotation has spread any outlier over all of them.

    If `centred`, each channel first loses its median and its spread: a transformer's channels differ a hundredfold.
    """

    def __init__(self, bits: int, centred: bool) -> None:
        self._bits, self._centred = bits, centred
        self._half = 2 ** (bits - 1)

    def parts(self, rows: int, width: int) -> list[TensorType]:
        blocks = -(-rows * width // _BLOCK)
        return [
            TensorType("int16", (1,)),
            TensorType("bfloat16", (2 * self._centres(rows), width)),
            TensorType("bfloat16", (blocks, 1)),
            TensorType("uint8", (blocks * _BLOCK * self._bits // 8,)),
        ]

    def encode(self, matrix: np.ndarray) -> list[np.ndarray]:
        exponent, channels, matrix = _normalised(matrix, self._centres(len(matrix)), 0.75)
        blocks = _rotated(matrix)
        steps = (np.abs(blocks).max(1, keepdims=True) / self._half).astype(BFLOAT16)
        blocks /= np.maximum(steps.astype(np.float32), np.finfo(np.float32).tiny)
        blocks += self._half
        codes = np.clip(blocks, 0, 2 * self._half - 1, out=blocks).astype(np.uint8)
        return [exponent, channels, steps, _pack(codes.reshape(-1), self._bits)]

    def decode(self, parts: list[np.ndarray], rows: int, width: int) -> np.ndarray:
        exponent, channels, steps, packed = parts
        blocks = _unpack(packed, self._bits, len(steps) * _BLOCK).reshape(-1, _BLOCK) - np.float32(self._half - 0.5)
        blocks *= steps.astype(np.float32)
        return _restored(exponent, channels, _turned_back(blocks, rows, width))

    def _centres(self, rows: int) -> bool:
        return self._centred and rows >= _MIN_TOKENS


class Entropy:
    """Even steps after the same rotation, and then a Huffman code, so that a token takes the bits that it needs.

    The step is chosen to give `bits` a value. An activation's follows its token's size, since a norm comes next. A
    gradient's follows it only in part, so that the tokens which matter least take the fewest bits.
    """

    def __init__(self, bits: float, gradients: bool) -> None:
        self._bits, self._gradients = bits, gradients

    def parts(self, rows: int, width: int) -> list[TensorType]:
        codes = -(-rows * width // _BLOCK) * _BLOCK
        return [
            TensorType("int16", (1,)),
            TensorType("bfloat16", (2 * self._centres(rows), width)),
            TensorType("bfloat16", (rows, 1)),
            # zlib stores what it cannot shrink, with a few bytes for each block.
            TensorType("uint8", (64 + codes + codes // 128,)),
        ]

    def encode(self, matrix: np.ndarray) -> list[np.ndarray]:
        # Wide channels often matter most, so they are narrowed less than where a block's largest value sets its step.
        exponent, channels, matrix = _normalised(matrix, self._centres(len(matrix)), 0.4)
        sizes = np.sqrt(np.einsum("ij,ij->i", matrix, matrix) / matrix.shape[1])[:, None]
        if self._gradients:
            sizes = np.maximum(np.sqrt(sizes * sizes.mean()), sizes / 4)
        sizes = np.maximum(sizes, _SMALLEST)
        blocks = _rotated(matrix / sizes)
        steps = (sizes * (step := self._step(blocks))).astype(BFLOAT16)
        blocks = np.rint(blocks / step, out=blocks)
        codes = np.clip(blocks, -127, 127, out=blocks).astype(np.int8)
        # No search for repeats: there are none, and a chance one costs more than it saves.
        coder = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_HUFFMAN_ONLY)
        data = coder.compress(codes.tobytes()) + coder.flush()
        return [exponent, channels, steps, np.frombuffer(data, np.uint8)]

    def decode(self, parts: list[np.ndarray], rows: int, width: int) -> np.ndarray:
        """Raises `ValueError` if the code is not one of that shape."""
        exponent, channels, steps, data = parts
        try:
            count = -(-rows * width // _BLOCK) * _BLOCK
            codes = np.frombuffer(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data.tobytes(), count), np.int8)
        except zlib.error as error:
            raise ValueError(error) from None
        matrix = _turned_back(codes.reshape(count // _BLOCK, _BLOCK).astype(np.float32), rows, width)
        matrix *= steps.astype(np.float32)
        return _restored(exponent, channels, matrix)

    def _centres(self, rows: int) -> bool:
        return not self._gradients and rows >= _MIN_TOKENS

    def _step(self, blocks: np.ndarray) -> np.float32:
        """Halving it adds one bit, so a few tries on a sample find it."""
        if blocks.size < _FEW_VALUES:
            return np.float32(1 / 12)
        sample, step = blocks[:: max(1, len(blocks) // 256) | 1].ravel(), 4.13 * 2**-self._bits
        for _ in range(3):
            counts = np.bincount(np.clip(np.rint(sample / step), -127, 127).astype(np.int32) + 127)
            shares = counts[counts > 0] / len(sample)
            step *= 2 ** np.clip(-(shares * np.log2(shares)).sum() - self._bits, -0.5, 1)
        return np.float32(step)


class MinMax:
    """Upstream's: one range for the whole tensor."""

    def __init__(self, bits: int) -> None:
        self._bits = bits

    def parts(self, rows: int, width: int) -> list[TensorType]:
        return [TensorType("float32", (2,)), TensorType("uint8", (-(-rows * width * self._bits // 8),))]

    def encode(self, matrix: np.ndarray) -> list[np.ndarray]:
        ends = np.array([matrix.min(), matrix.max()])
        codes = np.rint((matrix.astype(np.float64) - float(ends[0])) / (self._step(ends) or 1))
        return [ends, _pack(codes.astype(np.uint8).reshape(-1), self._bits)]

    def decode(self, parts: list[np.ndarray], rows: int, width: int) -> np.ndarray:
        levels = (float(parts[0][0]) + np.arange(2**self._bits) * self._step(parts[0])).astype(np.float32)
        return levels[_unpack(parts[1], self._bits, rows * width)].reshape(rows, width)

    def _step(self, ends: np.ndarray) -> float:
        return (float(ends[1]) - float(ends[0])) / (2**self._bits - 1)


@functools.cache
def named(name: str, gradients: bool) -> Codec:
    """A gradient's channels have no centre, and its rows of zeros should stay zeros."""
    if name in ("fp16", "bf16"):
        return Half("float16" if name == "fp16" else "bfloat16")
    if name in ("q8", "q4"):
        return Blocks(int(name[1]), centred=name == "q4" and not gradients)
    if name.startswith(ENTROPY):
        return Entropy(float(name.removeprefix(ENTROPY)), gradients)
    return MinMax(int(name.removeprefix("min_max:")))


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The last axis is the channels. One that is too short for that is joined with those before it."""
    first = next((axis for axis in range(len(shape) - 1, 0, -1) if math.prod(shape[axis:]) >= _BLOCK // 2), 1)
    return math.prod(shape[:first]), math.prod(shape[first:])


def _normalised(matrix: np.ndarray, centred: bool, power: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The power of two that it is divided by, each channel's centre and spread if it is `centred`, and what is left."""
    exponent = np.frexp([max(matrix.max(), -matrix.min())])[1]
    matrix, channels = _shifted(matrix, -exponent), np.empty((0, matrix.shape[1]), BFLOAT16)
    if centred:
        channels = _channels(matrix, power)
        matrix -= channels[0].astype(np.float32)
        matrix /= channels[1].astype(np.float32)
    return exponent.astype(np.int16), channels, matrix


def _restored(exponent: np.ndarray, channels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if len(channels):
        matrix *= channels[1].astype(np.float32)
        matrix += channels[0].astype(np.float32)
    return _shifted(matrix, exponent)


def _rotated(matrix: np.ndarray) -> np.ndarray:
    flat = matrix.reshape(-1)
    return (np.pad(flat, (0, -flat.size % _BLOCK)) if flat.size % _BLOCK else flat).reshape(-1, _BLOCK) @ _rotation()


def _turned_back(blocks: np.ndarray, rows: int, width: int) -> np.ndarray:
    return (blocks @ _rotation().T).reshape(-1)[: rows * width].reshape(rows, width)


def _shifted(values: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """`values * 2**exponents`, in two factors that FP32 holds. `np.ldexp` on every value is ten times slower."""
    first = exponents // 2
    result = values * np.ldexp(np.ones(first.shape, np.float32), first)
    result *= np.ldexp(np.ones(first.shape, np.float32), exponents - first)
    return result


def _channels(matrix: np.ndarray, power: float) -> np.ndarray:
    """Medians, because a document's first token can be a thousand times the size of the others.

    At a `power` of 1, all channels would be left with about the same spread.
    """
    sample = matrix[:: -(-len(matrix) // _SAMPLE)].T.copy()
    middle = sample.shape[1] // 2
    sample.sort()
    centres = sample[:, middle].copy()
    spreads = sample[:, -1 - middle // 3] - sample[:, middle // 3]
    typical = max(float(spreads.mean()), 1e-20)
    return np.stack([centres, (spreads / typical + 0.1) ** power]).astype(BFLOAT16)


@functools.cache
def _rotation() -> np.ndarray:
    """A Hadamard matrix. Its rows get arbitrary signs, or a block of equal values would turn into one outlier."""
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (_BLOCK.bit_length() - 1))
    flips = np.unpackbits(np.frombuffer(seeds.digest("rotation"), np.uint8))[:_BLOCK, None]
    return (np.where(flips, -matrix, matrix) / math.sqrt(_BLOCK)).astype(np.float32)


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """The first code goes in the lowest bits."""
    if bits == 8:
        return codes
    if bits == 4 and codes.size % 2 == 0:
        return codes[::2] | codes[1::2] << 4
    return np.packbits(np.unpackbits(codes[:, None], 1, bits, "little"), bitorder="little")


def _unpack(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    if bits == 8:
        return packed
    if bits == 4:
        return np.stack([packed & 15, packed >> 4], 1).reshape(-1)[:count]
    return np.packbits(np.unpackbits(packed, None, count * bits, "little").reshape(count, bits), 1, "little")[:, 0]

"""Lossy forms of a finite FP32 matrix with a row for each token. Each rounds to the nearest, so a replay is exact."""

import functools
import math
import zlib
from abc import ABC, abstractmethod
from typing import Any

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
_SMALLEST = 1e-18
_TINY = float(np.finfo(np.float32).tiny)

# NumPy's, or an engine's on its device.
Array = Any


class Arrays:
    """Where a codec computes. This is the host, and an engine has the like for its device."""

    # The codecs use only those of its functions that NumPy and PyTorch have in common.
    library: Any = np

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(BFLOAT16 if dtype == "bfloat16" else dtype)

    def sorted_rows(self, x: Array) -> Array:
        return np.sort(np.ascontiguousarray(x))

    def from_host(self, array: np.ndarray) -> Array:
        return array

    def to_host(self, x: Array) -> np.ndarray:
        return x


HOST = Arrays()


class Codec(ABC):
    """A sender encodes and then compresses. A receiver expands and then decodes."""

    @abstractmethod
    def parts(self, rows: int, width: int) -> list[TensorType]:
        """What is sent. It follows from the shape, so a receiver knows what to allocate.

        An entropy code's last part is usually shorter, and the tensor's header says by how much.
        """

    @abstractmethod
    def encode(self, matrix: Array, arrays: Arrays) -> list[Array]: ...

    @abstractmethod
    def decode(self, parts: list[Array], rows: int, width: int, arrays: Arrays) -> Array: ...

    def compress(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """The work on single bits, which is the host's."""
        return parts

    def expand(self, parts: list[np.ndarray], rows: int, width: int) -> list[np.ndarray]:
        """Raises `ValueError` if the code is not one of that shape."""
        return parts


class Half(Codec):
    """A 16-bit float, after a power of two has brought each row's largest value to just under 2**15."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def parts(self, rows: int, width: int) -> list[TensorType]:
        return [TensorType("int16", (rows, 1)), TensorType(self._dtype, (rows, width))]

    def encode(self, matrix: Array, arrays: Arrays) -> list[Array]:
        exponents = arrays.library.frexp(_largest_in_rows(matrix, arrays))[1] - 15
        return [arrays.cast(exponents, "int16"), arrays.cast(_shifted(matrix, -exponents, arrays), self._dtype)]

    def decode(self, parts: list[Array], rows: int, width: int, arrays: Arrays) -> Array:
        return _shifted(arrays.cast(parts[1], "float32"), parts[0], arrays)


class Blocks(Codec):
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

    def encode(self, matrix: Array, arrays: Arrays) -> list[Array]:
        exponent, channels, matrix = _normalised(matrix, self._centres(len(matrix)), 0.75, arrays)
        blocks = _rotated(matrix, arrays)
        steps = arrays.cast(_largest_in_rows(blocks, arrays) / self._half, "bfloat16")
        blocks /= arrays.cast(steps, "float32").clip(min=_TINY)
        blocks += self._half
        codes = arrays.cast(arrays.library.clip(blocks, 0, 2 * self._half - 1, out=blocks), "uint8").reshape(-1)
        if self._bits == 4:
            codes = codes[::2] | codes[1::2] << 4
        return [exponent, channels, steps, codes]

    def decode(self, parts: list[Array], rows: int, width: int, arrays: Arrays) -> Array:
        exponent, channels, steps, codes = parts
        if self._bits == 4:
            codes = arrays.library.stack([codes & 15, codes >> 4], 1)
        blocks = arrays.cast(codes.reshape(-1, _BLOCK), "float32")
        blocks -= self._half - 0.5
        blocks *= arrays.cast(steps, "float32")
        return _restored(exponent, channels, _turned_back(blocks, rows, width, arrays), arrays)

    def _centres(self, rows: int) -> bool:
        return self._centred and rows >= _MIN_TOKENS


class Entropy(Codec):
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

    def encode(self, matrix: Array, arrays: Arrays) -> list[Array]:
        library = arrays.library
        # Wide channels often matter most, so they are narrowed less than where a block's largest value sets its step.
        exponent, channels, matrix = _normalised(matrix, self._centres(len(matrix)), 0.4, arrays)
        sizes = library.sqrt(library.einsum("ij,ij->i", matrix, matrix) / matrix.shape[1])[:, None]
        if self._gradients:
            sizes = library.maximum(library.sqrt(sizes * sizes.mean()), sizes / 4)
        sizes = sizes.clip(min=_SMALLEST)
        blocks = _rotated(matrix / sizes, arrays)
        step = self._step(blocks, arrays)
        blocks /= step
        library.round(blocks, out=blocks)
        codes = arrays.cast(library.clip(blocks, -127, 127, out=blocks), "int8")
        return [exponent, channels, arrays.cast(sizes * step, "bfloat16"), codes]

    def decode(self, parts: list[Array], rows: int, width: int, arrays: Arrays) -> Array:
        exponent, channels, steps, codes = parts
        matrix = _turned_back(arrays.cast(codes, "float32"), rows, width, arrays)
        matrix *= arrays.cast(steps, "float32")
        return _restored(exponent, channels, matrix, arrays)

    def compress(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        # No search for repeats: there are none, and a chance one costs more than it saves.
        coder = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_HUFFMAN_ONLY)
        return [*parts[:-1], np.frombuffer(coder.compress(parts[-1].tobytes()) + coder.flush(), np.uint8)]

    def expand(self, parts: list[np.ndarray], rows: int, width: int) -> list[np.ndarray]:
        blocks = -(-rows * width // _BLOCK)
        try:
            codes = zlib.decompressobj(-zlib.MAX_WBITS).decompress(parts[-1].tobytes(), blocks * _BLOCK)
        except zlib.error as error:
            raise ValueError(error) from None
        return [*parts[:-1], np.frombuffer(codes, np.int8).reshape(blocks, _BLOCK)]

    def _centres(self, rows: int) -> bool:
        return not self._gradients and rows >= _MIN_TOKENS

    def _step(self, blocks: Array, arrays: Arrays) -> float:
        """Halving it adds one bit, so a few tries on a sample find it."""
        if len(blocks) * _BLOCK < _FEW_VALUES:
            return 1 / 12
        # A device encodes before it knows whether the matrix is finite.
        sample = np.nan_to_num(arrays.to_host(blocks[:: max(1, len(blocks) // 256) | 1]).ravel(), False, 0, 0, 0)
        step = 4.13 * 2**-self._bits
        for _ in range(3):
            counts = np.bincount(np.clip(np.rint(sample / step), -127, 127).astype(np.int32) + 127)
            shares = counts[counts > 0] / len(sample)
            step *= 2 ** np.clip(-(shares * np.log2(shares)).sum() - self._bits, -0.5, 1)
        return float(step)


class MinMax(Codec):
    """Upstream's: one range for the whole tensor."""

    def __init__(self, bits: int) -> None:
        self._bits = bits

    def parts(self, rows: int, width: int) -> list[TensorType]:
        return [TensorType("float32", (2,)), TensorType("uint8", (-(-rows * width * self._bits // 8),))]

    def encode(self, matrix: Array, arrays: Arrays) -> list[Array]:
        ends = arrays.library.stack([matrix.min(), matrix.max()])
        lowest, step = self._levels(ends, arrays)
        codes = arrays.library.round((arrays.cast(matrix, "float64") - lowest) / step.clip(min=math.ulp(0)))
        return [ends, arrays.cast(codes, "uint8").reshape(-1)]

    def decode(self, parts: list[Array], rows: int, width: int, arrays: Arrays) -> Array:
        lowest, step = self._levels(parts[0], arrays)
        return arrays.cast(lowest + arrays.cast(parts[1], "float64") * step, "float32").reshape(rows, width)

    def compress(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """The first code goes in the lowest bits."""
        ends, codes = parts
        if self._bits < 8:
            codes = np.packbits(np.unpackbits(codes[:, None], 1, self._bits, "little"), bitorder="little")
        return [ends, codes]

    def expand(self, parts: list[np.ndarray], rows: int, width: int) -> list[np.ndarray]:
        ends, codes = parts
        if self._bits < 8:
            bits = np.unpackbits(codes, None, rows * width * self._bits, "little")
            codes = np.packbits(bits.reshape(-1, self._bits), 1, "little")[:, 0]
        return [ends, codes]

    def _levels(self, ends: Array, arrays: Arrays) -> tuple[Array, Array]:
        """The lowest, and the step from one to the next."""
        lowest, highest = arrays.cast(ends, "float64")
        return lowest, (highest - lowest) / (2**self._bits - 1)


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


def _largest_in_rows(matrix: Array, arrays: Arrays) -> Array:
    return arrays.library.amax(abs(matrix), axis=1, keepdims=True)


def _normalised(matrix: Array, centred: bool, power: float, arrays: Arrays) -> tuple[Array, Array, Array]:
    """The power of two that it is divided by, each channel's centre and spread if it is `centred`, and what is left."""
    exponent = arrays.library.frexp(arrays.library.maximum(matrix.max(), -matrix.min()).reshape(1))[1]
    matrix = _shifted(matrix, -exponent, arrays)
    channels = arrays.cast(_channels(matrix, power, arrays) if centred else matrix[:0], "bfloat16")
    if centred:
        matrix -= arrays.cast(channels[0], "float32")
        matrix /= arrays.cast(channels[1], "float32")
    return arrays.cast(exponent, "int16"), channels, matrix


def _restored(exponent: Array, channels: Array, matrix: Array, arrays: Arrays) -> Array:
    if len(channels):
        matrix *= arrays.cast(channels[1], "float32")
        matrix += arrays.cast(channels[0], "float32")
    return _shifted(matrix, exponent, arrays)


def _rotated(matrix: Array, arrays: Arrays) -> Array:
    flat = matrix.reshape(-1)
    if missing := -len(flat) % _BLOCK:
        flat = arrays.library.concatenate([flat, arrays.from_host(np.zeros(missing, np.float32))])
    return flat.reshape(-1, _BLOCK) @ arrays.from_host(_rotation())


def _turned_back(blocks: Array, rows: int, width: int, arrays: Arrays) -> Array:
    return (blocks @ arrays.from_host(_rotation()).T).reshape(-1)[: rows * width].reshape(rows, width)


def _shifted(values: Array, exponents: Array, arrays: Arrays) -> Array:
    """`values * 2**exponents`, in two factors that FP32 holds. `ldexp` on every value is ten times slower."""

    def power_of_two(exponents: Array) -> Array:
        return ((arrays.cast(exponents, "int32") + 127) << 23).view(arrays.library.float32)

    first = exponents // 2
    result = values * power_of_two(first)
    result *= power_of_two(exponents - first)
    return result


def _channels(matrix: Array, power: float, arrays: Arrays) -> Array:
    """Medians, because a document's first token can be a thousand times the size of the others.

    At a `power` of 1, all channels would be left with about the same spread.
    """
    sample = arrays.sorted_rows(matrix[:: -(-len(matrix) // _SAMPLE)].T)
    middle = sample.shape[1] // 2
    spreads = sample[:, -1 - middle // 3] - sample[:, middle // 3]
    typical = spreads.mean().clip(min=1e-20)
    return arrays.library.stack([sample[:, middle], (spreads / typical + 0.1) ** power])


@functools.cache
def _rotation() -> np.ndarray:
    """A Hadamard matrix. Its rows get arbitrary signs, or a block of equal values would turn into one outlier."""
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (_BLOCK.bit_length() - 1))
    flips = np.unpackbits(np.frombuffer(seeds.digest("rotation"), np.uint8))[:_BLOCK, None]
    return (np.where(flips, -matrix, matrix) / math.sqrt(_BLOCK)).astype(np.float32)

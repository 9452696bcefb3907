"""Opens a file that may be compressed, and refuses one that unpacks to far more than it weighs."""

import codecs
import gzip
import io
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import zstandard

from splitfl.core.errors import InputError, reason
from splitfl.job.resolved import ResolvedJob

# A file may unpack to this much, or to this many times its size, whichever is more. Real text gives 3 to 10 times.
MAX_UNPACKED_BYTES, MAX_RATIO = 2 << 30, 200

_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": lambda file: gzip.GzipFile(fileobj=file),
    ".zst": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=False),
}
_OPENERS[".zstd"] = _OPENERS[".zst"]

# Held to open a .npy or .npz file. NumPy reads a header with `ast`, which fails in Python 3.11.5 to 3.11.7 if two
# threads use it at once. Under `simulate`, each party is a thread.
NUMPY_HEADER = threading.Lock()

# Is told how many of a file's bytes have been read so far.
OnProgress = Callable[[int], None]


class TextEncoding(NamedTuple):
    """That of the user's text files, and the key that sets it."""

    name: str = "utf-8"
    key: str = "data.encoding"

    @classmethod
    def of(cls, job: ResolvedJob) -> "TextEncoding":
        return cls(job.data.encoding or "utf-8", job.key("data.encoding"))

    def refusal(self, path: Path) -> InputError:
        return InputError(
            f"{path} is not {self.name.upper()} text; set {self.key} to its encoding, such as cp1252 or utf-16"
        )


def format_suffix(path: Path) -> str:
    """The one before that of any compression."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def check_unpacked_size(path: Path, sizes: Iterable[int]) -> None:
    """`sizes` are those of its unpacked parts. Unpacking is far quicker than tokenising, so it is done first."""
    limit, total = max(MAX_UNPACKED_BYTES, MAX_RATIO * path.stat().st_size), 0
    for size in sizes:
        if (total := total + size) > limit:
            raise InputError(
                f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES / 2**30:g} GiB and {MAX_RATIO} times its"
                " size; if that is right, unpack it yourself"
            )


def check(path: Path) -> None:
    """That a compressed file is whole, and within the limit."""
    if not is_compressed(path):
        return
    with _explaining(path), path.open("rb") as file:
        if path.suffix.lower() == ".gz":
            unpacked = gzip.GzipFile(fileobj=file)
            check_unpacked_size(path, map(len, iter(lambda: unpacked.read(1 << 20), b"")))
        else:
            check_unpacked_size(path, _zstd_sizes(file))


@contextmanager
def open_text(path: Path, encoding: TextEncoding, on_progress: OnProgress | None = None) -> Iterator[TextIO]:
    """A byte order mark is no part of the text."""
    name = "utf-8-sig" if codecs.lookup(encoding.name).name == "utf-8" else encoding.name
    with _explaining(path), _Watched(path, on_progress) as raw:
        file: Any = io.BufferedReader(raw, 1 << 18)
        try:
            yield io.TextIOWrapper(_OPENERS[path.suffix.lower()](file) if is_compressed(path) else file, name)
        except UnicodeError:
            raise encoding.refusal(path) from None


class _Watched(io.FileIO):
    def __init__(self, path: Path, on_progress: OnProgress | None) -> None:
        super().__init__(path)
        self._on_progress = on_progress

    def readinto(self, buffer: Any) -> Any:
        count = super().readinto(buffer)
        if self._on_progress:
            self._on_progress(self.tell())
        return count


def _zstd_sizes(file: BinaryIO) -> Iterator[int]:
    """The library's reader takes a file that is cut short for whole. Only this interface tells where a frame ends."""
    frame = None
    # A few bytes can stand for 128 KiB, so it is fed little at a time.
    while data := file.read(2048):
        while data:
            frame = frame if frame and not frame.eof else zstandard.ZstdDecompressor().decompressobj()
            yield len(frame.decompress(data))
            data = frame.unused_data
    if frame and not frame.eof:
        raise EOFError("it is cut short")


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError) as error:
        raise InputError(f"cannot unpack {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from None

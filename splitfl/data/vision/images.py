"""Image files, read as a viewer shows them."""

import base64
import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from splitfl.core.errors import InputError, reason
from splitfl.data.vision.colors import in_rgb

# By Pillow's names.
_FORMATS = {
    "PNG": (".png", ".apng"),
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "BMP": (".bmp",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2", ".j2k"),
    "PPM": (".pbm", ".pgm", ".ppm", ".pnm"),
    "TGA": (".tga",),
}
SUFFIXES = frozenset(suffix for suffixes in _FORMATS.values() for suffix in suffixes)
MAX_PIXELS = 50_000_000
# By EXIF's orientation: what sets the stored pixels upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)
# The bit of a TIFF's NewSubfileType that marks a thumbnail, or a level of a pyramid.
_REDUCED = 1
_PNG_SIGNATURE_BYTES, _PNG_CHECKSUM_BYTES = 8, 4


class Header(NamedTuple):
    # Of the picture that `upright` gives.
    width: int
    height: int
    mode: str
    # EXIF's, from 1 to 8.
    orientation: int
    is_animated: bool

    def __str__(self) -> str:
        turned = ", turned upright" if self.orientation in _TURNS else ""
        return f"{self.width} x {self.height}, {self.mode}{turned}"


class Images:
    """Indexed as an array of (images, 3, height, width) is, with values from 0 to 1."""

    def __init__(self, paths: list[Path], size: tuple[int, int] | None) -> None:
        """Without a `size`, it is that of the first."""
        self.paths, self._size = paths, size or size_of(paths[0])
        self.shape, self.dtype = (len(paths), 3, *self._size), np.dtype(np.float32)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        height, width = self._size
        pixels = np.asarray(ImageOps.fit(upright(self.paths[index]), (width, height)))
        return pixels.transpose(2, 0, 1) / np.float32(255)

    def tobytes(self) -> bytes:
        """Stands for the content, without reading it."""
        return repr([self.shape, [path.stat().st_size for path in self.paths]]).encode()


class _Upload(NamedTuple):
    """It has as much of a `Path` as this module needs."""

    data: bytes
    place: str

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.data)

    def __str__(self) -> str:
        return f"in {self.place}"


def uploaded(text: str, place: str) -> Path:
    """An image's file in base64, alone or as a data URL. It is read at once, to refuse one that is damaged."""
    try:
        found = cast(Path, _Upload(base64.b64decode(text.rpartition(",")[2], validate=True), place))
    except ValueError:
        raise InputError(f"{place} should have an image's file in base64") from None
    header_of(found)
    upright(found)
    return found


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def upright(path: Path) -> Image.Image:
    """In 8-bit RGB. Of an animation, its first frame."""
    with _opened(path) as image:
        # Pillow turns a TIFF as it loads it.
        turn = None if image.format == "TIFF" else _TURNS.get(_orientation(image, path))
        shown = in_rgb(image)
    return shown if turn is None else shown.transpose(turn)


def header_of(path: Path) -> Header:
    with _opened(path) as image:
        (width, height), orientation = image.size, _orientation(image, path)
        is_animated = image.format not in ("TIFF", "MPO") and getattr(image, "is_animated", False)
        if tags := getattr(image, "tag_v2", None):
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        if orientation in SIDEWAYS:
            width, height = height, width
        mode = image.mode
        if image.format == "TIFF":
            _refuse_pages(image, path)
        return Header(width, height, mode, orientation, is_animated)


def size_of(path: Path) -> tuple[int, int]:
    """The height and width that `upright` gives."""
    header = header_of(path)
    return header.height, header.width


def animations_note(paths: list[Path]) -> str:
    return f"{len(paths):,} images are animated, such as {paths[0]}; only their first frames are read"


def _refuse_pages(image: Image.Image, path: Path) -> None:
    frames = ImageSequence.Iterator(image)
    kinds = [frame.getexif().get(ExifTags.Base.NewSubfileType, 0) for frame in frames]
    if not all(kind & _REDUCED for kind in kinds[1:]):
        raise InputError(f"{path} has {len(kinds):,} pages, and an example is one picture; save each page as a file")


def _orientation(image: Image.Image, path: Path) -> int:
    # A PNG's own `getexif` decodes all the pixels, to reach what may follow them.
    is_in_header = image.format == "PNG" and not _has_late_metadata(path)
    exif = Image.Image.getexif(image) if is_in_header else image.getexif()
    orientation = exif.get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in _TURNS else 1


def _has_late_metadata(path: Path) -> bool:
    """Whether a PNG has a chunk after its pixels that could hold an orientation."""
    has_pixels = False
    with path.open("rb") as file:
        file.seek(_PNG_SIGNATURE_BYTES)
        while len(start := file.read(8)) == 8:
            length, kind = struct.unpack(">I4s", start)
            has_pixels |= kind == b"IDAT"
            if has_pixels and kind in (b"eXIf", b"zTXt", b"iTXt"):
                return True
            file.seek(length + _PNG_CHECKSUM_BYTES, os.SEEK_CUR)
    return False


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles one that lies sideways.
        with path.open("rb") as file, Image.open(file, formats=list(_FORMATS)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError:
        raise InputError(
            f"cannot read the image {path}: it is damaged, or of a kind that Pillow does not read; save it as PNG"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read the image {path}: {reason(error)}") from None
    except (ValueError, TypeError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None

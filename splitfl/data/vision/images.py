"""A folder of images, which are read a batch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from splitfl.core.errors import InputError

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}
MAX_PIXELS = 50_000_000


def list_images(folder: Path) -> list[Path]:
    """In the order of their names, whichever folders they are sorted into."""
    found = (path for path in folder.rglob("[!.]*") if path.suffix.lower() in _FORMATS and path.is_file())
    return sorted(found, key=lambda path: (path.name, path))


class Images:
    """Indexed as an array of (images, 3, height, width) is, with values from 0 to 1."""

    def __init__(self, paths: list[Path], size: tuple[int, int] | None) -> None:
        self._paths, self._size = paths, size or self._read(paths[0], None).shape[1:]
        self.shape, self.dtype = (len(paths), 3, *self._size), np.dtype(np.float32)
        for path in paths:
            with _opened(path) as image:
                if not size and sorted(image.size) != sorted(self._size):
                    raise InputError(f"{path} and {paths[0].name} differ in size; set data.image_size")

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._read(self._paths[index], self._size)

    def tobytes(self) -> bytes:
        """Stands for the content, without reading it."""
        return repr([self.shape, [path.stat().st_size for path in self._paths]]).encode()

    def _read(self, path: Path, size: tuple[int, ...] | None) -> np.ndarray:
        pixels = np.asarray(ImageOps.fit(upright(path), (size[1], size[0])) if size else upright(path))
        return pixels.transpose(2, 0, 1) / np.float32(255)


def upright(path: Path) -> Image.Image:
    with _opened(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def size_of(path: Path) -> tuple[int, int]:
    """The height and width that `upright` gives, from the file's header."""
    with _opened(path) as image:
        is_turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if is_turned else (image.height, image.width)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=list(_FORMATS.values())) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None

"""Labelled images, through the model's own image processor. They stay on disk, and are read a micro-batch at a time."""

import functools
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.tensors import EXTENTS, LABELS, PIXELS, Tensors
from splitfl.data.files import tables
from splitfl.data.files.discovery import File, FileKind, Listing, others_in
from splitfl.data.files.schema import Row
from splitfl.data.labelled import Example, Labelled
from splitfl.data.vision import images
from splitfl.data.vision.augmentation import augmented
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import DataState

SETTINGS = "preprocessor_config.json"


class Picture(NamedTuple):
    path: Path
    # (objects, 4): left, top, right and bottom, in pixels.
    boxes: np.ndarray = np.empty((0, 4))
    # Boxes around a crowd, which are neither learnt nor held against a prediction. By class.
    crowds: tuple[tuple[str, tuple[float, ...]], ...] = ()


class Pictures(Labelled):
    """Image classification: a subfolder for each class, or a table of files with their labels."""

    fields = {"image": ("file_name", "image", "file", "path"), "label": ("label", "labels")}  # noqa: RUF012

    def __init__(
        self, job: ResolvedJob, run: Path, data_state: DataState | None, known: Sequence[str], base: Path
    ) -> None:
        """`base` holds the model's own image processor, whose settings `data.image_processor` overrides."""
        super().__init__(job, run, data_state, known)
        config = job.config
        self.settings = (_read_settings(base / SETTINGS) if (base / SETTINGS).exists() else {}) | (
            config.data.image_processor or {}
        )
        if not self.settings:
            raise InputError(f"{config.model.pretrained} has no {SETTINGS}; give its settings in data.image_processor")
        self._processor = _open(self.settings, config.model.transformers_settings)
        for examples in self.examples_of.values():
            for example in examples:
                images.size_of(example.content.path)

    def inputs(self, key: str, places: list[int], step: int | None) -> Tensors:
        return self._processed([self._picture(key, place, step)[0] for place in places])

    def targets(self, key: str, places: list[int], step: int | None) -> Tensors:
        return {LABELS: self.encode_labels(key, places), EXTENTS: np.repeat(self._extents, len(places), 0)}

    def save(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)

    def data_state(self) -> DataState:
        return super().data_state() | {"data.image_processor": json.dumps(self.settings, sort_keys=True)}

    def common_fingerprint(self) -> Fingerprint:
        return super().common_fingerprint() | {"data.image_processor": json.dumps(self.settings, sort_keys=True)}

    @functools.cached_property
    def _extents(self) -> np.ndarray:
        """A classifier's processor gives every image one size, so its head need not read them."""
        key = next(iter(self.examples_of))
        return self.inputs(key, [0], None)[EXTENTS]

    def _picture(self, key: str, place: int, step: int | None) -> tuple[Image.Image, np.ndarray]:
        picture, kinds = self.examples_of[key][place].content, self.job.data.augment if step else None
        draws = seeds.generator(self.job.config.seed, "augment", step, place)
        return augmented(images.upright(picture.path), picture.boxes, kinds or (), draws)

    def _processed(self, pictures: list[Image.Image]) -> Tensors:
        try:
            batch = self._processor(images=pictures, return_tensors="np")
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"the image processor fails; check data.image_processor: {error!s:.300}") from None
        pixels = np.asarray(batch[PIXELS], np.float32)
        masks = np.asarray(batch["pixel_mask"]) if "pixel_mask" in batch else np.ones_like(pixels[:, 0], np.uint8)
        extents = [(mask[:, 0].sum(dtype=int), mask[0].sum(dtype=int), *mask.shape) for mask in masks]
        return {PIXELS: pixels, EXTENTS: np.array(extents, np.int32)}

    def file_kind(self) -> FileKind:
        return FileKind("a folder of images, or a table of their files", listing=_tables_or_images)

    def _read_file(self, file: File, key: str) -> Iterator[Example]:
        path, predicts = file.path, self.job.predicts
        if tables.is_table(path):
            yield from super()._read_file(file, key)
            return
        parts = path.relative_to(file.folder or path.parent).parts
        if not (parts[1:] or predicts):
            remedy = "put each class's images in a subfolder of its name"
            raise InputError(f"{self.job.key(key)}: {path} has no label; {remedy}")
        yield Example(Picture(path), None if predicts else [parts[0]], str(path), "/".join(parts))

    def _example(self, row: Row, path: Path) -> Example:
        name = row["image"]
        if not isinstance(name, str):
            raise InputError(f"{row.place} should name an image's file, not {name!r:.60}")
        return Example(Picture(path.parent / name.strip()), None, row.place, name)

    def _identity(self, example: Example) -> Any:
        """Its size stands for a file's content, so that starting does not read every image."""
        if not (picture := example.content).path.is_file():
            raise InputError(f"{example.place}: there is no image {picture.path}")
        return example.id, picture.path.stat().st_size, picture.boxes.tolist()

    def _shown(self, example: Example) -> str:
        return super()._shown(example._replace(content=example.content.path))


def _tables_or_images(folder: Path, key: str) -> Listing:
    listings = [path for path in sorted(folder.glob("metadata.*")) if tables.is_table(path)]
    if listings:
        return listings, []
    found = sorted(images.list_images(folder))
    return found, others_in(folder, found)


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _open(settings: dict[str, Any], model: dict[str, Any]) -> Any:
    """On Pillow, whether or not torchvision is installed, so that every machine gives the same pixels."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SETTINGS).write_text(json.dumps(settings))
        Path(folder, "config.json").write_text(json.dumps(model))
        try:
            return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        except Exception as error:  # Each processor's class fails in its own way.
            raise InputError(f"cannot open the image processor; check data.image_processor: {error!s:.300}") from None

"""Labelled images, through the model's own image processor. They stay on disk, and are read a micro-batch at a time."""

import functools
import json
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.tensors import EXTENTS, LABELS, PIXELS, Tensors
from splitfl.data.files import tables
from splitfl.data.files.discovery import File, FileKind, Listing
from splitfl.data.files.record import REQUEST
from splitfl.data.files.schema import Row
from splitfl.data.labelled import Example, Labelled
from splitfl.data.vision import copies, images
from splitfl.data.vision.augmentation import augmented
from splitfl.data.vision.folders import Layout, layout_of
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState

SETTINGS = "preprocessor_config.json"
_MAX_NAMED = 20


class Picture(NamedTuple):
    path: Path
    # (objects, 4): left, top, right and bottom, in pixels of the picture as it is shown.
    boxes: np.ndarray = np.empty((0, 4))
    # Boxes around a crowd, which are neither learnt nor held against a prediction. By class.
    crowds: tuple[tuple[str, np.ndarray], ...] = ()
    # The `boxes` as their file has them, perhaps for another size.
    written_boxes: np.ndarray = np.empty((0, 4))


class Pictures(Labelled):
    """Image classification: a subfolder for each class, or a table of files with their labels."""

    fields = {"image": ("file_name", "image", "file", "path"), "label": ("label", "labels")}  # noqa: RUF012

    def __init__(
        self, job: ResolvedJob, run: Path, data_state: DataState | None, known: Sequence[str], base: Path
    ) -> None:
        """`base` holds the model's own image processor, whose settings `data.image_processor` overrides."""
        # By a folder that the job names, and its key.
        self._layouts: dict[tuple[Path, str], Layout] = {}
        super().__init__(job, run, data_state, known)
        config = job.config
        self.settings = (_read_settings(base / SETTINGS) if (base / SETTINGS).exists() else {}) | (
            config.data.image_processor or {}
        )
        if not self.settings:
            raise InputError(f"{config.model.pretrained} has no {SETTINGS}; give its settings in data.image_processor")
        self._processor = _open(self.settings, config.model.transformers_settings)

    def read(self, files: list[File], key: str) -> list[Example]:
        examples = super().read(files, key)
        paths = [example.content.path for example in examples]
        if animated := [path for path, one in zip(paths, examples, strict=True) if self._header(one).is_animated]:
            self.note(f"{self.job.key(key)}: {images.animations_note(animated)}")
        self._note_unlisted(files, key, paths)
        return examples

    def identities(self, key: str, rows: np.ndarray) -> Sequence[Hashable]:
        examples = self.contents[key]
        return [self._file_identities[examples[row].content.path] for row in rows.tolist()]

    def readings(self) -> dict[str, migrations.Reading]:
        return {
            key: reading._replace(has_other_pictures=any(map(self._is_corrected, self.examples_of[key])))
            for key, reading in super().readings().items()
        }

    def _is_corrected(self, example: Example) -> bool:
        picture = example.content
        return self._header(example).mode not in ("RGB", "L") or not np.array_equal(
            picture.boxes, picture.written_boxes
        )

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
    def _file_identities(self) -> dict[Path, Hashable]:
        paths = (one.content.path for examples in self.contents.values() for one in examples)
        return copies.identities(paths, whole=bool(self.job.config.privacy.dp))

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
        return FileKind("a folder of images, or a table of their files", listing=self._listing)

    def _listing(self, folder: Path, key: str) -> Listing:
        layout = self._layouts[folder, key] = layout_of(folder, self.job, key, _is_metadata, self.began_earlier)
        found = [path for path in layout.others if path.parent == layout.root and _is_metadata(path)]
        listings = [path for path in found if path.suffix.lower() not in tables.WORKBOOK_SUFFIXES]
        if not (listings or self.began_earlier):
            listings = found
        return listings or layout.images, [path for path in layout.others if path not in listings]

    def _note_unlisted(self, files: list[File], key: str, read: list[Path]) -> None:
        """The images of a folder that its table or its annotations leave out."""
        layouts = [self._layouts[folder, key] for folder in dict.fromkeys(file.folder for file in files) if folder]
        listed = set(read)
        if unlisted := [path for layout in layouts for path in layout.images if path not in listed]:
            names = ", ".join(map(str, unlisted[:_MAX_NAMED]))
            more = ", ..." if unlisted[_MAX_NAMED:] else ""
            self.note(f"{self.job.key(key)}: not read: {len(unlisted):,} images that no file lists: {names}{more}")

    def _header(self, example: Example) -> images.Header:
        if not example.content.path.is_file():
            raise InputError(f"{example.place}: there is no image {example.content.path}")
        return images.header_of(example.content.path)

    def _read_file(self, file: File, key: str) -> Iterator[Example]:
        path, predicts = file.path, self.job.predicts
        if tables.is_table(path):
            yield from super()._read_file(file, key)
            return
        name = path.relative_to(file.folder or path.parent).as_posix()
        root = self._layouts[file.folder, key].root if file.folder else path.parent
        subfolders = path.relative_to(root).parts[:-1]
        if not (subfolders or predicts):
            remedy = "put each class's images in a subfolder of its name"
            raise InputError(f"{self.job.key(key)}: {path} has no label; {remedy}")
        yield Example(Picture(path), None if predicts else [subfolders[0]], str(path), name)

    def _example(self, row: Row, path: Path) -> Example:
        name = row["image"]
        if not isinstance(name, str):
            raise InputError(f"{row.place} should name an image's file, not {name!r:.60}")
        if path == REQUEST:  # A request must never name a file of this machine.
            return Example(Picture(images.uploaded(name, row.place)), None, row.place)
        return Example(Picture(path.parent / relative_path(name.strip())), None, row.place, name)

    def _identity(self, example: Example) -> Any:
        """Its size stands for a file's content, so that starting does not read every image."""
        picture = example.content
        boxes = picture.written_boxes if self.began_earlier else picture.boxes
        return example.id, picture.path.stat().st_size, boxes.tolist()

    def _shown(self, example: Example) -> str:
        return f"{example.content.path} ({self._header(example)})\n{self._shown_labels(example)}"

    def _shown_labels(self, example: Example) -> str:
        return f"-> {' '.join(example.labels or ()):.500}"


def relative_path(written: str) -> Path:
    """A table or annotations may have been written on Windows."""
    return Path(written.replace("\\", "/"))


def _is_metadata(path: Path) -> bool:
    return path.name.startswith("metadata.") and tables.is_table(path)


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

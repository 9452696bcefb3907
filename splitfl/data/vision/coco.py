"""Object detection, from annotations in COCO's format."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError

from splitfl.core.errors import InputError, reason
from splitfl.core.tensors import BOXES, LABELS, NO_LABEL, Tensors
from splitfl.data.classes import Classes
from splitfl.data.files.discovery import File, FileKind, Listing
from splitfl.data.labelled import Example
from splitfl.data.vision import images
from splitfl.data.vision.boxes import AnnotatedImage, are_visible, corners_of, frames_of, mistake_in
from splitfl.data.vision.folders import layout_of
from splitfl.data.vision.pictures import Picture, Pictures, relative_path
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import DataState

MAX_FILE_BYTES = 2 << 30
_DETECTED = {"classes": "labels", "boxes": "boxes", "scores": "scores"}
_MAX_SHOWN = 20


def _positive(value: Any) -> float | None:
    """Tools write 0, null or an empty text for a size that they do not know."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 < number < math.inf else None


Id = Annotated[str, Field(coerce_numbers_to_str=True)]
Size = Annotated[float | None, BeforeValidator(_positive)]


# A file may have millions of these two, and a BaseModel takes several times the memory of a dataclass.
@dataclass(slots=True)
class _Image:
    id: Id
    file_name: str
    width: Size = None
    height: Size = None


@dataclass(slots=True)
class _Annotation:
    image_id: Id
    category_id: Id
    # Left, top, width and height.
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False
    area: Size = None


class _Category(BaseModel):
    id: Id
    name: Id


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


class Objects(Pictures):
    def __init__(
        self, job: ResolvedJob, run: Path, data_state: DataState | None, known: Sequence[str], base: Path
    ) -> None:
        self._categories: list[str] = []
        super().__init__(job, run, data_state, known, base)

    def targets(self, key: str, places: list[int], step: int | None) -> Tensors:
        """A box is its centre and its size, as shares of the image's."""
        pictures, found = zip(*(self._picture(key, place, step) for place in places), strict=True)
        count = max(1, *map(len, found))
        labels, boxes = np.full((len(places), count), NO_LABEL), np.zeros((len(places), count, 4), np.float32)
        for row, (place, picture, corners) in enumerate(zip(places, pictures, found, strict=True)):
            corners = np.clip(corners / np.tile(picture.size, 2), 0, 1)
            sizes, numbers = corners[:, 2:] - corners[:, :2], np.array(self.numbers(self.examples_of[key][place]), int)
            labels[row, : len(corners)] = np.where((sizes > 0).all(1), numbers, NO_LABEL)
            boxes[row, : len(corners)] = np.hstack([corners[:, :2] + sizes / 2, sizes])
        return self._processed(list(pictures)) | {LABELS: labels, BOXES: boxes}

    def detected(self, logits: np.ndarray, boxes: np.ndarray, sizes: list[tuple[int, int]]) -> list[Tensors]:
        """For each image of those heights and widths: what the model's own processor makes of its outputs."""
        import torch

        outputs = SimpleNamespace(logits=torch.tensor(logits), pred_boxes=torch.tensor(boxes))
        found = self._processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=sizes)
        return [{name: one[key].numpy() for name, key in _DETECTED.items()} for one in found]

    def _fit_classes(self, examples: list[Example], known: Sequence[str]) -> Classes:
        """A detector also has "no object", so one class is enough."""
        used = [label for example in examples for label in example.labels or ()]
        if not used:
            raise InputError("the annotations hold no object")
        fitted = Classes.fitting(used, known, fewest=1)
        return fitted if fitted.are(known) else Classes.fitting(self._categories, (), fewest=1)

    def file_kind(self) -> FileKind:
        if self.job.predicts:
            return super().file_kind()
        return FileKind("annotations in COCO's format (.json)", _is_json, self._annotations_in)

    def _annotations_in(self, folder: Path, key: str) -> Listing:
        layout = self._layouts[folder, key] = layout_of(folder, self.job, key, _is_json, self.began_earlier)
        found = [path for path in layout.others if path.parent == layout.root and _is_json(path)]
        if len(found) != 1:
            raise InputError(
                f"{layout.root} has {len(found)} .json files; name one .json file of annotations in COCO's format"
            )
        return found, [path for path in layout.others if path not in found]

    def _read_file(self, file: File, key: str) -> Iterator[Example]:
        if self.job.predicts and (file.folder or not _is_json(file.path)):
            return super()._read_file(file, key)
        return self._examples_in(file.path)

    def _examples_in(self, path: Path) -> Iterator[Example]:
        file = _parsed(path)
        names = {one.id: one.name.strip() for one in file.categories}
        self._categories += names.values()
        if self.job.predicts:
            file.annotations = []
        by_image = _by_image(file, path)
        if flat := len(file.annotations) - sum(map(len, by_image.values())):
            self.note(f"{path}: {flat:,} boxes have no area, and are dropped")
        folder = _image_folder(path, relative_path(file.images[0].file_name)) if file.images else path
        found = [_annotated(image, by_image[image.id], folder, path) for image in file.images]
        with_boxes = [one for one in found if len(one.boxes)]
        frames = frames_of(with_boxes, lambda note: self.note(f"{path}: {note}"))
        if mistake := mistake_in(with_boxes, frames):
            if not self.began_earlier:
                raise InputError(f"{path}: {mistake}")
            self.note(f"{path}: {mistake}")
        outside, next_frames = 0, iter(frames)
        for image, one in zip(file.images, found, strict=True):
            written = corners_of(one.boxes)
            corners = next(next_frames).moved(written, one.shown) if len(written) else written
            outside += int((~are_visible(corners, one.shown)).sum())
            classes = np.array([names[own.category_id] for own in by_image[image.id]], object)
            is_crowd = np.array([own.iscrowd for own in by_image[image.id]], bool)
            crowds = tuple(zip(classes[is_crowd], corners[is_crowd], strict=True))
            picture = Picture(one.path, corners[~is_crowd], crowds, written[~is_crowd])
            yield Example(picture, classes[~is_crowd].tolist(), _place(path, image), image.file_name)
        if outside:
            self.note(f"{path}: {outside:,} boxes lie outside their pictures, and are dropped")

    def _shown_labels(self, example: Example) -> str:
        picture, header = example.content, self._header(example)
        objects = [*zip(example.labels or (), picture.boxes, strict=True)]
        objects += [(f"a crowd of {name}", box) for name, box in picture.crowds]
        lines = []
        for name, box in objects[:_MAX_SHOWN]:
            left, top, right, bottom = box.round(1)
            fate = "" if are_visible(box[None], (header.width, header.height)).all() else ", which is dropped"
            lines.append(f"-> {name:.80} from ({left:g}, {top:g}) to ({right:g}, {bottom:g}){fate}")
        if objects[_MAX_SHOWN:]:
            lines.append(f"-> and {len(objects) - _MAX_SHOWN:,} more")
        return "\n".join(lines) or "-> no object"


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _place(path: Path, image: _Image) -> str:
    return f"{path}, image {image.id}"


def _by_image(file: _File, path: Path) -> dict[str, list[_Annotation]]:
    """The annotations whose boxes have an area."""
    categories = {one.id for one in file.categories}
    found: dict[str, list[_Annotation]] = {image.id: [] for image in file.images}
    for number, one in enumerate(file.annotations, 1):
        if one.category_id not in categories or one.image_id not in found:
            raise InputError(f"{path}: annotation {number} names an image or a category that the file does not list")
        if min(one.bbox[2:]) > 0:
            found[one.image_id].append(one)
    if len(found) < len(file.images):
        raise InputError(f"{path} gives one id to several images")
    return found


def _annotated(image: _Image, annotations: list[_Annotation], folder: Path, source: Path) -> AnnotatedImage:
    path = folder / relative_path(image.file_name)
    if not path.is_file():
        raise InputError(f"{_place(source, image)}: there is no image {path}")
    header = images.header_of(path)
    stated = (image.width, image.height) if image.width and image.height else (header.width, header.height)
    boxes = np.array([one.bbox for one in annotations]).reshape(-1, 4)
    return AnnotatedImage(path, header, stated, boxes, np.array([one.area for one in annotations], float))


def _parsed(path: Path) -> _File:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        return _File.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{path} is not in COCO's format: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _image_folder(path: Path, first: Path) -> Path:
    """Beside the file, or where COCO has them: those of annotations/instances_train2017.json are in train2017/."""
    split = path.stem.rpartition("_")[2]
    places = [
        top / inner
        for top in (path.parent, path.absolute().parent.parent)
        for inner in (split, f"images/{split}", "images", "")
    ]
    return next((place for place in [path.parent, *places] if (place / first).is_file()), path.parent)

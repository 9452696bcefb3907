"""Object detection, from annotations in COCO's format."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from splitfl.core.errors import InputError, reason
from splitfl.core.tensors import BOXES, LABELS, NO_LABEL, Tensors
from splitfl.data.classes import Classes
from splitfl.data.files.discovery import File, FileKind, Listing
from splitfl.data.labelled import Example
from splitfl.data.vision.pictures import Picture, Pictures
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import DataState

MAX_FILE_BYTES = 2 << 30
_DETECTED = {"classes": "labels", "boxes": "boxes", "scores": "scores"}
Id = Annotated[str, Field(coerce_numbers_to_str=True)]


class _Image(BaseModel):
    id: Id
    file_name: str


class _Annotation(BaseModel):
    image_id: Id
    category_id: Id
    # Left, top, width and height.
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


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
        return FileKind("annotations in COCO's format (.json)", _is_json, _annotations_in)

    def _read_file(self, file: File, key: str) -> Iterator[Example]:
        if self.job.predicts and (file.folder or not _is_json(file.path)):
            return super()._read_file(file, key)
        return self._annotated(file.path)

    def _annotated(self, path: Path) -> Iterator[Example]:
        file = _parsed(path)
        names = {one.id: one.name.strip() for one in file.categories}
        by_image = defaultdict[str, list[_Annotation]](list)
        self._categories += names.values()
        ids = {image.id for image in file.images}
        for number, one in enumerate([] if self.job.predicts else file.annotations, 1):
            if one.category_id not in names or one.image_id not in ids:
                raise InputError(
                    f"{path}: annotation {number} names an image or a category that the file does not list"
                )
            by_image[one.image_id].append(one)
        if len(ids) < len(file.images):
            raise InputError(f"{path} gives one id to several images")
        if flat := sum(min(one.bbox[2:]) <= 0 for one in file.annotations):
            self.note(f"{path}: {flat:,} boxes have no area, and are dropped")
        folder = _image_folder(path, file.images[0].file_name) if file.images else path
        for image in file.images:
            own = [one for one in by_image[image.id] if min(one.bbox[2:]) > 0]
            single = [one for one in own if not one.iscrowd]
            boxes = np.array([one.bbox for one in single]).reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            crowds = tuple((names[one.category_id], one.bbox) for one in own if one.iscrowd)
            labels = [names[one.category_id] for one in single]
            yield Example(
                Picture(folder / image.file_name, boxes, crowds), labels, f"{path}, image {image.id}", image.file_name
            )


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _annotations_in(folder: Path, key: str) -> Listing:
    found = list(filter(_is_json, folder.glob("*")))
    if len(found) != 1:
        raise InputError(f"{folder} has {len(found)} .json files; name one .json file of annotations in COCO's format")
    return found, []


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


def _image_folder(path: Path, first: str) -> Path:
    """Beside the file, or where COCO has them: those of annotations/instances_train2017.json are in train2017/."""
    split = path.stem.rpartition("_")[2]
    places = [
        top / inner
        for top in (path.parent, path.absolute().parent.parent)
        for inner in (split, f"images/{split}", "images", "")
    ]
    return next((place for place in [path.parent, *places] if (place / first).is_file()), path.parent)

"""From the boxes that a COCO file states to those of the pictures as they are shown.

The file's boxes are in pixels of the size that it gives for their image, which need not be that of the image's file.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splitfl.data.vision.images import SIDEWAYS, Header

# A box may be drawn this many pixels past an edge.
_SLACK = 2
# By EXIF's orientation: whether x, and whether y, runs backwards once the axes are exchanged.
_MIRRORED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class AnnotatedImage(NamedTuple):
    """One image, and what its file of annotations says of it."""

    path: Path
    header: Header
    # Width and height. Those of the header, where the file gives none.
    stated: tuple[float, float]
    # (objects, 4): left, top, width and height.
    boxes: np.ndarray
    # (objects,): NaN where the file gives none.
    areas: np.ndarray

    @property
    def shown(self) -> tuple[int, int]:
        return self.header.width, self.header.height

    @property
    def is_swapped(self) -> bool:
        """Whether the stated size is that of the picture on its side."""
        stated, shown = math.log(self.stated[0] / self.stated[1]), math.log(self.shown[0] / self.shown[1])
        if self.header.orientation in SIDEWAYS:
            return stated * shown < 0
        return stated * shown < 0 and math.isclose(stated, -shown, rel_tol=0.02)


class Frame(NamedTuple):
    """What one image's boxes were drawn on."""

    # Width and height.
    size: tuple[float, float]
    # That was the stored pixels, which this orientation of EXIF's then turns.
    orientation: int | None = None

    def moved(self, corners: np.ndarray, shown: tuple[int, int]) -> np.ndarray:
        """Takes and gives (objects, 4): left, top, right and bottom."""
        points, size = corners.reshape(-1, 2, 2), np.array(self.size)
        if self.orientation:
            points, size = points[..., ::-1], size[::-1]
            points = np.sort(np.where(_MIRRORED[self.orientation], size - points, points), axis=1)
        return (points * (shown / size)).reshape(-1, 4)


def frames_of(images: list[AnnotatedImage], on_note: Callable[[str], None]) -> list[Frame]:
    """Tools show a picture upright, even those that list its stored size. That holds unless the boxes do not fit."""
    turned = [one for one in images if one.is_swapped and one.header.orientation in SIDEWAYS]
    fit_upright = all(_fit(one.boxes, one.stated[::-1]) for one in turned)
    fit_stored = all(_fit(one.boxes, one.stated) for one in turned)
    are_stored = fit_stored and not fit_upright
    if turned:
        what = "are turned with them" if are_stored else "are taken to be drawn on the upright pictures"
        on_note(f"{len(turned):,} images, such as {turned[0].path.name}, are turned by EXIF; their boxes {what}")

    frames, resized = [], []
    for one in images:
        if not one.is_swapped:
            frames.append(Frame(one.stated))
        elif are_stored and one.header.orientation in SIDEWAYS:
            frames.append(Frame(one.stated, one.header.orientation))
        else:
            frames.append(Frame((one.stated[1], one.stated[0])))
        if sorted(one.stated) != sorted(one.shown):
            resized.append(one)
    if resized:
        on_note(f"{len(resized):,} images were resized, and their boxes are scaled to match: {_sizes(resized[0])}")
    return frames


def mistake_in(images: list[AnnotatedImage], frames: list[Frame]) -> str | None:
    """Why the boxes are plainly not in COCO's convention, with the remedy."""
    remedy = "write each bbox as [left, top, width, height], in pixels of its image's width and height"
    for one in images:
        is_unexplained = one.is_swapped and one.header.orientation not in SIDEWAYS
        if is_unexplained and _fit(one.boxes, one.stated):
            return (
                f"{_sizes(one)}, and has no EXIF orientation that tells how it was turned; turn it back, or correct"
                " its size and its boxes"
            )
    if not images:
        return None
    boxes, areas = np.concatenate([one.boxes for one in images]), np.concatenate([one.areas for one in images])
    sizes = np.repeat([frame.size for frame in frames], [len(one.boxes) for one in images], axis=0)
    if np.mean((np.abs(boxes) <= 1.01).all(1)) > 0.5:
        return f"its boxes lie between 0 and 1, as shares of the picture would; {remedy}"
    inside = _shares_inside(corners_of(boxes), sizes)
    if _are_corners(boxes, sizes, areas, inside):
        return f"its boxes hold two corners, [left, top, right, bottom]; {remedy}"
    if np.mean(inside < 0.5) > 0.5:
        return f"{(inside < 0.5).sum():,} of its {len(boxes):,} boxes lie mostly outside their pictures; {remedy}"
    return None


def corners_of(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def are_visible(corners: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`size` is the picture's width and height."""
    cut = np.clip(corners, 0, np.tile(size, 2))
    return (cut[:, 2:] > cut[:, :2]).all(1)


def _are_corners(boxes: np.ndarray, sizes: np.ndarray, areas: np.ndarray, inside: np.ndarray) -> bool:
    """They all make sense as corners, and as sizes they overrun the pictures or contradict their own areas."""
    extents = boxes[:, 2:] - boxes[:, :2]
    if not ((extents >= 0).all() and (boxes[:, 2:] <= sizes + _SLACK).all()):
        return False
    have_such_areas = np.allclose(areas, extents.prod(1), 1e-3) and not np.allclose(areas, boxes[:, 2:].prod(1), 1e-3)
    return bool(have_such_areas or np.mean(inside < 0.8) >= 0.1)


def _shares_inside(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    cut = np.clip(corners, 0, np.tile(sizes, 2))
    with np.errstate(all="ignore"):
        return np.nan_to_num(((cut[:, 2:] - cut[:, :2]) / (corners[:, 2:] - corners[:, :2])).prod(1))


def _fit(boxes: np.ndarray, size: tuple[float, ...]) -> bool:
    return bool((boxes[:, :2] + boxes[:, 2:] <= np.add(size, _SLACK)).all())


def _sizes(one: AnnotatedImage) -> str:
    return f"{one.path.name} is {one.shown[0]} x {one.shown[1]}, but is listed as {one.stated[0]:g} x {one.stated[1]:g}"

"""Random changes to a training image. They follow from the seed, the step and the row, so a replay repeats them."""

from collections.abc import Collection

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

# A crop keeps at least this share of each side, and brightness, contrast and saturation change by at most this much.
_LEAST_KEPT, _COLOR_CHANGE = 0.7, 0.3


def augmented(
    image: Image.Image, boxes: np.ndarray, kinds: Collection[str], draws: np.random.Generator
) -> tuple[Image.Image, np.ndarray]:
    """`boxes` are (left, top, right, bottom) in pixels. One that a crop leaves out has no area."""
    if "crop" in kinds:
        size = np.maximum(1, np.round(np.array(image.size) * draws.uniform(_LEAST_KEPT, 1, 2))).astype(int)
        corner = draws.integers(0, np.array(image.size) - size + 1)
        image = image.crop((*corner, *(corner + size)))
        boxes = np.clip(boxes - np.tile(corner, 2), 0, np.tile(size, 2))
    if "flip" in kinds and draws.random() < 0.5:
        image, boxes = ImageOps.mirror(image), boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [image.width, 0] * 2
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color) if "color" in kinds else ():
        image = enhancer(image).enhance(1 + draws.uniform(-_COLOR_CHANGE, _COLOR_CHANGE))
    return image, boxes

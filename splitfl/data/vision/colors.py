"""From an image of any depth, colour space and transparency to the 8-bit RGB that a viewer shows."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms

# Resampling leaves floating-point values this far outside 0..1.
_OVERSHOOT = 0.1
# A drawing that is nowhere darker than this would not show on white.
_NEARLY_WHITE = 240
_WHITE_IS_ZERO, _UNSIGNED = 0, (1,)


def in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data:
        return _on_background(image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Of one deep channel, which Pillow would cut off at 255."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if tags and values.dtype == np.int32 and tags.get(ExifTags.Base.SampleFormat, _UNSIGNED) == _UNSIGNED:
        values = values.view(np.uint32)
    is_twelve_bit = tags.get(ExifTags.Base.BitsPerSample) == (12,)
    black, white = (0, 4095) if is_twelve_bit else _black_and_white(values[np.isfinite(values)])
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        black, white = white, black
    shares = np.nan_to_num((values.astype(np.float64) - black) / (white - black)).clip(0, 1)
    grey = Image.fromarray((shares * 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    """The ends of the usual range that holds the values. If none does, their own, as scientific viewers have it."""
    if not values.size:
        return 0, 1
    low, high = float(values.min()), float(values.max())
    is_float = values.dtype.kind == "f"
    if is_float and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return 0, 1
    are_levels = low >= 0 and not (is_float and (values % 1).any())
    if are_levels and high <= 255:
        return 0, 255
    if are_levels and high <= 65535:
        return 0, 65535
    return (low, high) if low < high else (low - 1, high + 1)


def _through_profile(image: Image.Image) -> Image.Image:
    """Viewers pass over a damaged profile too."""
    with suppress(ImageCms.PyCMSError):
        profile = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image


def _on_background(image: Image.Image) -> Image.Image:
    """On white, unless the drawing is white itself."""

    def on(color: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, color), image).convert("RGB")

    shown = on("white")
    if np.asarray(shown).min() < _NEARLY_WHITE:
        return shown
    colors, alpha = np.split(np.asarray(image), [3], axis=2)
    drawing = colors[alpha[..., 0] > 0]
    return on("black") if drawing.size and drawing.mean() >= _NEARLY_WHITE else shown

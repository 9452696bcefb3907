"""A picture is what a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin, TiffImagePlugin

from splitfl.core.errors import InputError
from splitfl.data.vision import copies
from splitfl.data.vision.images import SUFFIXES, header_of, size_of, upright
from tests.support.jobs import ROOT

FIELD = ROOT / "tests" / "fixtures" / "field-inputs" / "labelled"
GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10 + 5
# By EXIF's orientation: the stored pixels of a picture, as the standard describes them.
STORED = {
    1: GREY,
    2: GREY[:, ::-1],
    3: GREY[::-1, ::-1],
    4: GREY[::-1],
    5: GREY.T,
    6: np.rot90(GREY),
    7: GREY[::-1, ::-1].T,
    8: np.rot90(GREY, -1),
}


def seen(path, image=None, **options):
    if image is not None:
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    pixels = np.asarray(upright(path)).astype(int)
    assert pixels.shape == (*size_of(path), 3)
    return pixels


def exif_with(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def test_the_sixteen_bit_sample_keeps_its_shades():
    path = FIELD / "sixteen-bit.png"
    assert np.array_equal(seen(path)[..., 0], np.round(np.asarray(Image.open(path)) / 257))


def test_the_transparent_sample_is_black_on_white():
    path = FIELD / "transparent.png"
    assert np.array_equal(seen(path)[..., 0], 255 - np.asarray(Image.open(path))[..., 3])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.png", GREY.astype(np.uint16)),
        ("a.tif", GREY.astype(np.int32) * 257),
        ("a.tif", GREY.astype(np.float32) / 255),
        ("a.tif", GREY.astype(np.float32)),
    ],
)
def test_a_deep_picture_has_the_shades_of_its_eight_bit_original(tmp_path, name, values):
    assert np.array_equal(seen(tmp_path / name, values)[..., 1], GREY)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_measurements_in_no_usual_range_go_from_black_to_white(tmp_path, dtype):
    assert seen(tmp_path / "a.tif", np.array([[-1000, -200, 3000]], dtype))[0, :, 0].tolist() == [0, 51, 255]


def test_a_pixel_that_is_no_number_is_black(tmp_path):
    assert seen(tmp_path / "a.tif", np.array([[np.nan, 0.2, 1]], np.float32))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("name", "mode", "clear", "solid", "options"),
    [
        ("a.png", "RGBA", (9, 9, 9, 0), (0, 0, 0, 255), {}),
        ("a.tif", "RGBA", (9, 9, 9, 0), (0, 0, 0, 255), {}),
        ("a.png", "LA", (9, 0), (0, 255), {}),
        ("a.png", "RGB", (9, 9, 9), (0, 0, 0), {"transparency": (9, 9, 9)}),
        ("a.png", "L", 9, 0, {"transparency": 9}),
        ("a.png", "I;16", 9000, 0, {"transparency": 9000}),
        ("a.png", "P", 1, 0, {"transparency": b"\xff\x00"}),
        ("a.gif", "P", 1, 0, {"transparency": 1}),
    ],
)
def test_what_is_transparent_is_white(tmp_path, name, mode, clear, solid, options):
    image = Image.new(mode, (2, 1), clear)
    if mode == "P":
        image.putpalette([0, 0, 0, 9, 9, 9])
    image.putpixel((1, 0), solid)
    assert seen(tmp_path / name, image, **options).tolist() == [[[255] * 3, [0] * 3]]


def test_a_white_drawing_is_shown_on_black(tmp_path):
    pixels = np.array([[[255, 255, 255, 0], [255, 255, 255, 255]]], np.uint8)
    assert seen(tmp_path / "a.png", pixels)[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize(("name", "options"), [("a.jpg", {}), ("a.tif", {}), ("a.jpg", {"icc_profile": b"damaged"})])
def test_magenta_and_yellow_ink_make_red(tmp_path, name, options):
    pixels = seen(tmp_path / name, Image.new("CMYK", (8, 8), (0, 255, 255, 0)), **options)
    assert np.abs(pixels - (255, 0, 0)).max() < 4


@pytest.mark.parametrize("suffix", sorted(SUFFIXES))
def test_each_suffix_is_read(tmp_path, suffix):
    assert np.abs(seen(tmp_path / f"a{suffix}", Image.new("RGB", (8, 6), (200, 40, 90))) - (200, 40, 90)).max() < 6


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.tif", {}),
        ("a.tif", {"compression": "tiff_lzw"}),
        ("a.webp", {"lossless": True}),
        ("a.jpg", {"quality": 100}),
        ("a.avif", {"quality": 100}),
    ],
)
def test_a_picture_is_turned_upright_once(tmp_path, name, options, orientation):
    pixels = seen(tmp_path / name, STORED[orientation].copy(), exif=exif_with(orientation), **options)
    assert np.abs(pixels[..., 0] - GREY).max() < 4


def test_an_orientation_that_follows_the_pixels_counts(tmp_path):
    Image.fromarray(STORED[6].copy()).save(plain := io.BytesIO(), "PNG")
    body = b"eXIf" + exif_with(6).tobytes().removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    (tmp_path / "a.png").write_bytes(plain.getvalue()[:-12] + chunk + plain.getvalue()[-12:])
    assert np.array_equal(seen(tmp_path / "a.png")[..., 0], GREY)


def test_an_orientation_in_xmp_counts(tmp_path):
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>')
    assert np.array_equal(seen(tmp_path / "a.png", STORED[6].copy(), pnginfo=notes)[..., 0], GREY)


def test_a_tiff_of_several_pages_is_refused(tmp_path):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page, page])
    with pytest.raises(InputError, match=r"a\.tif has 3 pages.*save each page"):
        header_of(tmp_path / "a.tif")


def test_a_tiffs_thumbnail_is_no_page(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for pixels, kind in ((GREY, 0), (GREY[:2, :2], 1)):
            Image.fromarray(pixels).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert np.array_equal(seen(tmp_path / "a.tif")[..., 0], GREY)


def test_an_animation_is_its_first_frame(tmp_path):
    pixels = seen(tmp_path / "a.gif", GREY, save_all=True, append_images=[Image.fromarray(255 - GREY)])
    assert np.array_equal(pixels[..., 0], GREY) and header_of(tmp_path / "a.gif").is_animated


@pytest.mark.parametrize("kept", [0, 10, 45])
def test_a_damaged_file_is_named(tmp_path, kept):
    (tmp_path / "a.png").write_bytes((FIELD / "sixteen-bit.png").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cannot read the image .*a\.png"):
        upright(tmp_path / "a.png")


def test_only_files_with_the_same_bytes_are_copies(tmp_path):
    contents = [b"a" * 20_000, b"a" * 20_000, b"a" * 19_999 + b"b", b"b" * 20_000, b"a"]
    paths = [tmp_path / str(number) for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    found = list(copies.identities(paths).values())
    assert list(map(found.index, found)) == list(map(contents.index, contents))

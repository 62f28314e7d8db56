"""Photos of every kind read as a viewer shows them, and none is passed over."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from agrikern.detect.folders import list_folder
from agrikern.detect.photos import ORIENTATION, DataError, decode_photo, photo_size, read_photo

GREY = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4).repeat(16, 0).repeat(16, 1)
# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: GREY,
    2: GREY[:, ::-1],
    3: GREY[::-1, ::-1],
    4: GREY[::-1],
    5: GREY.T,
    6: GREY.T[::-1],
    7: GREY.T[::-1, ::-1],
    8: GREY.T[:, ::-1],
}


def assert_is_grey(path, tolerance=0):
    assert photo_size(path) == (64, 48)
    assert np.abs(read_photo(path).numpy().astype(int) - GREY).max() <= tolerance
    small = decode_photo(path, 16)
    assert (small.photo.shape, small.size) == ((3, 12, 16), (64, 48))


@pytest.mark.parametrize(
    ("mode", "suffix", "options"),
    [
        ("L", "tif", {}),
        ("RGB", "tif", {}),
        ("RGBA", "tif", {}),
        ("I;16", "tif", {}),
        ("RGB", "tif", {"compression": "tiff_lzw"}),
        ("RGB", "png", {}),
        ("RGB", "jpg", {"quality": 100}),
        ("RGB", "webp", {"lossless": True}),
        ("RGB", "avif", {"quality": 100}),
    ],
)
def test_every_orientation(mode, suffix, options, tmp_path):
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        pixels = stored.astype(np.uint16) * 257 if mode == "I;16" else stored
        path = tmp_path / f"{orientation}.{suffix}"
        Image.fromarray(pixels.copy()).convert(mode).save(path, exif=exif, **options)
        assert_is_grey(path, tolerance=2 if "quality" in options else 0)


def test_orientation_beside_a_mistyped_tag(tmp_path):
    tags = struct.pack("<HHI4sHHI4s", ORIENTATION, 3, 1, b"\6", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    Image.fromarray(STORED[6].copy()).save(tmp_path / "a.jpg", exif=exif, quality=100)
    assert_is_grey(tmp_path / "a.jpg", tolerance=2)


@pytest.mark.parametrize(
    "name",
    ["L.jfif", "RGB.JP2", "RGB.avif", "P.gif", "P.bmp", "L.pgm", "RGB.tga", "CMYK.tif", "LA.png"],
)
def test_formats_and_modes(name, tmp_path):
    Image.fromarray(GREY).convert(Path(name).stem).save(tmp_path / name, quality=100)
    assert list_folder(tmp_path).photos == [tmp_path / name]
    assert_is_grey(tmp_path / name, tolerance=2)


def test_raw_file_is_not_read_as_its_thumbnail(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.dng", format="TIFF")
    with pytest.raises(DataError, match=r"\.dng photos cannot be read"):
        read_photo(tmp_path / "a.dng")


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm", "jp2"])
@pytest.mark.parametrize(
    ("offset", "step"), [(7430, 1), (0, 16), (29_000, 64)], ids=["thermal", "12-bit", "14-bit"]
)
def test_narrow_16_bit_range_is_stretched(offset, step, suffix, tmp_path):
    levels = np.tile(np.arange(256, dtype=np.uint16), (8, 1))
    Image.fromarray(offset + step * levels).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(read_photo(tmp_path / f"a.{suffix}")[0], levels)


def test_hot_pixels_and_empty_borders_do_not_flatten_the_rest(tmp_path):
    pixels = np.tile(np.arange(7430, 7630, dtype=np.uint16), (40, 1))
    pixels[:10] = 0
    pixels[10, :2] = (16383, 65535)
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    photo = read_photo(tmp_path / "a.tif")[0]
    assert len(photo[20].unique()) >= 85
    assert (photo[0, 0], photo[10, 0], photo[10, 1]) == (0, 255, 255)


def write_deep_png(path, pixels):
    """Pillow writes no 16-bit colour or alpha."""
    height, width, channels = pixels.shape
    colour_type = {2: 4, 3: 2}[channels]
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)),
        b"IEND",
    )
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_deep_tiff(path, pixels, deflate=False, planar=False):
    height, width, _ = pixels.shape
    content = pixels.astype("<u2").tobytes()
    content = zlib.compress(content) if deflate else content
    tags = {256: width, 257: height, 258: 8, 259: 8 if deflate else 1, 262: 2, 273: 140}
    tags |= {277: 3, 278: height, 279: len(content), 284: 2 if planar else 1}
    entries = (struct.pack("<HHII", k, 3, 3 if k == 258 else 1, v) for k, v in tags.items())
    header = struct.pack("<4sI4H", b"II*\0", 14, 16, 16, 16, len(tags))
    path.write_bytes(header + b"".join(entries) + bytes(4) + content)


@pytest.mark.parametrize("step", [16, 257], ids=["12-bit", "16-bit"])
def test_16_bit_colour(step, tmp_path):
    levels = np.random.default_rng(0).integers(256, size=(32, 48, 3))
    write_deep_png(tmp_path / "a.png", levels * step)
    write_deep_tiff(tmp_path / "a.tif", levels * step)
    write_deep_tiff(tmp_path / "deflated.tif", levels * step, deflate=True)
    for name in ("a.png", "a.tif", "deflated.tif"):
        assert torch.equal(read_photo(tmp_path / name).permute(1, 2, 0), torch.tensor(levels))


def test_narrow_16_bit_grey_with_alpha(tmp_path):
    levels = np.tile(np.arange(256), (8, 1))
    write_deep_png(tmp_path / "a.png", np.stack((7430 + levels, np.full_like(levels, 65535)), 2))
    assert np.array_equal(read_photo(tmp_path / "a.png")[0], levels)


def test_pixels_that_would_be_misread_are_refused(tmp_path):
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "float.tif")
    write_deep_tiff(tmp_path / "planar.tif", np.ones((4, 4, 3)), planar=True)
    for name, message in (("float.tif", "no fixed range"), ("planar.tif", "separate planes")):
        with pytest.raises(DataError, match=message):
            read_photo(tmp_path / name)


@pytest.mark.parametrize("side", [13_000, 50_000])
def test_huge_image_is_refused_from_its_header(side, tmp_path):
    Image.new("L", (8, 8)).save(path := tmp_path / "a.bmp")
    content = bytearray(path.read_bytes())
    content[18:26] = side.to_bytes(4, "little") * 2
    path.write_bytes(content)
    with pytest.raises(DataError, match="160,000,000 pixels at most"):
        read_photo(path)


def test_links_are_followed_once_and_never_upwards(tmp_path, monkeypatch):
    for name in ("images/train/day1/a.jpg", "images/val/b.jpg", "disk/day2/c.jpg", "disk/d.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {
        "images/train/alias": "images/train/day1",
        "images/train/day2": "disk/day2",
        "images/train/day1/loop": "images/train",
        "images/train/up": "images",
        "disk/day2/back": "images/train",
        "disk/day2/up": "disk",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    monkeypatch.chdir(tmp_path / "images/train/day1")
    for root in (tmp_path / "images/train", Path("..")):
        assert list_folder(root).photos == [root / "day1/a.jpg", root / "day2/c.jpg"]

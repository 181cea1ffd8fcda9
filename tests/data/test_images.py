import io
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from dataset_files import coco, write, write_images
from PIL import Image, ImageOps

from ctx_tf.data import decoding
from ctx_tf.data.images import find_images, image_size, read_image, verify_images
from ctx_tf.data.readers import read_dataset
from ctx_tf.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = RGB[..., :1].repeat(3, axis=2)


def encode(image, format_, **options):
    buffer = io.BytesIO()
    image.save(buffer, format_, **options)
    return buffer.getvalue()


def palette_image():
    image = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("image", "format_", "options", "twin"),
    [
        (Image.fromarray(RGB), "PNG", {}, RGB),
        (Image.fromarray(RGB), "BMP", {}, RGB),
        (Image.fromarray(RGB), "WEBP", {"lossless": True}, RGB),
        (Image.fromarray(RGB).convert("CMYK"), "TIFF", {}, RGB),
        (Image.fromarray(np.dstack([RGB, RGB[..., 0]])), "PNG", {}, RGB),
        (palette_image(), "PNG", {"transparency": bytes(range(60))}, RGB),
        (palette_image(), "GIF", {}, RGB),
        (Image.fromarray(RGB[..., 0]), "PNG", {}, GREY),
        (Image.fromarray(RGB[..., :2]), "PNG", {}, GREY),
        (Image.fromarray(RGB[..., 0].astype(np.uint16) * 256 + 200), "PNG", {}, GREY),
    ],
)
def test_every_mode_under_a_wrong_name_is_its_rgb_twin(tmp_path, image, format_, options, twin):
    pixels = read_image(write(tmp_path / "photo.jpg", encode(image, format_, **options)))
    np.testing.assert_array_equal(pixels, twin, strict=True)
    with Image.open(tmp_path / "photo.jpg") as opened:
        mode, info = opened.mode, dict(opened.info)
        np.testing.assert_array_equal(read_image(opened), twin, strict=True)
        assert (opened.mode, opened.info.get("transparency")) == (mode, info.get("transparency"))


def test_jpeg():
    plain = encode(Image.fromarray(RGB), "JPEG")
    np.testing.assert_array_equal(read_image(plain), Image.open(io.BytesIO(plain)))
    assert read_image(plain, shrink=2).shape == (3, 5, 3)
    cmyk = encode(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=100)
    np.testing.assert_allclose(read_image(cmyk).astype(int), RGB, atol=2)


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(format_, orientation, monkeypatch):
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 40)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(Image.fromarray(RGB), format_, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert upright.shape[:2] == image_size(data) == ((10, 6) if 5 <= orientation <= 8 else (6, 10))
    np.testing.assert_array_equal(read_image(data), upright)
    image = Image.open(io.BytesIO(data))
    for form in (image, image, image.convert("RGBA"), ImageOps.exif_transpose(image)):
        np.testing.assert_array_equal(read_image(form), upright)


def test_heic_is_turned_once():
    """The file is 96x64 with a red top left quarter, and is to be turned clockwise."""
    file = Path(__file__).with_name("turned.heic")
    assert image_size(file) == image_size(file, decode=True) == (96, 64)
    corners = read_image(file)[[8, 8, -8, -8], [8, -8, 8, -8]]
    np.testing.assert_allclose(corners, [[0, 0, 0], [255, 0, 0], [0, 0, 0], [0, 0, 0]], atol=8)
    assert "HEIF" not in Image.OPEN
    with pytest.raises(UserError, match=r"truncated|not an image"):
        read_image(file.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("samples", "format_"),
    [
        *((RGB[..., 0].astype(np.uint16) << n, f) for n in (0, 2, 4, 6) for f in ("PNG", "TIFF")),
        (RGB[..., 0].astype(np.int32) << 4, "TIFF"),
        *((RGB[..., 0] * np.float32(white / 255), "TIFF") for white in (1, 255, 4095, 65535)),
    ],
)
def test_deep_grey_is_scaled_by_its_range(samples, format_):
    np.testing.assert_array_equal(read_image(encode(Image.fromarray(samples), format_)), GREY)


def test_unusual_ranges():
    def read(samples, dtype):
        return read_image(Image.fromarray(np.array([samples], dtype)))[0, :, 0].tolist()

    assert read([0, 257 * 3, 257 * 9], np.uint16) == [0, 3, 9]
    assert read([-1, 0.2, 1], np.float32) == read([0, 3, 5], np.float32) == [0, 153, 255]
    assert read([np.nan, -0.01, 0.2, 1.1], np.float32) == [0, 0, 51, 255]
    assert read([0, 0], np.float32) == read([0, 0], np.uint16) == [0, 0]


@pytest.mark.parametrize("shift", [4, 8])
def test_deep_colour_png(tmp_path, shift):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + (row.astype(int) << shift).astype(">u2").tobytes() for row in RGB)
    header = b"IHDR" + struct.pack(">II5B", 10, 6, 16, 2, 0, 0, 0)
    chunks = map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    file = write(tmp_path / "deep.png", b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    np.testing.assert_array_equal(read_image(file), RGB)
    with Image.open(file) as image:
        np.testing.assert_array_equal(read_image(image), RGB)
        image.paste((1, 2, 3), (0, 0, 10, 6))
        assert (read_image(image) == (1, 2, 3)).all()


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}])
@pytest.mark.parametrize(
    ("samples", "twin"),
    [
        (RGB.astype(np.uint16) << 4, RGB),
        (RGB / np.float32(255), RGB),
        (RGB / 255, RGB),
        (np.moveaxis(RGB / 255, 2, 0), RGB),
        (GREY[..., 0] / 255, GREY),
    ],
)
def test_deep_tiff(tmp_path, samples, twin, options):
    photometric = "rgb" if samples.ndim == 3 else None
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric=photometric, **options)
    assert image_size(tmp_path / "a.tif") == (6, 10)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), twin)


def test_arrays_are_copied():
    for array, twin in [(RGB, RGB), (np.dstack([RGB, RGB[..., 0]]), RGB), (RGB[..., 0], GREY)]:
        np.testing.assert_array_equal(read_image(array), twin, strict=True)
        assert not np.shares_memory(read_image(array), array)
    for array in (RGB / 255, RGB[..., :2], RGB[:0], RGB[None]):
        with pytest.raises(UserError, match="must be uint8"):
            read_image(array)


def test_an_animation_gives_its_first_frame():
    data = encode(palette_image(), "GIF", save_all=True, append_images=[Image.new("P", (10, 6))])
    np.testing.assert_array_equal(read_image(data), RGB)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format_", ["JPEG", "PNG", "TIFF"])
def test_pillows_limit_is_neither_changed_nor_felt(monkeypatch, format_):
    assert Image.MAX_IMAGE_PIXELS == 1024**3 // 4 // 3
    data = encode(Image.fromarray(RGB), format_)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50)
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 40)
    assert read_image(data).shape == (6, 10, 3)


def png_claiming(side):
    data = encode(Image.fromarray(RGB), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "is not an image"),
        (encode(Image.fromarray(RGB), "JPEG")[:-20], "is truncated"),
        (encode(Image.fromarray(RGB), "PNG")[:-60], "is truncated"),
        (png_claiming(13_000), "is over the limit of 160 megapixels"),
        (png_claiming(60_000), "is over the limit of 160 megapixels"),
    ],
    ids=["html", "jpeg", "png", "large", "huge"],
)
def test_bad_files_are_named(tmp_path, content, message):
    with pytest.raises(UserError, match=f"photo.jpg {message}"):
        read_image(write(tmp_path / "photo.jpg", content))


@pytest.mark.filterwarnings("error")
def test_a_hundred_megapixels_are_allowed():
    assert image_size(png_claiming(11_000)) == (11_000, 11_000)


def test_verify_names_every_problem_at_once(tmp_path):
    write_images(tmp_path)
    good = read_dataset(str(write(tmp_path / "labels.json", coco()))).splits["train"][0]
    verify_images([good])
    verify_images([])
    for name, size in {"turned": (40, 80), "halved": (40, 20), "cropped": (70, 40)}.items():
        write_images(tmp_path, [f"{name}.jpg"], size)
    write(tmp_path / "cut.jpg", good.source.read_bytes()[:-200])
    names = ["a", "gone", "cut", "turned", "halved", "cropped"]
    with pytest.raises(UserError) as error:
        verify_images([replace(good, source=tmp_path / f"{name}.jpg") for name in names])
    lines = str(error.value).splitlines()
    kinds = ["not found", "unreadable", "swapped", "rescaled", "another size"]
    for kind, name, heading, detail in zip(kinds, names[1:], lines[::2], lines[1::2], strict=True):
        assert kind in heading
        assert f"{name}.jpg" in detail


def test_find_images(tmp_path):
    folder = tmp_path / "photos [1]"
    write_images(folder, ["b.JPG", "a.png", "sub/c.jpeg", "._b.jpg", ".cache/d.jpg"])
    write(folder / "notes.txt", "")
    (folder / "sub/loop").symlink_to(folder)
    everything = [folder / "a.png", folder / "b.JPG", folder / "sub/c.jpeg"]
    assert find_images(str(folder)) == everything
    assert find_images(str(tmp_path / "*/*.*")) == everything[:2]
    assert find_images(str(folder / "b.JPG")) == [folder / "b.JPG"]
    assert find_images(folder, {".txt"}) == [folder / "notes.txt"]
    with pytest.raises(UserError, match="matches no file"):
        find_images(str(tmp_path / "*.jpg"))
    with pytest.raises(UserError, match="holds no images"):
        find_images(str(tmp_path / "*/*.txt"))


def test_folders_that_link_to_each_other_give_each_image_once(tmp_path):
    images = [tmp_path / f"{i}/a.jpg" for i in range(7)]
    write_images(tmp_path, images)
    for image in images:
        for other in images:
            (image.parent / f"to{other.parent.name}").symlink_to(other.parent)
    (tmp_path / "latest.jpg").symlink_to(images[3])
    for spec in ("", "*", "**", "**/*.jpg", "**/**/a.jpg"):
        assert find_images(tmp_path / spec) == images
    assert sorted(path.resolve() for path in find_images(tmp_path / "3")) == images

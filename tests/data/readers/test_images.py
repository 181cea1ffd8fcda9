import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from dataset_files import coco, write, write_images
from PIL import Image, ImageOps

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


def test_jpeg():
    plain = encode(Image.fromarray(RGB), "JPEG")
    np.testing.assert_array_equal(read_image(plain), Image.open(io.BytesIO(plain)))
    cmyk = encode(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=100)
    np.testing.assert_allclose(read_image(cmyk).astype(int), RGB, atol=2)


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(format_, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(Image.fromarray(RGB), format_, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert upright.shape[:2] == image_size(data) == ((10, 6) if 5 <= orientation <= 8 else (6, 10))
    np.testing.assert_array_equal(read_image(data), upright)


def png_claiming(side):
    data = encode(Image.fromarray(RGB), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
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
    with pytest.raises(UserError, match="matches no file"):
        find_images(str(tmp_path / "*.jpg"))
    with pytest.raises(UserError, match="holds no images"):
        find_images(str(tmp_path / "*/*.txt"))

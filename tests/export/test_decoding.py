import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from serving_client import encode, with_orientation

from ctx_tf.data.images import read_image
from ctx_tf.export.decoding import Status, decode

LIMIT = 50 * 70
NOISE = np.random.default_rng(0).integers(0, 256, (21, 34, 4), np.uint8)
RGB, RGBA = Image.fromarray(NOISE[..., :3]), Image.fromarray(NOISE)
KINDS = [
    ("JPEG", {}),
    ("JPEG", {"progressive": True}),
    ("PNG", {}),
    ("BMP", {}),
    ("WEBP", {}),
    ("WEBP", {"lossless": True}),
    ("WEBP", {"xmp": b"<x/>"}),
]


@pytest.fixture(scope="module")
def run():
    function = tf.function(lambda x: decode(x, LIMIT), [tf.TensorSpec([], tf.string)], False)

    def run(data):
        status, pixels = function(data)
        return Status(int(status)), pixels.numpy()

    return run


def assert_as_read_image(run, data, tolerance=0):
    status, pixels = run(data)
    assert status == Status.OK
    expected = read_image(data).astype(int)
    np.testing.assert_allclose(pixels.astype(int), expected, rtol=0, atol=tolerance, strict=True)


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def deep_colour_png():
    rows = b"".join(b"\0" + row.repeat(2).tobytes()[::-1][1:] + b"\7" for row in NOISE[..., :3])
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 34, 21, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def top_down_bmp():
    data = encode(RGB, "BMP")
    return data[:22] + struct.pack("<i", -RGB.height) + data[26:]


def masked_bmp(masks):
    rows = np.asarray(RGBA)[::-1].tobytes()
    file = struct.pack("<2sI4xI", b"BM", 66 + len(rows), 66)
    return file + struct.pack("<I2i2H2I16x3I", 40, *RGBA.size, 1, 32, 3, len(rows), *masks) + rows


FILES = {
    **{f"{name} {options}": encode(RGB, name, **options) for name, options in KINDS},
    "JPEG, full chroma": encode(RGB, "JPEG", subsampling=0),
    "JPEG, grey": encode(RGB.convert("L"), "JPEG"),
    "JPEG, a video after it": encode(RGB, "JPEG") + NOISE.tobytes(),
    "JPEG, two pictures": encode(RGB, "MPO", save_all=True, append_images=[RGB.rotate(90)]),
    "PNG, alpha": encode(RGBA, "PNG"),
    "PNG, grey": encode(RGB.convert("L"), "PNG"),
    "PNG, grey and alpha": encode(RGBA.convert("LA"), "PNG"),
    "PNG, 1 bit": encode(RGB.convert("1"), "PNG"),
    "PNG, 16 colours": encode(RGB.quantize(16), "PNG"),
    "PNG, palette with alpha": encode(RGB.quantize(), "PNG", transparency=bytes(range(256))),
    "PNG, a clear colour": encode(RGB, "PNG", transparency=RGB.getpixel((0, 0))),
    "PNG, 16-bit grey": encode(Image.fromarray(NOISE.view(np.uint16)[..., 0]), "PNG"),
    "PNG, 16-bit colour": deep_colour_png(),
    "PNG, animated": encode(RGB, "PNG", save_all=True, append_images=[RGB.rotate(90)]),
    "PNG, one pixel": encode(RGB.resize((1, 1)), "PNG"),
    "WebP, alpha": encode(RGBA, "WEBP"),
    "BMP, alpha": encode(RGBA, "BMP"),
    "BMP, grey": encode(RGB.convert("L"), "BMP"),
    "BMP, palette": encode(RGB.quantize(100), "BMP"),
    "BMP, padded": encode(RGB, "BMP") + b"\0\0",
    "BMP, top row first": top_down_bmp(),
    "BMP, masks": masked_bmp([0xFF0000, 0xFF00, 0xFF]),
}


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_those_of_read_image(run, name):
    assert_as_read_image(run, FILES[name])


def test_cmyk_differs_by_rounding_only(run):
    assert_as_read_image(run, encode(Image.frombytes("CMYK", RGB.size, NOISE), "JPEG"), 1)


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("endian", "<>")
def test_exif_orientation(run, format_, endian):
    for orientation in range(10):
        data = encode(RGB, format_, exif=with_orientation(orientation, endian))
        assert read_image(data).shape[0] == (RGB.width if 5 <= orientation <= 8 else RGB.height)
        assert_as_read_image(run, data)


@pytest.mark.parametrize("xmp", [b'\xff<a tiff:Orientation="6"/>', b"<tiff:Orientation>8</a>"])
@pytest.mark.parametrize("format_", ["JPEG", "WEBP"])
def test_xmp_orientation_counts_where_exif_has_none(run, format_, xmp):
    for exif, height in (b"", RGB.width), (with_orientation(1), RGB.height):
        data = encode(RGB, format_, xmp=xmp, exif=exif)
        assert read_image(data).shape[0] == height
        assert_as_read_image(run, data)


def test_xmp_orientation_in_png(run):
    data = FILES["PNG {}"]
    text = chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="6"/>')
    data = data[:33] + text + data[33:]
    assert read_image(data).shape[0] == RGB.width
    assert_as_read_image(run, data)


def test_exif_is_found_past_other_segments_and_not_inside_them(run):
    inner = encode(RGB.resize((4, 4)), "JPEG", exif=with_orientation(3))
    before = b"\xff\xe2" + struct.pack(">H", len(inner) + 2) + inner + b"\0\0\xff\xff"
    data = b"\xff\xd8" + before + encode(RGB, "JPEG", exif=with_orientation(6))[2:]
    assert read_image(data).shape[0] == RGB.width
    assert_as_read_image(run, data)


def test_orientation_stored_as_a_long(run):
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x0112, 4, 1, 6, 0)
    data = encode(RGB, "JPEG", exif=exif)
    assert read_image(data).shape[0] == RGB.width
    assert_as_read_image(run, data)


@pytest.mark.parametrize("tiff", [b"", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff\1\x12"])
def test_unreadable_exif_means_upright(run, tiff):
    status, pixels = run(encode(RGB, "JPEG", exif=b"Exif\0\0" + tiff))
    assert status == Status.OK
    np.testing.assert_array_equal(pixels, read_image(FILES["JPEG {}"]))


def test_what_is_not_a_readable_kind_of_image(run):
    assert run(b"")[0] == Status.EMPTY
    others = [b"\xff", b"<html>", b"BMW", b"RIFF\0\0\0\0WAVEfmt ", NOISE.tobytes()]
    others += [encode(RGB, "GIF"), encode(RGB, "TIFF"), encode(RGB.convert("1"), "BMP")]
    others += [masked_bmp([0xFF, 0xFF00, 0xFF0000])]
    others += [encode(RGB, "WEBP", save_all=True, append_images=[RGB.rotate(90)])]
    assert {run(data)[0] for data in others} == {Status.UNKNOWN_FORMAT}


@pytest.mark.parametrize(("format_", "options"), KINDS)
def test_the_size_limit_is_read_from_the_header(run, format_, options):
    assert run(encode(RGB.resize((50, 70)), format_, **options))[0] == Status.OK
    for size in (51, 70), (50, 71):
        data = encode(RGB.resize(size), format_, **options)
        assert run(data)[0] == run(data[: len(data) * 3 // 4])[0] == Status.TOO_LARGE


def test_a_stated_size_that_would_overflow(run):
    data = FILES["PNG {}"]
    assert run(data[:16] + b"\xff" * 8 + data[24:])[0] == Status.TOO_LARGE


@pytest.mark.parametrize(("format_", "options"), KINDS)
def test_a_file_cut_short_is_damaged(run, format_, options):
    data = encode(RGB, format_, **options)
    for end in 40, len(data) // 2, len(data) - 30:
        assert run(data[:end])[0] == Status.DAMAGED


def test_changed_bytes_never_raise(run):
    rng, seen = np.random.default_rng(0), set()
    for format_, options in KINDS:
        data = np.frombuffer(encode(RGB, format_, exif=with_orientation(6), **options), np.uint8)
        for reach in [60, 200, len(data)] * 5:
            changed = data.copy()
            changed[rng.integers(0, reach, 2)] = rng.integers(0, 256, 2)
            status, pixels = run(changed.tobytes())
            assert (status == Status.OK) == (0 < pixels.size <= 3 * LIMIT)
            seen.add(status)
    assert seen >= {Status.OK, Status.DAMAGED, Status.TOO_LARGE}

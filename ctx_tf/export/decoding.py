"""Decoding with graph ops, to the pixels that `read_image` gives. A bad input raises no error."""

import enum
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.export import headers
from ctx_tf.export.headers import has, number

_BMP_PLAIN, _BMP_MASKED = 0, 3
_BMP_USUAL_MASKS = b"\0\0\xff\0" b"\0\xff\0\0" b"\xff\0\0\0"  # fmt: skip


class Status(enum.IntEnum):
    OK = 0
    EMPTY = 1
    UNKNOWN_FORMAT = 2
    TOO_LARGE = 3
    DAMAGED = 4
    BAD_BOXES = 5


class Checked(NamedTuple):
    status: tf.Tensor
    pixels: tf.Tensor
    """uint8 [H, W, 3], upright. Of no use unless the status is OK."""


def check(pixels: tf.Tensor, max_pixels: int) -> Checked:
    """For an image that arrives decoded."""
    count = tf.reduce_prod(tf.shape(pixels, tf.int64)[:2])
    status = tf.where(count > max_pixels, int(Status.TOO_LARGE), int(Status.OK))
    return Checked(tf.where(count == 0, int(Status.EMPTY), status), pixels)


def decode(data: tf.Tensor, max_pixels: int) -> Checked:
    """Decodes a scalar string, unless its header states more than `max_pixels`."""

    def read(kind: _Format) -> tuple[Checked, tf.Tensor]:
        return tf.cond(
            kind.pixel_count(data) > max_pixels,
            partial(refuse, Status.TOO_LARGE),
            lambda: (decoded(kind), kind.orientation(data)),
        )

    def decoded(kind: _Format) -> Checked:
        pixels = _attempt(kind.decode, data, _no_pixels())
        failed = tf.shape(pixels)[0] == 0
        return Checked(tf.where(failed, int(Status.DAMAGED), int(Status.OK)), pixels)

    def refuse(status: Status) -> tuple[Checked, tf.Tensor]:
        return Checked(tf.constant(int(status)), _no_pixels()), _no_orientation(data)

    cases = [(data == b"", partial(refuse, Status.EMPTY))]
    cases += [(kind.matches(data), partial(read, kind)) for kind in _FORMATS]
    (status, pixels), orientation = tf.case(cases, partial(refuse, Status.UNKNOWN_FORMAT))
    return Checked(status, _upright(pixels, orientation))


def _attempt(function: Callable, data: tf.Tensor, fallback: tf.Tensor) -> tf.Tensor:
    """`function(data)`, or `fallback` if it fails. Only a dataset can catch an op's error."""
    result = tf.data.Dataset.from_tensors(data).map(function).ignore_errors()
    return result.concatenate(tf.data.Dataset.from_tensors(fallback)).take(1).get_single_element()


def _upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turned(image: tf.Tensor, orientations: list[int], turn: Callable) -> tf.Tensor:
        wanted = tf.reduce_any(orientation == orientations)
        return tf.cond(wanted, lambda: turn(image), lambda: image)

    pixels = turned(pixels, [5, 6, 7, 8], partial(tf.transpose, perm=[1, 0, 2]))
    pixels = turned(pixels, [2, 3, 6, 7], partial(tf.reverse, axis=[1]))
    return turned(pixels, [3, 4, 7, 8], partial(tf.reverse, axis=[0]))


def _no_pixels() -> tf.Tensor:
    return tf.zeros([0, 0, 3], tf.uint8)


def _no_orientation(data: tf.Tensor) -> tf.Tensor:
    return tf.zeros([], tf.int64)


def _jpeg_pixel_count(data: tf.Tensor) -> tf.Tensor:
    shape = _attempt(lambda x: tf.io.extract_jpeg_shape(x), data, tf.zeros([3], tf.int32))
    return _area(shape[0], shape[1])


def _is_webp(data: tf.Tensor) -> tf.Tensor:
    """Not animations: asked for the first frame of one, TensorFlow can crash the process."""
    animated = has(data, b"VP8X", 12) & (number(data, 20, 1) // 2 % 2 == 1)
    return has(data, b"RIFF") & has(data, b"WEBPVP8", 8) & ~animated


def _webp_pixel_count(data: tf.Tensor) -> tf.Tensor:
    """The first chunk is of one of three kinds, each with the size in its own place."""
    lossy = _area(number(data, 26, 2) % 2**14, number(data, 28, 2) % 2**14)
    packed = number(data, 21, 4)
    lossless = _area(packed % 2**14 + 1, packed // 2**14 % 2**14 + 1)
    extended = _area(number(data, 24, 3) + 1, number(data, 27, 3) + 1)
    return tf.where(
        has(data, b"VP8X", 12), extended, tf.where(has(data, b"VP8L", 12), lossless, lossy)
    )


def _decode_webp(data: tf.Tensor) -> tf.Tensor:
    pixels = tf.io.decode_image(data, expand_animations=False)[..., :3]
    return tf.ensure_shape(pixels, [None, None, 3])


def _is_bmp(data: tf.Tensor) -> tf.Tensor:
    """Of the kinds that TensorFlow reads aright."""
    bits, packing = number(data, 28, 2), number(data, 30, 4)
    plain = (packing == _BMP_PLAIN) & tf.reduce_any(bits == [8, 24, 32])
    masked = (packing == _BMP_MASKED) & (bits == 32) & has(data, _BMP_USUAL_MASKS, 54)
    return has(data, b"BM") & (number(data, 14, 4) >= 40) & (plain | masked)


def _bmp_size(data: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    height = number(data, 22, 4)  # Negative where the top row comes first.
    return tf.minimum(height, 2**32 - height), number(data, 18, 4)


def _decode_bmp(data: tf.Tensor) -> tf.Tensor:
    """TensorFlow's decoder refuses bytes after the last row, and ignores the palette."""
    (height, width), bits = _bmp_size(data), number(data, 28, 2)
    end = number(data, 10, 4) + height * ((width * bits + 31) // 32 * 4)
    pixels = tf.io.decode_bmp(headers.part(data, 0, end), 3)

    def from_palette() -> tf.Tensor:
        palette = tf.reshape(headers.octets(data, 14 + number(data, 14, 4), 1024), [256, 4])
        return tf.gather(palette[:, 2::-1], tf.cast(pixels[..., 0], tf.int32))

    return tf.cond(bits == 8, from_palette, lambda: pixels)


def _area(height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """In floating point, where no stated size can overflow."""
    return tf.cast(height, tf.float64) * tf.cast(width, tf.float64)


class _Format(NamedTuple):
    """Functions of the encoded image."""

    matches: Callable[[tf.Tensor], tf.Tensor]
    pixel_count: Callable[[tf.Tensor], tf.Tensor]
    decode: Callable[[tf.Tensor], tf.Tensor]
    orientation: Callable[[tf.Tensor], tf.Tensor]


_FORMATS = (
    _Format(
        lambda data: has(data, b"\xff\xd8\xff"),
        _jpeg_pixel_count,
        lambda data: tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE"),
        lambda data: headers.orientation(data, headers.jpeg_segment, first=2),
    ),
    _Format(
        lambda data: has(data, b"\x89PNG\r\n\x1a\n") & has(data, b"IHDR", 12),
        lambda data: _area(number(data, 20, 4, big=True), number(data, 16, 4, big=True)),
        lambda data: tf.io.decode_png(data, 3),
        lambda data: headers.orientation(data, headers.png_segment, first=8),
    ),
    _Format(
        _is_webp,
        _webp_pixel_count,
        _decode_webp,
        lambda data: headers.orientation(data, headers.webp_segment, first=12),
    ),
    _Format(_is_bmp, lambda data: _area(*_bmp_size(data)), _decode_bmp, _no_orientation),
)

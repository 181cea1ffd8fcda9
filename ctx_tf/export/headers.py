"""Reading an encoded image's header with graph ops. `data` is a scalar string.

Nothing here fails on damaged data: past its end lie no text and the number 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

_MAX_SEGMENTS = 1024
_JPEG_METADATA, _JPEG_SCAN = b"\xff\xe1", 0xFFDA
_EXIF_PREFIX = b"Exif\0\0"
_ORIENTATION_TAG, _LONG_TYPE, _ENTRY_BYTES = 0x0112, 4, 12
_XMP_ORIENTATION = r'\C*?tiff:Orientation(?:="|>)([0-9])\C*|\C+'

type Integer = tf.Tensor | int


def length(data: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(data), tf.int64)


def part(data: tf.Tensor, start: Integer, count: Integer) -> tf.Tensor:
    start = tf.minimum(length(data), tf.cast(start, tf.int64))
    return tf.strings.substr(data, start, tf.cast(count, tf.int64))


def has(data: tf.Tensor, text: bytes, start: int = 0) -> tf.Tensor:
    return part(data, start, len(text)) == text


def octets(data: tf.Tensor, start: Integer, count: Integer) -> tf.Tensor:
    """uint8 [count]."""
    return tf.io.decode_raw(part(data, start, count), tf.uint8, fixed_length=count)


def number(data: tf.Tensor, start: Integer, count: int, big: tf.Tensor | bool = False) -> tf.Tensor:
    """The unsigned integer of `count` bytes as int64, little-endian unless `big`."""
    return _joined(tf.reshape(octets(data, start, count), [count]), big)


def _joined(digits: tf.Tensor, big: tf.Tensor | bool) -> tf.Tensor:
    places = [256**place for place in range(digits.shape[-1])]
    little_endian, big_endian = (tf.constant(x, tf.int64) for x in (places, places[::-1]))
    return tf.reduce_sum(tf.cast(digits, tf.int64) * tf.where(big, big_endian, little_endian), -1)


class Segment(NamedTuple):
    name: tf.Tensor
    body: tf.Tensor
    end: tf.Tensor
    """Where the next one starts, or the end of the file if no more metadata is to be read."""


def jpeg_segment(data: tf.Tensor, at: tf.Tensor) -> Segment:
    marker, size = number(data, at, 2, big=True), number(data, at + 2, 2, big=True)
    is_filler = (marker <= 0xFF00) | (marker == 0xFFFF)
    end = tf.where(marker == _JPEG_SCAN, length(data), tf.where(is_filler, at + 1, at + 2 + size))
    return Segment(part(data, at, 2), part(data, at + 4, tf.maximum(size - 2, 0)), end)


def png_segment(data: tf.Tensor, at: tf.Tensor) -> Segment:
    name, size = part(data, at + 4, 4), number(data, at, 4, big=True)
    end = tf.where(name == b"IDAT", length(data), at + 12 + size)
    return Segment(name, part(data, at + 8, size), end)


def webp_segment(data: tf.Tensor, at: tf.Tensor) -> Segment:
    size = number(data, at + 4, 4)
    return Segment(part(data, at, 4), part(data, at + 8, size), at + 8 + size + size % 2)


def orientation(
    data: tf.Tensor, segment_at: Callable[[tf.Tensor, tf.Tensor], Segment], first: int
) -> tf.Tensor:
    """The orientation in the EXIF data, or else in the XMP data, or else 0."""

    def step(at: tf.Tensor, tags: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        name, body, end = segment_at(data, at)
        is_metadata = tf.reduce_any(name == [_JPEG_METADATA, b"eXIf", b"iTXt", b"EXIF", b"XMP "])
        found = tf.cond(is_metadata, lambda: _tags(body), lambda: tags)
        return end, tf.where(tags > 0, tags, found)

    start = tf.constant(first, tf.int64), tf.zeros([2], tf.int64)
    _, tags = tf.while_loop(
        lambda at, _: at < length(data), step, start, maximum_iterations=_MAX_SEGMENTS
    )
    return tf.where(tags[0] > 0, tags[0], tags[1])


@tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
def _tags(body: tf.Tensor) -> tf.Tensor:
    """[2] the orientation that a segment gives as EXIF data and as XMP data, or 0."""
    digit = tf.strings.regex_replace(body, _XMP_ORIENTATION, r"\1")
    return tf.stack([_exif_orientation(body), tf.strings.to_number("0" + digit, tf.int64)])


def _exif_orientation(body: tf.Tensor) -> tf.Tensor:
    """EXIF data is a TIFF file, whose first directory is a table of tags."""
    tiff = part(body, tf.where(has(body, _EXIF_PREFIX), len(_EXIF_PREFIX), 0), length(body))
    big = has(tiff, b"MM\0*")
    directory = number(tiff, 4, 4, big)
    count = number(tiff, directory, 2, big) * tf.cast(big | has(tiff, b"II*\0"), tf.int64)
    table = tf.io.decode_raw(part(tiff, directory + 2, count * _ENTRY_BYTES), tf.uint8)
    table = tf.reshape(table[: tf.size(table) // _ENTRY_BYTES * _ENTRY_BYTES], [-1, _ENTRY_BYTES])
    tag, kind, short, long = (
        _joined(table[:, start:end], big) for start, end in ((0, 2), (2, 4), (8, 10), (8, 12))
    )
    values = tf.where(kind == _LONG_TYPE, long, short) * tf.cast(tag == _ORIENTATION_TAG, tf.int64)
    return tf.maximum(tf.reduce_max(values), 0)

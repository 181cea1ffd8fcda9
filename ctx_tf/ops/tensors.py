"""Small helpers for padded, batched tensors."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

_LITERT = ContextVar("litert", default="")


def in_xla() -> bool:
    """Whether the function being traced will be compiled. Some ops then need another kernel."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def in_litert() -> str:
    """The precision in which LiteRT will run the function being traced, or "" if it will not."""
    return _LITERT.get()


def needs_static_shapes() -> bool:
    """Whether no shape may depend on the values of a tensor."""
    return in_xla() or bool(in_litert())


@contextlib.contextmanager
def tracing_for_litert(precision: str) -> Iterator[None]:
    token = _LITERT.set(precision)
    try:
        yield
    finally:
        _LITERT.reset(token)


def shape_list(tensor: tf.Tensor) -> list[Any]:
    """The shape, with Python integers wherever they are known."""
    dynamic = tf.shape(tensor)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def batch_gather(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Each image's own rows: [B, N, ...] at [B, K] gives [B, K, ...]."""
    return tf.gather(values, indices, batch_dims=1)


def pad_rows(values: tf.Tensor, count: int, fill: float = 0) -> tf.Tensor:
    """Pads [B, N, ...] to at least `count` rows."""
    rows = shape_list(values)[1]
    missing = max(count - rows, 0) if isinstance(rows, int) else tf.maximum(count - rows, 0)
    paddings = [[0, 0], [0, missing]] + [[0, 0]] * (values.shape.rank - 2)
    return tf.pad(values, paddings, constant_values=tf.cast(fill, values.dtype))


def masked_top_k(scores: tf.Tensor, valid: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The indices [B, count] of the highest valid scores, in order, and which of them are real.

    Indices that are not real are 0.
    """
    lowest = tf.float32.min
    top = tf.math.top_k(pad_rows(tf.where(valid, scores, lowest), count, lowest), count)
    real = top.values > lowest
    return tf.where(real, top.indices, 0), real


def masked_sum(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """The sum for each image, [B], of the values where `mask` holds."""
    return tf.reduce_sum(tf.where(mask, values, 0.0), axis=list(range(1, values.shape.rank)))


def count_true(mask: tf.Tensor) -> tf.Tensor:
    """The number of true entries for each image, [B], but at least 1: a safe divisor."""
    return tf.maximum(masked_sum(tf.ones_like(mask, tf.float32), mask), 1.0)


def as_cells(maps: tf.Tensor, image_size: tf.Tensor, stride: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Maps [B, H, W, C] as [B, H * W, C], and which of those cells show some of their image."""
    batch, rows, columns, channels = shape_list(maps)
    down, across = (
        tf.range(count) * stride < image_size[:, axis, None]
        for axis, count in enumerate([rows, columns])
    )
    on_image = tf.reshape(down[:, :, None] & across[:, None], [batch, rows * columns])
    return tf.reshape(maps, [batch, rows * columns, channels]), on_image

"""Cropping many boxes from a batch of images, and working on the real ones alone. N crops."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ctx_tf.ops.images import MEAN
from ctx_tf.ops.tensors import needs_static_shapes, shape_list


def crop(
    images: tf.Tensor, which: tf.Tensor, windows: tf.Tensor, frames: tf.Tensor, size: Sequence[int]
) -> tf.Tensor:
    """Bilinear crops [N, *size, 3] of windows [N, 4] in the images that `which` [N] indexes.

    What lies outside a crop's frame [N, 4] gets the mean colour. A pixel on its edge is a blend, or
    a rounding error could switch a whole line.
    """
    (_, height, width, _), count = shape_list(images), shape_list(windows)[0]

    def resample(lines: tf.Tensor, first: tf.Tensor, length: Any, axis: int) -> list[tf.Tensor]:
        """Mixes lines, `length` a crop from its `first`. Also gives their share in the frame."""
        low, high, steps = windows[:, axis, None], windows[:, axis + 2, None], size[1 - axis]
        centres = low + (high - low) * (tf.range(steps, dtype=tf.float32) + 0.5) / steps
        depth = tf.minimum(centres - frames[:, axis, None], frames[:, axis + 2, None] - centres)
        inside = tf.clip_by_value(0.5 + depth * steps / (high - low + 1e-6), 0, 1)
        below = tf.floor(centres - 0.5)
        places = (tf.clip_by_value(tf.cast(below, tf.int32) + i, 0, length - 1) for i in (0, 1))
        before, after = (tf.cast(tf.gather(lines, first[:, None] + i), tf.float32) for i in places)
        mixed = before + (after - before) * tf.expand_dims(centres - 0.5 - below, 2)
        return [mixed, tf.expand_dims(inside, 2)]

    rows, down = resample(tf.reshape(images, [-1, width * 3]), which * height, height, 1)
    rows = (rows - tf.tile(MEAN, [width])) * down
    columns = tf.reshape(tf.transpose(rows, [0, 2, 1]), [-1, 3 * size[0]])
    columns, across = resample(columns, tf.range(count) * width, width, 0)
    rows = tf.transpose(tf.reshape(columns * across, [count, size[1] * 3, size[0]]), [0, 2, 1])
    return tf.reshape(rows + tf.tile(MEAN, [size[1]]), [count, *size, 3])


def map_in_chunks(
    function: Callable[[tf.Tensor], Any], valid: tf.Tensor, spec: Any, chunk: int
) -> Any:
    """[B, P, *spec.shape]: `function` of the indices [n, 2] that `valid` [B, P] marks, else zeros.

    It takes a chunk at a time, so time follows the number of real rows and memory does not. The
    function may give a nest of tensors, for which `spec` is a nest too.
    """
    batch, rows = shape_list(valid)
    flat = tf.cast(tf.reshape(valid, [-1]), tf.int32)
    order = tf.pad(tf.math.top_k(flat, batch * rows).indices, [[0, chunk]])
    count = tf.reduce_sum(flat)

    def step(start: tf.Tensor, results: Any) -> tuple[tf.Tensor, Any]:
        size = chunk if needs_static_shapes() else tf.minimum(chunk, count - start)
        places = start + tf.range(size)
        chosen = tf.gather(order, places)
        values = function(tf.stack([chosen // rows, chosen % rows], axis=1))
        targets = tf.where(places < count, chosen, batch * rows)[:, None]
        return start + chunk, tf.nest.map_structure(
            lambda old, new: tf.tensor_scatter_nd_update(old, targets, new), results, values
        )

    # The last row takes the surplus.
    zeros = tf.nest.map_structure(lambda s: tf.zeros([batch * rows + 1, *s.shape], s.dtype), spec)
    _, results = tf.while_loop(
        lambda start, _: start < count, step, (0, zeros), parallel_iterations=1
    )
    return tf.nest.map_structure(lambda x: tf.reshape(x[:-1], [batch, rows, *x.shape[1:]]), results)


def on_valid(function: Callable[..., Any], valid: tf.Tensor, *inputs: tf.Tensor) -> Any:
    """`function` of inputs [B, P, ...] as rows [n, ...]. A plain graph skips the padding.

    Unlike `map_in_chunks` it has a gradient. What it gives for padding means nothing.
    """
    shape = shape_list(valid)
    rows = [tf.reshape(x, [shape[0] * shape[1], *x.shape[2:]]) for x in inputs]
    if needs_static_shapes():
        outputs = function(*rows)
    else:
        real = tf.concat([[True], tf.reshape(valid, [-1])[1:]], axis=0)
        outputs = function(*(tf.gather(x, tf.where(real)[:, 0]) for x in rows))
        places = tf.cumsum(tf.cast(real, tf.int32)) - 1
        outputs = tf.nest.map_structure(lambda x: tf.gather(x, places), outputs)
    return tf.nest.map_structure(lambda x: tf.reshape(x, [*shape, *x.shape[1:]]), outputs)


def trim(valid: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
    """Cuts [B, P, ...] whose real rows come first to the longest image's, where shapes may vary."""
    if needs_static_shapes():
        return [valid, *values]
    rows = tf.maximum(tf.reduce_max(tf.reduce_sum(tf.cast(valid, tf.int32), axis=1)), 1)
    return [x[:, :rows] for x in (valid, *values)]

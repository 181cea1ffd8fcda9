"""ROI pooling by crop-and-resize-max. B images, N boxes, C channels.

A box is cut into size x size cells. Each cell is sampled bilinearly at the centres of a regular
samples x samples grid, and keeps the largest value. A map's entry (i, j) lies at the pixel position
((i + 0.5) * stride, (j + 0.5) * stride), and the map is zero outside.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import in_litert, needs_static_shapes, shape_list

CANONICAL_SIZE, CANONICAL_STRIDE = 224, 16
_BOXES_AT_ONCE = 48


def pack(levels: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """Stacks a pyramid, finest first, into one map with a border of zeros around each level.

    Returns it with the row [L] where each level starts; each starts in column 1.
    """
    width = shape_list(levels[0])[2]
    padded = [
        tf.pad(x, [[0, 0], [1, 1], [1, 1 + width - shape_list(x)[2]], [0, 0]]) for x in levels
    ]
    tops = tf.cumsum(tf.stack([shape_list(x)[1] for x in padded]), exclusive=True) + 1
    return tf.concat(padded, axis=1), tops


def read_cells(maps: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """The entries [B, N, Y, X, C] of maps [B, H, W, C] at rows [B, N, Y] and columns [B, N, X]."""
    return tf.gather_nd(tf.reshape(maps, [-1, maps.shape[-1]]), _flat_indices(maps, rows, columns))


def _flat_indices(maps: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """[B, N, Y, X, 1], into the maps as [B * H * W, C]."""
    batch, height, width, _ = shape_list(maps)
    rows += tf.range(batch)[:, None, None] * height
    return (rows[..., :, None] * width + columns[..., None, :])[..., None]


def choose_levels(boxes: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
    """The level [B, N] for each box: one coarser for each doubling of its size."""
    doublings = tf.math.log(tf.maximum(box_ops.area(boxes), 1.0) / CANONICAL_SIZE**2) / math.log(4)
    level = tf.floor(doublings + math.log2(CANONICAL_STRIDE / strides[0]) + 1e-5)
    return tf.clip_by_value(tf.cast(level, tf.int32), 0, len(strides) - 1)


def crop_and_resize_max(
    levels: Sequence[tf.Tensor], strides: Sequence[int], boxes: tf.Tensor, size: int, samples: int
) -> tf.Tensor:
    """Pools boxes [B, N, 4] from their levels [B, H, W, C] into [B, N, size, size, C]."""
    maps, tops = pack(levels)
    level = choose_levels(boxes, strides)
    stride = tf.gather(tf.constant(strides, tf.float32), level)[..., None]
    extents = tf.cast(tf.stack([tf.shape(x)[2:0:-1] for x in levels]), tf.float32)
    extent = tf.gather(extents, level)
    low, high = (tf.minimum(tf.nn.relu(x / stride), extent) for x in tf.split(boxes, 2, axis=-1))
    top = tf.cast(tf.gather(tops, level), tf.float32)
    step = (high - low) / (size * samples)
    first = low + step / 2 - 0.5 + tf.stack([tf.ones_like(top), top], axis=-1)
    kernel = _by_gathers if needs_static_shapes() else _by_crop_and_resize
    if in_litert() == "int8" and boxes.shape[0] == 1:
        kernel = _by_sums
    return kernel(maps, tf.stop_gradient(first), tf.stop_gradient(step), size, samples)


def _by_crop_and_resize(
    maps: tf.Tensor, first: tf.Tensor, step: tf.Tensor, size: int, samples: int
) -> tf.Tensor:
    (batch, count, _), (_, height, width, channels) = shape_list(first), shape_list(maps)
    points = size * samples
    ends = tf.stack([first, first + step * (points - 1)], axis=-2)[..., ::-1]
    ends /= tf.cast(tf.stack([height, width]) - 1, tf.float32)
    ends, source = tf.reshape(ends, [-1, 4]), tf.cast(maps, tf.float32)
    images = tf.repeat(tf.range(batch), count)

    def pool(rows: slice) -> tf.Tensor:
        crops = tf.image.crop_and_resize(source, ends[rows], images[rows], [points, points])
        return tf.nn.max_pool2d(crops, samples, samples, "VALID") if samples > 1 else crops

    # A few boxes' samples stay in the CPU's cache, which halves the time. Each group would need a
    # gradient as large as all the maps, so batches go whole.
    groups = [slice(None)]
    if first.shape[0] == 1 and isinstance(count, int) and count > _BOXES_AT_ONCE:
        groups = [slice(start, start + _BOXES_AT_ONCE) for start in range(0, count, _BOXES_AT_ONCE)]
    pooled = tf.concat([pool(rows) for rows in groups], axis=0)
    return tf.cast(tf.reshape(pooled, [batch, count, size, size, channels]), maps.dtype)


def _by_sums(
    maps: tf.Tensor, first: tf.Tensor, step: tf.Tensor, size: int, samples: int
) -> tf.Tensor:
    """For one image in int8, which adds far faster than it multiplies.

    A sample is the mean of four entries, among which each neighbour comes up about as often as its
    bilinear weight says. That moves the sample by at most an eighth of a cell.
    """
    count, (_, _, width, channels) = shape_list(first)[1], shape_list(maps)
    points = tf.range(size * samples, dtype=tf.float32)
    x, y = (first[0, :, axis, None] + step[0, :, axis, None] * points for axis in (0, 1))
    entries = tf.reshape(maps, [-1, channels])

    def read(across: float, down: float) -> tf.Tensor:
        cells = tf.floor(y + down)[:, :, None] * tf.cast(width, tf.float32)
        return tf.gather(entries, tf.cast(cells + tf.floor(x + across)[:, None], tf.int32))

    total = (read(1 / 8, 3 / 8) + read(3 / 8, 7 / 8)) + (read(5 / 8, 1 / 8) + read(7 / 8, 5 / 8))
    pooled = tf.nn.max_pool2d(total, samples, samples, "VALID")
    return tf.reshape(pooled, [1, count, size, size, channels]) / 4


def _by_gathers(
    maps: tf.Tensor, first: tf.Tensor, step: tf.Tensor, size: int, samples: int
) -> tf.Tensor:
    def neighbours(axis: int, offset: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
        points = tf.range(size, dtype=tf.float32) * samples + offset
        position = first[..., axis, None] + step[..., axis, None] * points
        below = tf.floor(position)
        index, share = tf.cast(below, tf.int32), tf.cast(position - below, maps.dtype)
        return [(index, 1 - share), (index + 1, share)]

    # For each sample of a cell, the four entries around it and their weights.
    corners = [
        [
            (_flat_indices(maps, rows, columns), (wy[..., :, None] * wx[..., None, :])[..., None])
            for rows, wy in neighbours(1, down)
            for columns, wx in neighbours(0, across)
        ]
        for down, across in itertools.product(range(samples), repeat=2)
    ]

    @tf.custom_gradient
    def pool(entries: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        best, *others = (sum(tf.gather_nd(entries, i) * w for i, w in four) for four in corners)
        winner = tf.zeros_like(best, tf.int8)
        for sample, value in enumerate(others, 1):
            winner = tf.where(value > best, tf.cast(sample, tf.int8), winner)
            best = tf.maximum(best, value)

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            """Adds into one float32 buffer. Autodiff would fill a dense map for every gather."""
            total = tf.zeros_like(entries, tf.float32)
            for sample, four in enumerate(corners):
                won = tf.cast(tf.where(tf.equal(winner, sample), upstream, 0), tf.float32)
                indices, weights = map(tf.stack, zip(*four, strict=True))
                total = tf.tensor_scatter_nd_add(total, indices, won * tf.cast(weights, tf.float32))
            return tf.cast(total, entries.dtype)

        return best, gradient

    return pool(tf.reshape(maps, [-1, maps.shape[-1]]))

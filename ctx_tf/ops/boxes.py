"""Box geometry. Boxes are [..., 4] as (x1, y1, x2, y2) in pixels; sizes are (height, width)."""

import math

import tensorflow as tf

MIN_SIDE = 1e-2
"""Sides are taken as at least this long wherever they divide, so that padding stays finite."""
MAX_LOG_SCALE = math.log(1000 / 16)


def centres(boxes: tf.Tensor) -> tf.Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sides(boxes: tf.Tensor) -> tf.Tensor:
    """(width, height), each at least MIN_SIDE."""
    return tf.maximum(boxes[..., 2:] - boxes[..., :2], MIN_SIDE)


def from_centres(centre: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    return tf.concat([centre - side / 2, centre + side / 2], axis=-1)


def area(boxes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_prod(tf.maximum(boxes[..., 2:] - boxes[..., :2], 0.0), axis=-1)


def enlarge(boxes: tf.Tensor, factor: float) -> tf.Tensor:
    return from_centres(centres(boxes), sides(boxes) * factor)


def whole(image_size: tf.Tensor) -> tf.Tensor:
    """The box [B, 1, 4] of each whole image, from sizes [B, 2]."""
    corner = tf.cast(image_size, tf.float32)[:, None, ::-1]
    return tf.concat([tf.zeros_like(corner), corner], axis=-1)


def clip(boxes: tf.Tensor, image_size: tf.Tensor) -> tf.Tensor:
    """Cuts boxes [B, N, 4] at the borders of their images."""
    corner = whole(image_size)[..., 2:]
    return tf.minimum(tf.maximum(boxes, 0.0), tf.concat([corner, corner], axis=-1))


def rescale(boxes: tf.Tensor, image_size: tf.Tensor, new_size: tf.Tensor) -> tf.Tensor:
    """Boxes [B, N, 4] on their images resized to `new_size`, and cut at the borders."""
    scale = whole(new_size)[..., 2:] / whole(image_size)[..., 2:]
    return clip(boxes * tf.tile(scale, [1, 1, 2]), new_size)


def intersection(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The shared areas [..., N, M] of boxes [..., N, 4] and [..., M, 4]."""

    def overlap(axis: int) -> tf.Tensor:
        low = tf.maximum(first[..., :, None, axis], second[..., None, :, axis])
        high = tf.minimum(first[..., :, None, axis + 2], second[..., None, :, axis + 2])
        return tf.nn.relu(high - low)

    return overlap(0) * overlap(1)


def iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Intersection over union, [..., N, M]. It is 0 for empty boxes."""
    shared = intersection(first, second)
    union = area(first)[..., :, None] + area(second)[..., None, :] - shared
    return tf.math.divide_no_nan(shared, union)


def coverage(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The share [..., N, M] of each of the first boxes that lies in each of the second."""
    return tf.math.divide_no_nan(intersection(first, second), area(first)[..., None])


def encode(boxes: tf.Tensor, references: tf.Tensor) -> tf.Tensor:
    """(dx / w, dy / h, log width ratio, log height ratio), relative to the references."""
    side = sides(references)
    shift = (centres(boxes) - centres(references)) / side
    return tf.concat([shift, tf.math.log(sides(boxes) / side)], axis=-1)


def decode(deltas: tf.Tensor, references: tf.Tensor) -> tf.Tensor:
    """The inverse of `encode`, with growth limited so that it cannot overflow."""
    side = sides(references)
    growth = tf.exp(tf.minimum(deltas[..., 2:], MAX_LOG_SCALE))
    return from_centres(centres(references) + deltas[..., :2] * side, side * growth)

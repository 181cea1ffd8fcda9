"""The spatial relations R_k(c, b) of section 5.2. B images, N boxes, T context regions."""

from collections.abc import Sequence

import tensorflow as tf

from ctx_tf.ops import boxes as box_ops

OVERLAP_TOLERANCE = 1e-4
"""Lets a box reach the overlap threshold 1.0 with itself despite rounding."""


def layout(boxes: tf.Tensor, regions: tf.Tensor) -> tf.Tensor:
    """[B, N, T, 4]: each box's damped displacement and log size, in units of each region."""
    return damp(box_ops.encode(boxes[:, :, None], regions[:, None]))


def damp(deltas: tf.Tensor) -> tf.Tensor:
    """`box_ops.encode`'s deltas with far displacements drawn in."""
    shift, scale = tf.split(deltas, 2, axis=-1)
    return tf.concat([tf.sign(shift) * tf.math.log1p(tf.abs(shift)), scale], axis=-1)


def nearest_cluster(layouts: tf.Tensor, centres: tf.Tensor) -> tf.Tensor:
    """The index [...] of the nearest of the centres [K, 4] to each layout [..., 4]."""
    closeness = tf.tensordot(layouts, tf.transpose(centres), 1) - tf.reduce_sum(centres**2, 1) / 2
    return tf.argmax(closeness, axis=-1, output_type=tf.int32)


def overlap_level(boxes: tf.Tensor, regions: tf.Tensor, thresholds: Sequence[float]) -> tf.Tensor:
    """[B, N, T]: how many of the rising thresholds each pair's IoU reaches."""
    overlaps = box_ops.iou(boxes, regions)[..., None] + OVERLAP_TOLERANCE
    return tf.reduce_sum(tf.cast(overlaps >= tf.constant(thresholds, tf.float32), tf.int32), -1)

"""Matching boxes to the ground truth and sampling them. B images, N boxes, G true boxes."""

from typing import NamedTuple

import tensorflow as tf

from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import masked_top_k, shape_list

CROWD_COVERAGE = 0.5
"""A box with more than this share inside a crowd region is never background."""
_OBJECTS_AT_ONCE = 16
"""Bounds the object-by-box tensors, however many objects an image has."""


class Truth(NamedTuple):
    """The padded ground truth, in canvas pixels."""

    boxes: tf.Tensor
    labels: tf.Tensor
    """[B, G] class indices from 0."""
    valid: tf.Tensor
    """[B, G] marks objects: neither padding nor crowd regions."""
    crowd: tf.Tensor
    owners: tf.Tensor
    """[B, G] index of each object's person, or -1."""
    truncated: tf.Tensor
    """[B, G] marks objects that augmentation cut, or robbed of an add-on."""


class Matches(NamedTuple):
    """Each is [B, N]. A box that is neither positive nor negative is ignored."""

    indices: tf.Tensor
    positive: tf.Tensor
    negative: tf.Tensor


def match(
    boxes: tf.Tensor,
    truth: Truth,
    positive_iou: float,
    negative_iou: tuple[float, float],
    keep_closest: bool = False,
) -> Matches:
    """Gives each box the object that it overlaps most.

    Args:
        positive_iou: The least IoU of a positive.
        negative_iou: A negative's IoU lies in [low, high).
        keep_closest: Also make each object's closest boxes positive, however little they overlap.
    """
    boxes = tf.stop_gradient(boxes)
    used = tf.reduce_any(truth.valid | truth.crowd, axis=0)
    end = tf.reduce_max(tf.where(used, tf.range(tf.size(used)) + 1, 0))

    def compare(
        start: tf.Tensor, top: tf.Tensor, best: tf.Tensor, closest: tf.Tensor, in_crowd: tf.Tensor
    ) -> list[tf.Tensor]:
        """Takes in the next few true boxes. Past the end, the last is repeated."""
        rows = tf.minimum(start + tf.range(_OBJECTS_AT_ONCE), end - 1)
        objects, valid, crowd = (
            tf.gather(x, rows, axis=1) for x in (truth.boxes, truth.valid, truth.crowd)
        )
        overlaps = box_ops.iou(objects, boxes) * tf.cast(valid, tf.float32)[..., None]
        most = tf.reduce_max(overlaps, axis=1)
        best = tf.where(most > top, start + tf.argmax(overlaps, 1, tf.int32), best)
        if keep_closest:
            least = tf.maximum(tf.reduce_max(overlaps, axis=2, keepdims=True) - 1e-6, 1e-6)
            closest |= tf.reduce_any(overlaps >= least, axis=1)
        shared = box_ops.intersection(objects, boxes)
        inside = shared > CROWD_COVERAGE * box_ops.area(boxes)[:, None]
        in_crowd |= tf.reduce_any(inside & crowd[..., None], axis=1)
        return [start + _OBJECTS_AT_ONCE, tf.maximum(top, most), best, closest, in_crowd]

    shape = shape_list(truth.boxes)[0], shape_list(boxes)[1]
    zeros = [tf.zeros(shape, dtype) for dtype in (tf.float32, tf.int32, tf.bool, tf.bool)]
    _, top, best, closest, in_crowd = tf.while_loop(
        lambda start, *_: start < end, compare, [0, *zeros], parallel_iterations=1
    )
    positive = (top >= positive_iou) | closest
    negative = (top >= negative_iou[0]) & (top < negative_iou[1]) & ~positive & ~in_crowd
    return Matches(best, positive, negative)


def uniform(seeds: tf.Tensor, shape: list[int | tf.Tensor]) -> tf.Tensor:
    """Noise [B, *shape] in [0, 1), where an image's row depends on its own seed [B, 2] alone."""
    return tf.stack([tf.random.stateless_uniform(shape, seed) for seed in tf.unstack(seeds)])


def sample(
    positive: tf.Tensor, negative: tf.Tensor, count: int, positive_share: float, seeds: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Draws `count` boxes an image: positives up to their share, then negatives.

    Returns indices [B, count], positives first, and which of them are real.
    """
    noise = uniform(seeds, [shape_list(positive)[1]])
    first, first_real = masked_top_k(noise, positive, int(count * positive_share))
    rest, rest_real = masked_top_k(noise, negative, count)
    indices = tf.concat([first, rest], axis=1)
    order = -tf.broadcast_to(tf.range(indices.shape[1], dtype=tf.float32), tf.shape(indices))
    chosen, real = masked_top_k(order, tf.concat([first_real, rest_real], axis=1), count)
    return tf.gather(indices, chosen, batch_dims=1), real

"""Joining the close look's boxes to the detector's. B images, D detections, M looked-at boxes."""

import tensorflow as tf

from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.nms import gather_kept, nms
from ctx_tf.ops.tensors import batch_gather, masked_top_k, shape_list
from ctx_tf.structures.tensors import PaddedDetections

_SAME_OBJECT_IOU = 0.4
_DUPLICATE_IOU = 0.5
_LEAST_SCORE = 0.004


def join(
    found: PaddedDetections,
    boxes: tf.Tensor,
    scores: tf.Tensor,
    labels: tf.Tensor,
    weights: tf.Tensor,
) -> PaddedDetections:
    """Each object gets the weighted mean of its two scores, and the box that they weigh out.

    A source that did not find it counts with a score of 0.

    Args:
        boxes: [B, M, 4], with their scores and class indices.
        weights: [B, K] the close look's share of the score for each class.
    """
    count = shape_list(found.valid)[1]
    top, real = masked_top_k(scores, scores >= _LEAST_SCORE, 2 * count)
    boxes, scores, labels = (gather_kept(x, top, real) for x in (boxes, scores, labels))
    kept, real = nms(boxes, scores, real, _DUPLICATE_IOU, count, labels)
    boxes, scores, labels = (gather_kept(x, kept, real) for x in (boxes, scores, labels))

    rivals = (found.labels[..., None] == labels[:, None]) & found.valid[..., None] & real[:, None]
    overlaps = tf.where(rivals, box_ops.iou(found.boxes, boxes), 0.0)
    partner = tf.argmax(overlaps, axis=-1, output_type=tf.int32)
    claims = tf.one_hot(partner, count) * tf.cast(overlaps >= _SAME_OBJECT_IOU, tf.float32)
    claims *= tf.cast(tf.cumsum(claims, axis=1) == 1, tf.float32)  # The best detection's stands.

    scores *= batch_gather(weights, labels)
    own = found.scores * (1 - batch_gather(weights, found.labels))
    other = batch_gather(scores, partner) * tf.reduce_max(claims, axis=-1)
    share = tf.math.divide_no_nan(other, own + other)[..., None]
    moved = found.boxes + share * (batch_gather(boxes, partner) - found.boxes)
    unclaimed = real & (tf.reduce_max(claims, axis=1) == 0) & (scores > 0)
    pairs = (
        (moved, boxes),
        (own + other, scores),
        (found.labels, labels),
        (found.regions, 0 * labels),
    )
    fields = [tf.concat(pair, axis=1) for pair in pairs]
    kept, valid = masked_top_k(fields[1], tf.concat([found.valid, unclaimed], axis=1), count)
    return PaddedDetections.unlinked(*(gather_kept(x, kept, valid) for x in fields), valid)  # type: ignore[call-arg]

"""Greedy non-maximum suppression with static shapes. B images, N candidates."""

import tensorflow as tf

from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import batch_gather, in_xla, masked_top_k, shape_list

_GROUPS_A_ROW = 32


def nms(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    valid: tf.Tensor,
    threshold: float,
    count: int,
    groups: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The indices [B, count] of the boxes kept, best first, and which of them are real.

    A box is dropped where its IoU with a better, kept box is above `threshold`. With `groups`
    [B, N], only boxes of one group compete.
    """
    if groups is None:
        groups = tf.zeros_like(scores, tf.int32)
    kernel = _by_fixed_point if in_xla() else _by_scan
    return kernel(boxes, scores, valid, threshold, count, groups)


def _by_fixed_point(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    valid: tf.Tensor,
    threshold: float,
    count: int,
    groups: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Iterates "kept unless a kept box beats it", whose one fixed point is the greedy answer."""
    place = tf.range(shape_list(scores)[1])
    mine, theirs = scores[:, :, None], scores[:, None, :]
    better = (theirs > mine) | ((theirs == mine) & (place[None, :] < place[:, None]))
    rivals = (box_ops.iou(boxes, boxes) > threshold) & (groups[:, :, None] == groups[:, None, :])
    beaten_by = tf.cast(better & rivals, tf.float32)

    def refine(kept: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        now = valid & (tf.linalg.matvec(beaten_by, tf.cast(kept, tf.float32)) == 0)
        return tf.ensure_shape(now, kept.shape), tf.reduce_any(now != kept)

    kept, _ = tf.while_loop(lambda _, changed: changed, refine, (valid, tf.constant(True)))
    return masked_top_k(scores, kept, count)


def _by_scan(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    valid: tf.Tensor,
    threshold: float,
    count: int,
    groups: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """TensorFlow's own kernel. Groups are moved apart on a grid, which keeps coordinates small."""
    cell = tf.cast(tf.stack([groups % _GROUPS_A_ROW, groups // _GROUPS_A_ROW] * 2, -1), tf.float32)
    extent = tf.reduce_max(boxes, [1, 2], True) - tf.reduce_min(boxes, [1, 2], True) + 1
    lowest = tf.float32.min

    def one_image(image: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        indices, found = tf.raw_ops.NonMaxSuppressionV4(
            boxes=image[0],
            scores=image[1],
            max_output_size=count,
            iou_threshold=threshold,
            score_threshold=lowest,
            pad_to_max_output_size=True,
        )
        return tf.ensure_shape(indices, [count]), tf.range(count) < found

    images = (boxes + cell * extent, tf.where(valid, scores, lowest))
    return tf.map_fn(one_image, images, fn_output_signature=(tf.int32, tf.bool))


def gather_kept(values: tf.Tensor, indices: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """The rows that `nms` chose, with zeros for padding."""
    rows = batch_gather(values, indices)
    mask = real[(...,) + (None,) * (rows.shape.rank - 2)]
    return tf.where(mask, rows, tf.zeros_like(rows))

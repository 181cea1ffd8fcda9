"""Greedy non-maximum suppression and box voting, with static shapes. B images, N candidates."""

import numpy as np
import tensorflow as tf

from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import batch_gather, in_litert, in_xla, masked_top_k, pad_rows, shape_list

_GROUPS_A_ROW = 32
_ROUNDS_A_CHECK = 4
"""A GPU waits for the host at each check of a loop's condition."""
_VOTE_POWER = 3
"""With a lower one, many poor duplicates outvote a good box."""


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
    if threshold >= 1:
        return masked_top_k(scores, valid, count)
    if groups is None:
        groups = tf.zeros_like(scores, tf.int32)
    if in_xla():
        return _by_fixed_point(boxes, scores, valid, threshold, count, groups)
    # Groups are moved apart on a grid, which keeps coordinates small.
    cell = tf.cast(tf.stack([groups % _GROUPS_A_ROW, groups // _GROUPS_A_ROW] * 2, -1), tf.float32)
    extent = tf.reduce_max(boxes, [1, 2], True) - tf.reduce_min(boxes, [1, 2], True) + 1
    kernel = _by_ranks if in_litert() else _by_scan
    return kernel(boxes + cell * extent, scores, valid, threshold, count)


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
    beaten_by = _as_bits(better & rivals)

    def refine(kept: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for _round in range(_ROUNDS_A_CHECK):
            winners = tf.bitwise.bitwise_and(beaten_by, _as_bits(kept)[:, None])
            before, kept = kept, valid & tf.reduce_all(winners == 0, axis=-1)
        return tf.ensure_shape(kept, valid.shape), tf.reduce_any(before != kept)

    kept, _ = tf.while_loop(lambda _, changed: changed, refine, (valid, tf.constant(True)))
    return masked_top_k(scores, kept, count)


def _as_bits(mask: tf.Tensor) -> tf.Tensor:
    """Packs the last axis into 32-bit words."""
    *leading, length = shape_list(mask)
    mask = tf.pad(mask, [[0, 0]] * len(leading) + [[0, -length % 32]])
    bits = tf.cast(tf.reshape(mask, [*leading, 32, -(-length // 32)]), tf.int32)
    return tf.reduce_sum(tf.bitwise.left_shift(bits, tf.range(32)[:, None]), axis=-2)


def _by_scan(
    boxes: tf.Tensor, scores: tf.Tensor, valid: tf.Tensor, threshold: float, count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """TensorFlow's own kernel."""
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

    # The GPU kernel fails without boxes, and ignores this threshold. It then returns masked boxes,
    # but only after all the others.
    boxes, valid = pad_rows(boxes, 1), pad_rows(valid, 1)
    images = boxes, tf.where(valid, pad_rows(scores, 1), lowest)
    if boxes.shape[0] == 1:  # LiteRT lacks the lists of `map_fn`.
        indices, real = (x[None] for x in one_image((images[0][0], images[1][0])))
    else:
        indices, real = tf.map_fn(one_image, images, fn_output_signature=(tf.int32, tf.bool))
    real &= batch_gather(valid, indices)
    return tf.where(real, indices, 0), real


def _by_ranks(
    boxes: tf.Tensor, scores: tf.Tensor, valid: tf.Tensor, threshold: float, count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The scan, made to give the same in LiteRT.

    That takes equal scores in any order, drops a box at the threshold itself, and repeats a box
    without area. So scores become ranks, and each such box a square of its own beside the rest.
    """
    length = shape_list(scores)[1]
    order, valid = masked_top_k(scores, valid, length)
    boxes, ranks = batch_gather(boxes, order), -tf.range(length, dtype=tf.float32)[None]
    squares = tf.reduce_min(boxes) + 2 * ranks[..., None] - [2.0, 2.0, 1.0, 1.0]
    boxes = tf.where(box_ops.area(boxes)[..., None] > 0, boxes, squares)
    kept, real = _by_scan(boxes, ranks, valid, threshold + float(np.finfo("float32").eps), count)
    return tf.where(real, batch_gather(order, kept), 0), real


def gather_kept(values: tf.Tensor, indices: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """The rows that `nms` chose, with zeros for padding."""
    rows = batch_gather(values, indices)
    mask = real[(...,) + (None,) * (rows.shape.rank - 2)]
    return tf.where(mask, rows, tf.zeros_like(rows))


def vote(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    valid: tf.Tensor,
    groups: tf.Tensor,
    kept: tf.Tensor,
    threshold: float,
) -> tf.Tensor:
    """Moves each kept box to the mean of those in its group that overlap it above `threshold`.

    A box's weight is a power of its score times its IoU with the kept one. `kept` holds indices
    [B, D], and the result is [B, D, 4].
    """
    own = batch_gather(boxes, kept)
    overlaps = box_ops.iou(own, boxes)
    votes = (overlaps > threshold) & (batch_gather(groups, kept)[..., None] == groups[:, None])
    weights = tf.cast(votes & valid[:, None], tf.float32) * overlaps * scores[:, None]
    weights **= _VOTE_POWER
    # A product of matrices would be rounded on a GPU, by up to half a pixel.
    shifts = [
        tf.reduce_sum(weights * (boxes[:, None, :, axis] - own[..., axis, None]), axis=-1)
        for axis in range(4)
    ]
    total = tf.reduce_sum(weights, axis=-1, keepdims=True)
    return own + tf.math.divide_no_nan(tf.stack(shifts, axis=-1), total)

"""The window that is cropped around a person, and the views of true people that training adds.

B images, P people, G objects.
"""

import tensorflow as tf

from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.crops import trim
from ctx_tf.ops.matching import uniform
from ctx_tf.ops.tensors import batch_gather, masked_top_k, shape_list
from ctx_tf.structures.tensors import Tensors

_ENLARGEMENT = 1.2
_JITTER = 0.1
"""The most that a true box's side is moved, in its own lengths."""
_CUT_SHARE = 0.3
_LEAST_LEFT = 0.3


def windows_of(people: tf.Tensor) -> tf.Tensor:
    """Each box enlarged, and padded until it is at least as high as it is wide."""
    width, height = tf.unstack(box_ops.sides(people) * _ENLARGEMENT, axis=-1)
    # Do not scale an argument of this maximum: oneDNN's graph rewriter would make it a leaky ReLU.
    sides = tf.stack([width, tf.maximum(width, height)], axis=-1)
    return box_ops.from_centres(box_ops.centres(people), sides)


def to_crop(boxes: tf.Tensor, windows: tf.Tensor) -> tf.Tensor:
    return (boxes - _twice(windows[..., :2])) / _twice(box_ops.sides(windows))


def from_crop(boxes: tf.Tensor, windows: tf.Tensor) -> tf.Tensor:
    return boxes * _twice(box_ops.sides(windows)) + _twice(windows[..., :2])


def within(boxes: tf.Tensor, frames: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.maximum(boxes, _twice(frames[..., :2])), _twice(frames[..., 2:]))


def true_views(forward: ForwardPass, count: int) -> Tensors:
    """Up to `count` true people as jittered "boxes", with "valid" and the "frames" to crop from.

    Some frames end just short of one of the person's items, which teaches the head what cannot be
    judged. The draws follow from the labels alone, so that the crops can be cached.
    """
    truth, base = forward.truth, forward.base
    corners = tf.cast(tf.round(truth.boxes), tf.int32)
    seeds = tf.reduce_sum(corners[..., :2] + 7 * corners[..., 2:], axis=1)
    is_person = truth.valid & (truth.labels == base.classes.index(base.person))
    lots = uniform(seeds, shape_list(is_person)[1:])
    chosen, valid = masked_top_k(lots, is_person, count)
    people = batch_gather(truth.boxes, chosen)
    jitter, cut, depth = tf.split(uniform(seeds + 1, [count, 6]), [4, 1, 1], axis=-1)

    owned = (truth.owners[:, None] == chosen[..., None]) & truth.valid[:, None]
    item = batch_gather(truth.boxes, tf.argmax(tf.where(owned, lots[:, None], -1.0), axis=-1))
    # Moving a side of the frame past the item leaves this much of the person.
    past, inwards = tf.roll(item, 2, axis=-1), tf.constant([1.0, 1, -1, -1])
    left = (tf.roll(people, 2, axis=-1) - past) * inwards
    share = left / _twice(box_ops.sides(people))
    is_cut = tf.reduce_any(owned, -1, keepdims=True) & (cut < _CUT_SHARE) & (share > _LEAST_LEFT)
    is_cut &= tf.one_hot(tf.argmax(share, axis=-1), 4, True, False)
    frames = tf.where(
        is_cut, past + 0.3 * depth * left * inwards, box_ops.whole(forward.image_size)
    )
    boxes = within(people + _JITTER * (2 * jitter - 1) * _twice(box_ops.sides(people)), frames)
    valid, boxes, frames = trim(valid, boxes, frames)
    return {"boxes": boxes, "valid": valid, "frames": frames}


def _twice(pairs: tf.Tensor) -> tf.Tensor:
    return tf.concat([pairs, pairs], axis=-1)

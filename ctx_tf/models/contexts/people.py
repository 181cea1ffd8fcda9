"""Finding the people to look at, one box each. B images, P people."""

import tensorflow as tf

from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.models.heads.selection import Selection
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.nms import gather_kept, nms
from ctx_tf.ops.tensors import masked_top_k, shape_list
from ctx_tf.structures.tensors import PaddedDetections, Proposals, Tensors

_SAME_PERSON_IOU = 0.5
_PART_OF_ANOTHER = 0.8
"""A box with this share of it inside a better one is taken for part of that person."""
_ALREADY_FOUND = 0.5


def first_pass_people(forward: ForwardPass, selection: Selection) -> PaddedDetections:
    """The people whom the first pass finds among the proposals."""
    base, proposed = forward.base, forward.regions._replace(valid=forward.regions.proposed)
    label = base.classes.index(base.person)
    return selection.select(proposed, forward.first_pass, base.coder, forward.image_size, label)


def distinct_people(own: PaddedDetections, detr: Proposals | None, least: float) -> Tensors:
    """ "boxes" [B, P, 4], "scores" and "valid", real ones first.

    DETR's people come first. The first pass adds those whom it missed, as in a large crowd.
    """
    boxes, scores, valid, ranks = own.boxes, own.scores, own.valid, own.scores
    if detr is not None:
        chances = tf.nn.softmax(detr.logits)[..., 1]
        sure = chances >= least
        shared = box_ops.intersection(boxes, detr.boxes)
        smaller = tf.minimum(box_ops.area(boxes)[..., None], box_ops.area(detr.boxes)[:, None])
        valid &= ~tf.reduce_any((shared > _ALREADY_FOUND * smaller) & sure[:, None], axis=-1)
        pairs = (detr.boxes, boxes), (chances, scores), (sure, valid), (chances + 1, ranks)
        boxes, scores, valid, ranks = (tf.concat(pair, axis=1) for pair in pairs)
    count = shape_list(own.valid)[1]
    kept, valid = nms(boxes, ranks, valid, _SAME_PERSON_IOU, count)
    boxes, scores = gather_kept(boxes, kept, valid), gather_kept(scores, kept, valid)
    place = tf.range(count, dtype=tf.float32)
    is_part = (box_ops.coverage(boxes, boxes) > _PART_OF_ANOTHER) & (place < place[:, None])
    kept, valid = masked_top_k(
        tf.zeros_like(scores) - place, valid & ~tf.reduce_any(is_part, -1), count
    )
    boxes, scores = gather_kept(boxes, kept, valid), gather_kept(scores, kept, valid)
    return {"boxes": tf.stop_gradient(boxes), "scores": tf.stop_gradient(scores), "valid": valid}

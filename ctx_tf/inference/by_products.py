"""What a pass computes on its way, and `evaluate` scores besides its detections.

B images, N regions, K classes, P people, A add-on classes. Boxes are in the original's pixels.
"""

import tensorflow as tf

from ctx_tf.models import CloseLook, Detector, ForwardPass, LocalSceneContext
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import pad_rows
from ctx_tf.structures.tensors import Tensors


def by_products(detector: Detector, forward: ForwardPass) -> Tensors:
    """The "proposals" [B, N, 4], MIL's "presence" [B, K], and the close look's `guesses`."""
    regions, parts = forward.regions, detector.parts()
    proposals = regions.boxes * tf.cast(regions.proposed[..., None], tf.float32)
    found = {"proposals": box_ops.rescale(proposals, forward.image_size, forward.original_size)}
    if "mil" in parts:
        # This ranks as the probability does, and does not round to a tie as that nears 1.
        found["presence"] = -detector.context(LocalSceneContext).presence(forward).log_absent
    if isinstance(look := parts.get("add_ons"), CloseLook):
        most, seen = look.people.max_detections, forward["person"]
        found |= guesses(forward, {name: pad_rows(x, most) for name, x in seen.items()})
    return found


def guesses(forward: ForwardPass, expected: Tensors) -> Tensors:
    """An add-on predictor's "guessed_boxes" [B, P * A, 4] and "guessed_scores" [B, P, A]."""
    boxes = tf.reshape(expected["final"], [tf.shape(forward.image_size)[0], -1, 4])
    boxes = box_ops.rescale(boxes, forward.image_size, forward.original_size)
    return {"guessed_boxes": boxes, "guessed_scores": expected["confidences"]}

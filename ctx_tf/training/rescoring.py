"""The loss for correcting another detector's scores. B images, N regions, G objects."""

from collections.abc import Collection
from dataclasses import dataclass

import tensorflow as tf

from ctx_tf.models.detector import Detector
from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.models.proposals.files import IMPOSSIBLE
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import losses
from ctx_tf.ops.matching import match
from ctx_tf.ops.tensors import batch_gather, count_true, masked_sum, shape_list
from ctx_tf.settings import Share, configurable
from ctx_tf.structures.tensors import (
    Tensors,
)
from ctx_tf.training.objectives import Objective


@configurable
@dataclass(frozen=True)
class RescoringLoss(Objective):
    """Labels boxes as scoring does: each object has one right box, and duplicates are wrong.

    The right one is the box that the first pass ranks highest for the object's class, of those
    that overlap it by `iou`.

    Args:
        sure_iou: A right box's target rises from a half at `iou` to 1 at this overlap, so that
            tight boxes outrank loose ones.
    """

    iou: Share = 0.5
    sure_iou: Share = 0.9

    def depends_on(self, detector: Detector) -> Collection[str]:
        return ["final", *(context.name for context in detector.contexts)]

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        truth = forward.truth
        boxes, valid = forward.regions.boxes, forward.regions.valid
        first = tf.linalg.matrix_transpose(tf.nn.log_softmax(forward.first_pass.logits))
        logs, overlaps = batch_gather(first, truth.labels + 1), box_ops.iou(truth.boxes, boxes)
        fits = (overlaps >= self.iou) & (logs > IMPOSSIBLE / 2)
        fits &= truth.valid[..., None] & valid[:, None]
        winner = tf.argmax(tf.where(fits, logs, IMPOSSIBLE), axis=-1)
        overlaps = tf.where(
            fits & tf.one_hot(winner, shape_list(boxes)[1], True, False), overlaps, 0.0
        )
        labels, overlap = (
            batch_gather(truth.labels, tf.argmax(overlaps, 1)),
            tf.reduce_max(overlaps, 1),
        )
        right = overlap > 0
        tightness = tf.minimum((overlap - self.iou) / max(self.sure_iou - self.iou, 1e-6), 1.0)
        target = tf.where(right, (1 + tightness) / 2, 0.0)
        _, on_object, clear = match(boxes, truth, self.iou, (0.0, self.iou))
        used = (on_object | clear) & valid
        logits = forward.head_outputs.logits
        by_class = losses.class_nll(tf.where(right, labels + 1, 0), logits)
        by_background = losses.class_nll(tf.zeros_like(labels), logits)
        loss = target * by_class + (1 - target) * by_background
        return {"class": masked_sum(loss, used) / count_true(used)}

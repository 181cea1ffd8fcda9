"""From scored regions to detections. B images, N regions, K classes, D detections."""

from typing import Any, NamedTuple

import tensorflow as tf

from ctx_tf.layers.base import Part, configurable
from ctx_tf.models.heads.box_head import BoxCoder, Predictions
from ctx_tf.models.proposals.base import Proposals
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.nms import gather_kept, nms
from ctx_tf.ops.tensors import batch_gather, masked_top_k, shape_list

_CANDIDATES_A_DETECTION = 10


class Found(NamedTuple):
    """Detections in falling order of score and in canvas pixels. Padding is zero."""

    boxes: tf.Tensor
    scores: tf.Tensor
    labels: tf.Tensor
    """[B, D] class indices from 0."""
    regions: tf.Tensor
    """[B, D] index of the region that each came from."""
    valid: tf.Tensor


@configurable
class Selection(Part):
    """Class-wise NMS over the best (region, class) pairs."""

    def __init__(
        self,
        max_detections: int = 100,
        score_floor: float = 0.002,
        nms_iou: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "selection", **kwargs})
        self.max_detections, self.score_floor, self.nms_iou = max_detections, score_floor, nms_iou

    def select(
        self,
        proposals: Proposals,
        predictions: Predictions,
        coder: BoxCoder,
        image_size: tf.Tensor,
        only: int | None = None,
    ) -> Found:
        """The detections of all classes, or of the class index `only`."""
        scores = tf.nn.softmax(predictions.logits)[..., 1:]
        if only is not None:
            scores = scores[..., only : only + 1]
        batch, count, classes = shape_list(scores)
        usable = proposals.valid[..., None] & (scores >= self.score_floor)
        scores, usable = (tf.reshape(x, [batch, count * classes]) for x in (scores, usable))
        candidates = self.max_detections * _CANDIDATES_A_DETECTION
        candidates = min(candidates, scores.shape[1] or candidates)
        pairs, real = masked_top_k(scores, usable, candidates)
        regions, labels, scores = (
            pairs // classes,
            pairs % classes + (only or 0),
            batch_gather(scores, pairs),
        )
        deltas = coder.select(batch_gather(predictions.deltas, regions), labels)
        boxes = box_ops.clip(
            coder.decode(deltas, batch_gather(proposals.boxes, regions)), image_size
        )
        real &= box_ops.area(boxes) > 0
        kept, valid = nms(boxes, scores, real, self.nms_iou, self.max_detections, labels)
        fields = (gather_kept(x, kept, valid) for x in (boxes, scores, labels, regions))
        return Found(*fields, valid)  # type: ignore[call-arg]

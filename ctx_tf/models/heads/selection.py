"""From scored regions to detections. B images, N regions, K classes, D detections."""

from typing import Any

import tensorflow as tf

from ctx_tf.layers.base import Part
from ctx_tf.models.heads.box_head import BoxCoder
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.nms import gather_kept, nms, vote
from ctx_tf.ops.tensors import batch_gather, masked_top_k, shape_list
from ctx_tf.settings import Count, Share, configurable
from ctx_tf.structures.tensors import HeadOutputs, PaddedDetections, Regions

_CANDIDATES_A_DETECTION = 10
_CANDIDATES_A_REGION = 2
"""A region has at most two classes above 1/3, so no crowd of duplicates can cut such a pair."""


@configurable
class Selection(Part):
    """Class-wise NMS over the best (region, class) pairs.

    Args:
        max_detections: D. Unless it is set, training raises it for crowded data.
        score_floor: The least score of a detection.
        voting: Average each detection's box with the duplicates that it suppresses.
    """

    def __init__(
        self,
        max_detections: Count = 100,
        score_floor: Share = 0.002,
        nms_iou: Share = 0.5,
        voting: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_detections, self.score_floor, self.nms_iou = max_detections, score_floor, nms_iou
        self.voting = voting

    def select(
        self,
        regions: Regions,
        outputs: HeadOutputs,
        coder: BoxCoder,
        image_size: tf.Tensor,
        only: int | None = None,
    ) -> PaddedDetections:
        """The detections of all classes, or of the class index `only`."""
        scores = tf.nn.softmax(outputs.logits)[..., 1:]
        if only is not None:
            scores = scores[..., only : only + 1]
        batch, count, classes = shape_list(scores)
        usable = regions.valid[..., None] & (scores >= self.score_floor)
        scores, usable = (tf.reshape(x, [batch, count * classes]) for x in (scores, usable))
        candidates = self.max_detections * _CANDIDATES_A_DETECTION
        if isinstance(count, int):
            candidates = min(max(candidates, count * _CANDIDATES_A_REGION), count * classes)
        pairs, real = masked_top_k(scores, usable, candidates)
        scores = batch_gather(scores, pairs)
        sources, labels = pairs // classes, pairs % classes + (only or 0)
        deltas = coder.select(batch_gather(outputs.deltas, sources), labels)
        boxes = box_ops.clip(coder.decode(deltas, batch_gather(regions.boxes, sources)), image_size)
        real &= box_ops.area(boxes) > 0
        kept, valid = nms(boxes, scores, real, self.nms_iou, self.max_detections, labels)
        fields = [gather_kept(x, kept, valid) for x in (boxes, scores, labels, sources)]
        if self.voting:
            voted = vote(boxes, scores, real, labels, kept, self.nms_iou)
            fields[0] = tf.where(valid[..., None], voted, 0.0)
        return PaddedDetections.unlinked(*fields, valid)  # type: ignore[call-arg]

"""The padded, batched records of a forward pass.

B images, N boxes, K classes, F features, D detections, I items. Boxes are (x1, y1, x2, y2) in
canvas pixels, and class 0 of the logits is the background.
"""

from __future__ import annotations  # pdoc reads them, and some name what is not imported.

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # A converted model fills these with NumPy arrays, and imports no TensorFlow.
    import tensorflow as tf

Tensors = dict[str, "tf.Tensor"]


class Proposals(NamedTuple):
    boxes: tf.Tensor
    """[B, N, 4], zero where not valid."""
    valid: tf.Tensor
    logits: tf.Tensor | None = None
    """[B, N, 1 + K] where the proposer is itself a detector. Ours then corrects these scores."""


class Regions(NamedTuple):
    """The boxes that the heads score."""

    boxes: tf.Tensor
    valid: tf.Tensor
    proposed: tf.Tensor
    """[B, N] marks proposals, as against true boxes that training adds. Only these are context."""
    features: tf.Tensor
    """[B, N, F] fc7."""
    image_features: tf.Tensor
    """[B, 1, F] fc7 of the whole image."""
    logits: tf.Tensor | None = None
    """The proposer's own class logits, if it has any."""


class HeadOutputs(NamedTuple):
    logits: tf.Tensor
    """[B, N, 1 + K]."""
    deltas: tf.Tensor
    """[B, N, K, 4], or [B, N, 1, 4] where the classes share one box."""


class ContextOutput(NamedTuple):
    """What a context says about each region."""

    features: tf.Tensor | None = None
    """[B, N, F] to join to fc7, for both the classifier and the box regressor."""
    logits: tf.Tensor | None = None
    """[B, N, 1 + K] to add to the class logits."""
    intermediates: Mapping[str, tf.Tensor] = {}


class PaddedDetections(NamedTuple):
    """Detections in falling order of score. Padding is zero, and -1 in `owners` and `verdicts`."""

    boxes: tf.Tensor
    """[B, D, 4]."""
    scores: tf.Tensor
    labels: tf.Tensor
    """[B, D] class indices from 0."""
    regions: tf.Tensor
    """[B, D] index of the region that each came from."""
    valid: tf.Tensor
    owners: tf.Tensor
    """[B, D] index of the detection that wears or holds each one, or -1."""
    owner_scores: tf.Tensor
    p_lacks: tf.Tensor
    """[B, D, I] the probability that a person lacks each of the detector's items."""
    verdicts: tf.Tensor
    """[B, D, I] values of `Verdict`."""

    @classmethod
    def unlinked(
        cls,
        boxes: tf.Tensor,
        scores: tf.Tensor,
        labels: tf.Tensor,
        regions: tf.Tensor,
        valid: tf.Tensor,
    ) -> PaddedDetections:
        import tensorflow as tf

        links = tf.zeros_like(labels) - 1, tf.zeros_like(scores)
        no_items = links[1][..., None][..., :0], links[0][..., None][..., :0]
        return cls(boxes, scores, labels, regions, valid, *links, *no_items)

"""What stages minimise. Every term is [B], one value an image, so any split of a batch adds up."""

from collections.abc import Collection
from dataclasses import dataclass

import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers.noisy_or import Presence
from ctx_tf.models.contexts.local_scene import LocalSceneContext
from ctx_tf.models.detector import Detector
from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.models.heads.box_head import BoxCoder
from ctx_tf.models.proposals.rpn import Rpn
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import losses
from ctx_tf.ops.matching import Matches, Truth, match, sample
from ctx_tf.ops.tensors import batch_gather, count_true, masked_sum
from ctx_tf.settings import Count, NonNegative, Positive, Share, configurable
from ctx_tf.structures.tensors import (
    HeadOutputs,
    Tensors,
)


@dataclass(frozen=True)
class Objective:
    """A loss, as a frozen dataclass of its settings."""

    def applies_to(self, detector: Detector) -> bool:
        """Whether this detector has the parts that it is for."""
        return True

    def depends_on(self, detector: Detector) -> Collection[str]:
        """The parts and contexts beyond the base detector that its value depends on."""
        return ()

    def adds_truth(self) -> bool:
        """Whether the regions should take in the true boxes."""
        return False

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        """Its terms by name, from `forward.truth` and whichever steps it needs."""
        raise NotImplementedError


@configurable
@dataclass(frozen=True)
class ProposalLoss(Objective):
    """The RPN's objectness and box losses on a sample of anchors."""

    anchors: Count = 256
    positive_share: Share = 0.5
    positive_iou: Share = 0.7
    negative_iou: Share = 0.3
    knee: Positive = 0.05

    def applies_to(self, detector: Detector) -> bool:
        return isinstance(detector.proposer, Rpn)

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        truth, seeds = forward.truth, forward.seeds
        rpn = detector.proposer
        assert isinstance(rpn, Rpn)
        anchors = tf.concat(rpn.anchors(forward.pyramid, forward.base.trunk.strides), axis=0)
        matches = match(anchors[None], truth, self.positive_iou, (0, self.negative_iou), True)
        chosen, real = sample(*matches[1:], self.anchors, self.positive_share, seeds)
        positive = batch_gather(matches.positive, chosen) & real
        objects = batch_gather(truth.boxes, batch_gather(matches.indices, chosen))
        outputs = rpn.predict_at(forward.pyramid, chosen)
        residuals = outputs[..., 1:] - box_ops.encode(objects, tf.gather(anchors, chosen))
        objectness = losses.binary_nll(positive, outputs[..., 0])
        return {
            "proposal_score": masked_sum(objectness, real) / self.anchors,
            "proposal_box": masked_sum(losses.huber(residuals, self.knee), positive) / self.anchors,
        }


@dataclass(frozen=True)
class _FastRcnnLoss(Objective):
    """The classification and box losses of section 3.

    Args:
        boxes: How many to sample an image. None takes all.
        positive_share: The most of a sample that is positive. None samples without regard to it.
        negative_iou: The [low, high) overlap of background boxes.
        knee: Where the box loss turns from quadratic to linear. The paper's is 1.
    """

    boxes: Count | None = 128
    positive_share: Share | None = 0.25
    positive_iou: Share = 0.5
    negative_iou: tuple[float, float] = (0.0, 0.5)
    positive_weight: NonNegative = 1.0
    box_weight: NonNegative = 1.0
    knee: Positive = 0.2

    def _sample(
        self, boxes: tf.Tensor, valid: tf.Tensor, truth: Truth, seeds: tf.Tensor
    ) -> tuple[tf.Tensor, Matches]:
        """The indices of the boxes to train on, and their matches."""
        indices, positive, negative = match(boxes, truth, self.positive_iou, self.negative_iou)
        positive, negative = positive & valid, negative & valid
        if self.boxes is None:
            chosen = tf.broadcast_to(tf.range(tf.shape(valid)[1]), tf.shape(valid))
            return chosen, Matches(indices, positive, negative)
        if self.positive_share is None:
            chosen, real = sample(positive, positive | negative, self.boxes, 0, seeds)
        else:
            chosen, real = sample(positive, negative, self.boxes, self.positive_share, seeds)
        masks = (batch_gather(mask, chosen) & real for mask in (positive, negative))
        return chosen, Matches(batch_gather(indices, chosen), *masks)

    def _terms(
        self,
        outputs: HeadOutputs,
        boxes: tf.Tensor,
        matches: Matches,
        truth: Truth,
        coder: BoxCoder,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        labels = batch_gather(truth.labels, matches.indices)
        used = matches.positive | matches.negative
        by_class = losses.class_nll(tf.where(matches.positive, labels + 1, 0), outputs.logits)
        by_class *= tf.where(matches.positive, float(self.positive_weight), 1.0)
        targets = coder.encode(batch_gather(truth.boxes, matches.indices), boxes)
        by_box = losses.huber(coder.select(outputs.deltas, labels) - targets, self.knee)
        return (
            masked_sum(by_class, used) / count_true(used),
            masked_sum(by_box, matches.positive) * self.box_weight / count_true(used),
        )


@configurable
@dataclass(frozen=True)
class FirstPassLoss(_FastRcnnLoss):
    """The base detector's loss, on a sample of the proposals and the true boxes."""

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        truth, seeds = forward.truth, forward.seeds
        boxes = tf.concat([forward.proposals.boxes, truth.boxes], axis=1)
        valid = tf.concat([forward.proposals.valid, truth.valid], axis=1)
        chosen, matches = self._sample(boxes, valid, truth, seeds + tf.constant([0, 1 << 30]))
        boxes = batch_gather(boxes, chosen)
        outputs = detector.first_pass(forward.box_features(boxes))
        by_class, by_box = self._terms(outputs, boxes, matches, truth, forward.base.coder)
        return {"first_pass_class": by_class, "first_pass_box": by_box}


@configurable
@dataclass(frozen=True)
class DetectionLoss(_FastRcnnLoss):
    """The loss of the final predictions, contexts included.

    Args:
        true_boxes: Train on the true boxes as well as the proposals. Regions are then not cached.
    """

    boxes: Count | None = None
    true_boxes: bool = False

    def depends_on(self, detector: Detector) -> Collection[str]:
        return ["final", *(context.name for context in detector.contexts)]

    def adds_truth(self) -> bool:
        return self.true_boxes

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        truth, seeds = forward.truth, forward.seeds
        regions = forward.regions
        if regions.logits is not None:
            raise UserError(
                "A proposer with scores of its own is corrected by RescoringLoss, and not by"
                " DetectionLoss. Start from gin/results.gin."
            )
        chosen, matches = self._sample(regions.boxes, regions.valid, truth, seeds)
        outputs, boxes = forward.head_outputs, regions.boxes
        if self.boxes is not None:
            outputs, boxes = (
                HeadOutputs(*(batch_gather(x, chosen) for x in outputs)),
                batch_gather(boxes, chosen),
            )
        by_class, by_box = self._terms(outputs, boxes, matches, truth, forward.base.coder)
        return {"class": by_class, "box": by_box}


@configurable
@dataclass(frozen=True)
class PresenceLoss(Objective):
    """The MIL loss of section 5.1: the negative log likelihood of the classes in the image."""

    def applies_to(self, detector: Detector) -> bool:
        return "mil" in detector.parts()

    def depends_on(self, detector: Detector) -> Collection[str]:
        return ["mil", "mil_network"]

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        presence = detector.context(LocalSceneContext).presence(forward)
        return {"presence": _presence_nll(presence, forward.truth)}


@configurable
@dataclass(frozen=True)
class PriorLoss(Objective):
    """The same loss for `ScenePrior`."""

    def applies_to(self, detector: Detector) -> bool:
        return "prior" in detector.parts()

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        return {"prior": _presence_nll(detector.parts()["prior"].presence(forward), forward.truth)}


def _presence_nll(presence: Presence, truth: Truth) -> tf.Tensor:
    classes = tf.one_hot(truth.labels, presence.log_present.shape[-1], True, False)
    present = tf.reduce_any(classes & (truth.valid | truth.crowd)[..., None], axis=1)
    return -tf.reduce_sum(tf.where(present, presence.log_present, presence.log_absent), axis=-1)

"""What Person Context's own stages minimise. B images, P people, A add-on classes, G objects."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import tensorflow as tf

from ctx_tf.models.contexts.add_ons import AddOnPredictor
from ctx_tf.models.contexts.linker import EXCLUDED
from ctx_tf.models.contexts.person import PersonContext
from ctx_tf.models.detector import Detector
from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import losses
from ctx_tf.ops.matching import uniform
from ctx_tf.ops.tensors import batch_gather, masked_sum, masked_top_k, shape_list
from ctx_tf.settings import Count, Positive, Share, configurable
from ctx_tf.structures.tensors import (
    Tensors,
)
from ctx_tf.training.objectives import Objective


@configurable
@dataclass(frozen=True)
class AddOnLoss(Objective):
    """Eq. 2, on true people. Of a person's objects of one class, the largest is the target.

    Args:
        people: The most people an image to draw in a step.
        knee: Where the box loss turns from quadratic to linear. The paper's is 1.
    """

    people: Count = 8
    knee: Positive = 0.1

    def applies_to(self, detector: Detector) -> bool:
        return isinstance(detector.parts().get("add_ons"), AddOnPredictor)

    def depends_on(self, detector: Detector) -> Collection[str]:
        return ["add_ons"]

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        truth, seeds = forward.truth, forward.seeds
        context = detector.context(PersonContext)
        predictor = detector.parts()["add_ons"]
        is_person = truth.valid & (truth.labels == context.person_label)
        chosen, valid = masked_top_k(
            uniform(seeds, shape_list(is_person)[1:]), is_person, self.people
        )
        people = batch_gather(truth.boxes, chosen)
        owned = (truth.owners[:, None] == chosen[..., None]) & valid[..., None]
        owned = owned[..., None] & context.kinds(truth.labels)[:, None]  # [B, P, G, A]
        present = tf.reduce_any(owned, axis=2)
        known = present | (valid & ~batch_gather(truth.truncated, chosen))[..., None]
        largest = tf.argmax(tf.where(owned, box_ops.area(truth.boxes)[:, None, :, None], -1.0), 2)
        final = box_ops.encode(batch_gather(truth.boxes, largest), people[:, :, None])

        def box_loss(guess: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
            return masked_sum(losses.huber(target - guess, self.knee), present)

        guesses = predictor.guess(forward, people, valid, refine=present)
        terms = {
            "add_on_presence": masked_sum(losses.binary_nll(present, guesses.logits), known),
            "add_on_box": box_loss(guesses.final, final),
        }
        if predictor.steps == 2:
            zoom = tf.zeros_like(final[..., 2:]) + math.log(predictor.zoom)
            terms["add_on_first_box"] = box_loss(
                guesses.first, tf.concat([final[..., :2], zoom], -1)
            )
        return terms


@configurable
@dataclass(frozen=True)
class LinkLoss(Objective):
    """For each correctly detected add-on, the negative log likelihood of its owner's detections.

    "No owner" is right for an object that nobody holds, and where its owner was not detected.

    Args:
        person_threshold: The least score of the people on offer.
    """

    person_threshold: Share = 0.3
    iou: Share = 0.5

    def applies_to(self, detector: Detector) -> bool:
        return "links" in detector.parts()

    def depends_on(self, detector: Detector) -> Collection[str]:
        return ["final", *(context.name for context in detector.contexts)]

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        truth = forward.truth
        context = detector.context(PersonContext)
        assert context.linker is not None
        found = tf.nest.map_structure(tf.stop_gradient, forward.refined)
        pairs = context.pairs(forward, found, self.person_threshold)
        same_class = (found.labels[..., None] == truth.labels[:, None]) & truth.valid[:, None]
        overlaps = tf.where(same_class, box_ops.iou(found.boxes, truth.boxes), 0.0)
        objects = tf.argmax(overlaps, axis=-1, output_type=tf.int32)
        correct = tf.reduce_max(overlaps, axis=-1) >= self.iou
        owners = batch_gather(truth.owners, objects)
        who = batch_gather(tf.where(correct, objects, -2), pairs.people)
        right = pairs.allowed & (owners[..., None] == who)
        right = tf.concat([right, ~tf.reduce_any(right, axis=-1, keepdims=True)], axis=-1)
        logs = tf.nn.log_softmax(context.linker.logits(pairs))
        likelihood = tf.reduce_logsumexp(tf.where(right, logs, EXCLUDED), axis=-1)
        return {"link": -masked_sum(likelihood, correct & tf.reduce_any(pairs.allowed, axis=-1))}

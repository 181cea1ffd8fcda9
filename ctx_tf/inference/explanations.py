"""What a pass says about its own scores. B images, D detections, T context regions."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctx_tf.data.canvas import Inputs
from ctx_tf.models.contexts.local_scene import LocalSceneContext
from ctx_tf.models.contexts.person import PersonContext
from ctx_tf.models.detector import Detector
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.ops.tensors import batch_gather, shape_list
from ctx_tf.reporting.explanation import AddOnGuesses, Explanation, RegionSteps
from ctx_tf.structures.tensors import (
    HeadOutputs,
    PaddedDetections,
)

_HEATMAP_STRIDE = 4
_MOST_SUBJECTS = 5


class Evidence(NamedTuple):
    """Of one pass, in canvas pixels. A context that the model lacks leaves None."""

    found: PaddedDetections
    first_scores: tf.Tensor
    """[B, D] without any context."""
    steps: RegionSteps | None
    guesses: AddOnGuesses | None


def class_scores(outputs: HeadOutputs, found: PaddedDetections) -> tf.Tensor:
    """[B, D] what `outputs` gives each detection's region for the detection's class."""
    chances = batch_gather(tf.nn.softmax(outputs.logits), found.regions)
    return tf.gather(chances, found.labels + 1, batch_dims=2)


def gather_evidence(detector: Detector, forward: ForwardPass) -> Evidence:
    steps, guesses = None, None
    for context in detector.contexts:
        if isinstance(context, LocalSceneContext):
            steps = _region_steps(detector, forward, context)
        elif isinstance(context, PersonContext):
            guesses = _add_on_guesses(forward, context)
    return Evidence(
        forward.selected, class_scores(forward.first_pass, forward.selected), steps, guesses
    )


def _region_steps(
    detector: Detector, forward: ForwardPass, context: LocalSceneContext
) -> RegionSteps:
    """Fig. 7. Where the layer sums over regions, step t scales their features by T / t (5.3)."""
    regions, found = context.context_regions(forward), forward.selected
    outputs = forward.context_outputs
    place = tf.cumsum(tf.cast(regions.valid, tf.float32), axis=1)

    def scores_at(step: tf.Tensor) -> tf.Tensor:
        some = regions._replace(valid=regions.valid & (place <= step))
        if not context.relations.mean:
            scale = tf.maximum(place[:, -1:, None] / tf.maximum(step, 1.0), 1.0)
            some = some._replace(features=regions.features * scale)
        changed = {**outputs, context.name: context.from_regions(forward, some)}
        return class_scores(detector.correct(forward, changed), found)

    scores = tf.map_fn(scores_at, tf.range(shape_list(place)[1] + 1, dtype=tf.float32))
    return RegionSteps(regions.boxes, regions.valid, tf.transpose(scores, [1, 2, 0]))


def _add_on_guesses(forward: ForwardPass, context: PersonContext) -> AddOnGuesses:
    expected, bumps, heatmaps = (
        forward[context.name],
        context.bumps(forward),
        context.heatmaps,
    )
    coarse = bumps._replace(
        centres=bumps.centres / _HEATMAP_STRIDE, heights=bumps.heights / _HEATMAP_STRIDE
    )
    height, width = (side // _HEATMAP_STRIDE for side in shape_list(forward.image)[1:3])
    heat = (heatmaps.render(coarse, height, width) - heatmaps.floor) / heatmaps.gain
    return AddOnGuesses(
        expected["people"], expected["confidences"], expected["first"], expected["final"], heat
    )


def to_explanation(
    evidence: Evidence,
    inputs: Inputs,
    base: BaseDetector,
    threshold: float,
) -> Explanation:
    """Follows the detections whose scores moved most, of those that reach or reached `threshold`.

    Takes one image's evidence as NumPy arrays.
    """
    found, first, steps, guesses = evidence
    canvas, size = inputs["image"], inputs["image_size"]
    peak = np.where(found.valid, np.maximum(first, found.scores), -1)
    shown = np.flatnonzero(peak >= min(threshold, peak.max(initial=0)))
    subjects: Any = shown[np.argsort(-np.abs(found.scores - first)[shown])][:_MOST_SUBJECTS]
    rows, columns = (-(-side // _HEATMAP_STRIDE) for side in size)
    return Explanation(
        pixels=canvas[: size[0], : size[1]],
        boxes=found.boxes[subjects],
        names=[base.classes[label] for label in found.labels[subjects]],
        first_scores=first[subjects],
        scores=found.scores[subjects],
        threshold=threshold,
        steps=steps and steps._replace(scores=steps.scores[subjects]),
        guesses=guesses and guesses._replace(heat=guesses.heat[:rows, :columns]),
        add_ons=base.add_ons,
    )

"""Running the detector over held-out images, on all replicas, and scoring it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctx_tf.data.attachments import PAPER_ADD_ONS
from ctx_tf.data.dataset import Category
from ctx_tf.errors import UserError
from ctx_tf.evaluation import outputs
from ctx_tf.evaluation.person import predictor_ap
from ctx_tf.evaluation.steps import classification_ap, proposal_recall
from ctx_tf.models.contexts.base import Tensors
from ctx_tf.models.contexts.local_scene import LocalSceneContext
from ctx_tf.models.contexts.person import PersonContext
from ctx_tf.models.detector import Outputs
from ctx_tf.models.proposals.base import Proposals
from ctx_tf.models.records import to_detections
from ctx_tf.models.scene import Scene
from ctx_tf.models.storage import Model
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import batch_gather, masked_top_k
from ctx_tf.structures.detections import Detections, Id
from ctx_tf.training.batches import Feed
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.frozen_steps import FrozenPieces

logger = logging.getLogger(__name__)


class Assessment(NamedTuple):
    detections: list[Detections]
    metrics: dict[str, Any]


def detect(model: Model, feed: Feed, pieces: FrozenPieces, title: str) -> list[Detections]:
    """The detections of each of the feed's examples, in their order."""
    results = feed.map(pieces, lambda batch: _outputs(model, Scene(model.detector, batch)), title)
    return [to_detections(found, model.categories) for found in results]


def assess(
    model: Model,
    categories: Sequence[Category],
    feed: Feed,
    cache: FeatureCache | None = None,
    true_boxes: bool = False,
) -> Assessment:
    """All scores of the model on examples whose classes are `categories`, matched by name.

    With `true_boxes`, the labelled boxes are scored besides the proposals (Table 2).
    """
    detector, examples = model.detector, feed.examples
    ours = renumbered(model.categories, categories)
    if missing := [c.name for c in ours if c.id not in {known.id for known in categories}]:
        logger.warning("Not scored, since the data lacks these classes: %s.", ", ".join(missing))
    roles = model.roles and outputs.known_roles(model.roles, categories)
    owner = None
    if roles and "add_ons" in detector.parts():
        owner = [category.name for category in categories].index(roles.person)
    results = _scan(model, feed, cache, owner, true_boxes)
    found = [to_detections(result["outputs"], ours) for result in results]
    metrics = outputs.evaluate(
        categories,
        examples,
        found,
        roles=roles,
        threshold=model.threshold,
        max_detections=detector.selection.max_detections,
    )
    metrics["true_boxes"] = true_boxes
    metrics["proposals"] = proposal_recall(examples, [result["overlaps"] for result in results])
    if "mil" in detector.parts():
        papers = [c.name for c in categories if c.name.casefold() in PAPER_ADD_ONS]
        scores = np.array([result["presence"] for result in results])
        metrics["classification"] = classification_ap(
            categories, examples, scores, ours, roles.add_ons if roles else papers
        )
    if roles and owner is not None:
        add_ons = [ours[detector.classes.index(name)] for name in detector.add_ons]
        guesses = [_as_detections(result["expected"], add_ons) for result in results]
        metrics["add_on_predictor"] = predictor_ap(categories, examples, guesses, roles)
    return Assessment(found, metrics)


def _scan(
    model: Model, feed: Feed, cache: FeatureCache | None, owner: int | None, true_boxes: bool
) -> list[dict[str, Any]]:
    """For each image all that is scored, from one pass. `owner` is the true people's label."""
    detector = model.detector

    def run(batch: dict[str, Any]) -> dict[str, Any]:
        truth = batch["truth"]
        added = Proposals(truth["boxes"], truth["valid"]) if true_boxes else None
        scene = Scene(detector, batch, added)
        regions = scene.regions
        overlaps = tf.where(
            regions.proposed[:, None], box_ops.iou(truth["boxes"], regions.boxes), 0.0
        )
        result = {"outputs": _outputs(model, scene), "overlaps": tf.reduce_max(overlaps, axis=-1)}
        if "mil" in detector.parts():
            # This ranks as the probability does, and does not round to a tie as that nears 1.
            result["presence"] = -detector.context(LocalSceneContext).presence(scene).log_absent
        if owner is not None:
            result["expected"] = _on_true_people(scene, owner)
        return result

    reads = detector.detection_reads()
    if owner is not None:
        reads.append(detector.context(PersonContext).predictor.reads)
    changes = ["proposer"] if true_boxes else []  # Added boxes change the regions as it would.
    return feed.map(FrozenPieces(detector, reads, changes, cache, exact=True), run, "Scoring")


def _outputs(model: Model, scene: Scene) -> Outputs:
    return model.detector.outputs_of(scene, scene.inputs["original_size"], model.threshold)


def _on_true_people(scene: Scene, label: int) -> Tensors:
    """The add-on predictor's boxes for the largest true people, in the original image's pixels."""
    context, truth = scene.detector.context(PersonContext), scene.inputs["truth"]
    is_person = truth["valid"] & (truth["labels"] == label)
    chosen, valid = masked_top_k(
        box_ops.area(truth["boxes"]), is_person, context.predictor.max_people
    )
    expected = context.expect(scene, batch_gather(truth["boxes"], chosen), valid)
    boxes = tf.reshape(expected["final"], [tf.shape(chosen)[0], -1, 4])
    boxes = box_ops.rescale(boxes, scene.image_size, scene.inputs["original_size"])
    return {"boxes": boxes, "scores": expected["confidences"]}


def _as_detections(expected: dict[str, Any], add_ons: Sequence[Category]) -> Detections:
    scores = expected["scores"].ravel()
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
    unlinked = np.full(len(order), -1, np.int32), np.zeros(len(order))
    found = Outputs(
        expected["boxes"][order], scores[order], order % len(add_ons), *unlinked, len(order)
    )
    return to_detections(found, add_ons)


def renumbered(ours: Sequence[Category], theirs: Sequence[Category]) -> list[Category]:
    """The model's classes under the dataset's ids. One that the dataset lacks gets an unused id."""
    known: dict[str, Id] = {c.name.casefold(): c.id for c in theirs} | {
        c.name: c.id for c in theirs
    }
    ids = [known.get(c.name, known.get(c.name.casefold())) for c in ours]
    missing = [c.name for c, found in zip(ours, ids, strict=True) if found is None]
    if len(missing) == len(ours):
        raise UserError(f"The data has none of the model's classes: {', '.join(missing)}.")
    unused = max((c.id for c in theirs if isinstance(c.id, int)), default=0) + 1
    return [
        replace(c, id=unused + missing.index(c.name) if found is None else found)
        for c, found in zip(ours, ids, strict=True)
    ]

"""One image's detections on their way into and out of a pass, as padded NumPy arrays."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.canvas import Inputs
from ctx_tf.data.dataset import Category, Proposed
from ctx_tf.data.proposals import external_boxes
from ctx_tf.structures.detections import Detections
from ctx_tf.structures.tensors import PaddedDetections

logger = logging.getLogger(__name__)

_ROWS_A_STEP = 100
"""External detections are padded to a multiple of this, so that a GPU compiles few shapes."""


def all_boxes(found: Any, inputs: Inputs) -> dict[str, NDArray[Any]]:
    """The input "external_boxes", with each detection in its place. Label -1 is passed over."""
    count = _ROWS_A_STEP * math.ceil(max(len(found.boxes), 1) / _ROWS_A_STEP)
    proposed = Proposed(found.boxes, found.labels, found.scores)
    boxes = external_boxes(proposed, inputs["original_size"], inputs["image_size"], False, count)
    known = boxes["valid"] & (boxes["labels"] >= 0)
    return {**boxes, "valid": known, "labels": np.where(known, boxes["labels"], 0)}


def unpad(
    padded: PaddedDetections, categories: Sequence[Category], items: Sequence[str] = ()
) -> Detections:
    """The record of one image's detections, which come as NumPy arrays."""
    kept = PaddedDetections(*(values[: int(padded.valid.sum())] for values in padded))
    classes = [categories[label] for label in kept.labels]
    return Detections(
        boxes=kept.boxes,
        scores=kept.scores,
        category_ids=[category.id for category in classes],
        names=[category.name for category in classes],
        attached_to=kept.owners,
        attachment_scores=kept.owner_scores,
        p_lacks=dict(zip(items, kept.p_lacks.T, strict=False)),
        verdicts=dict(zip(items, kept.verdicts.T, strict=False)),
    )


def warn_if_full(padded: PaddedDetections, threshold: float, image: object) -> None:
    """Says so where the limit on detections may have cut one that reaches the threshold."""
    if padded.valid[-1] and padded.scores[-1] >= threshold:
        logger.warning(
            "%s fills the model's limit of %d detections, so objects may be missing. Use --tile"
            " in predict, or --max_detections in evaluate.",
            *(image, len(padded.valid)),
        )

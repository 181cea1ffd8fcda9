"""Detections from outside a pass, another detector's or all tiles', as that pass's own."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Inputs
from ctx_tf.data.dataset import Proposed
from ctx_tf.data.proposals import external_boxes
from ctx_tf.inference.explanations import class_scores
from ctx_tf.models import ForwardPass
from ctx_tf.models.proposals.files import scored_proposals
from ctx_tf.ops import boxes as box_ops
from ctx_tf.structures.tensors import PaddedDetections, Proposals

_ROWS_A_STEP = 100
"""External detections are padded to a multiple of this, so that a GPU compiles few shapes."""


def use_external_detections(forward: ForwardPass, rescore: bool) -> None:
    """The external boxes stand in for the proposals, and all come back in their own order."""

    def proposals() -> Proposals:
        boxes, valid, logits = scored_proposals(forward)
        return Proposals(box_ops.clip(boxes, forward.image_size), valid, logits)

    def selected() -> PaddedDetections:
        (boxes, valid, _), external = forward.proposals, forward.external_boxes
        places = tf.range(tf.shape(valid)[1]) + tf.zeros_like(external["labels"])
        found = PaddedDetections.unlinked(
            boxes, external["scores"], external["labels"], places, valid
        )
        return (
            found._replace(scores=class_scores(forward.head_outputs, found)) if rescore else found
        )

    forward.step("proposals", proposals)
    forward.step("selected", selected)
    forward.step("refined", lambda: forward.selected)
    forward.step("judged", lambda: forward.linked)


def all_boxes(found: Any, inputs: Inputs) -> dict[str, NDArray[Any]]:
    """The input "external_boxes", with each detection in its place. Label -1 is passed over."""
    count = _ROWS_A_STEP * math.ceil(max(len(found.boxes), 1) / _ROWS_A_STEP)
    proposed = Proposed(found.boxes, found.labels, found.scores)
    boxes = external_boxes(proposed, inputs["original_size"], inputs["image_size"], False, count)
    known = boxes["valid"] & (boxes["labels"] >= 0)
    return {**boxes, "valid": known, "labels": np.where(known, boxes["labels"], 0)}

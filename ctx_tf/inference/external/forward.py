"""Detections from outside a pass, another detector's or all tiles', as that pass's own."""

import tensorflow as tf

from ctx_tf.inference.explanations import class_scores
from ctx_tf.models import ForwardPass
from ctx_tf.models.proposals.files import scored_proposals
from ctx_tf.ops import boxes as box_ops
from ctx_tf.structures.tensors import PaddedDetections, Proposals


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

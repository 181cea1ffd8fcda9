"""From the detector's padded tensors to the record that users get."""

from collections.abc import Sequence

from ctx_tf.data.dataset import Category
from ctx_tf.models.detector import Outputs
from ctx_tf.structures.detections import Detections


def to_detections(outputs: Outputs, categories: Sequence[Category]) -> Detections:
    """Takes one image's outputs as NumPy arrays."""
    real = slice(int(outputs.count))
    found = [categories[label] for label in outputs.labels[real]]
    return Detections(
        boxes=outputs.boxes[real],
        scores=outputs.scores[real],
        category_ids=[category.id for category in found],
        names=[category.name for category in found],
        attached_to=outputs.owners[real],
        attachment_scores=outputs.owner_scores[real],
    )

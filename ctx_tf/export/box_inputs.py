"""The export's further inputs for a model that was trained on boxes from files. N boxes."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.models.detector import Detector
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.nms import gather_kept
from ctx_tf.ops.tensors import masked_top_k, pad_rows

BOXES, CLASSES, SCORES = "boxes", "classes", "scores"


class BoxInputs:
    """Boxes are (ymin, xmin, ymax, xmax) in the image's pixels, and empty ones are padding.

    Args:
        numbers: What `classes` holds for each class.

    Attributes:
        specs: The inputs: none, the boxes, or the boxes with their classes and scores.
    """

    def __init__(self, detector: Detector, numbers: NDArray[np.signedinteger]) -> None:
        self._numbers, self.specs = numbers, list[tf.TensorSpec]()
        if detector.takes_boxes:
            self._proposer: Any = detector.proposer
            self.specs.append(tf.TensorSpec([None, None, 4], tf.float32, BOXES))
            if self._proposer.scored:
                self.specs.append(tf.TensorSpec([None, None], numbers.dtype, CLASSES))
                self.specs.append(tf.TensorSpec([None, None], tf.float32, SCORES))

    def sample(self, height: int, width: int) -> dict[str, NDArray[Any]]:
        """The inputs for one image that is all one object."""
        values = {BOXES: [0, 0, height, width], CLASSES: self._numbers[0], SCORES: 0.9}
        return {s.name: np.array([[values[s.name]]], s.dtype.as_numpy_dtype) for s in self.specs}

    def are_sound(
        self, boxes: tf.Tensor, classes: tf.Tensor | None = None, scores: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Takes one image's boxes [N, 4], classes [N] and scores [N]."""
        sound = tf.reduce_all(tf.math.is_finite(boxes)) & tf.reduce_all(
            boxes[:, 2:] >= boxes[:, :2]
        )
        if classes is None or scores is None:
            return sound

        def have_classes_and_scores() -> tf.Tensor:
            fine = (
                tf.reduce_any(classes[:, None] == self._numbers, 1) & (scores >= 0) & (scores <= 1)
            )
            return tf.reduce_all(fine | (box_ops.area(boxes) == 0))

        count = tf.shape(boxes)[0]
        match = (tf.size(classes) == count) & (tf.size(scores) == count)
        return tf.cond(sound & match, have_classes_and_scores, lambda: tf.constant(False))

    def external_boxes(
        self,
        original_size: tf.Tensor,
        image_size: tf.Tensor,
        boxes: tf.Tensor,
        classes: tf.Tensor | None = None,
        scores: tf.Tensor | None = None,
    ) -> dict[str, tf.Tensor]:
        """The input "external_boxes": the best boxes that lie in the image. Sizes are [1, 2]."""
        boxes = box_ops.rescale(
            tf.gather(boxes, [1, 0, 3, 2], axis=1)[None], original_size, image_size
        )
        if classes is None or scores is None:
            labels, scores = tf.zeros_like(boxes[0, :, 0], tf.int32), tf.zeros_like(boxes[0, :, 0])
        else:
            labels = tf.argmax(classes[:, None] == self._numbers, 1, tf.int32)
        # Of equal scores, the earlier box comes first.
        kept, valid = masked_top_k(scores[None], box_ops.area(boxes) > 0, self._proposer.count)
        fields = {"boxes": boxes, "labels": labels[None], "scores": scores[None]}
        chosen = {name: gather_kept(pad_rows(x, 1), kept, valid) for name, x in fields.items()}
        return {**chosen, "valid": valid}

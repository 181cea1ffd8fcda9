"""Choosing each object's person (end of section 4.3). B images, D detections.

Pair tensors are [B, D, D], with the object on the first axis and the person on the second.
"""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part, configurable, output_layer
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import relations

EXCLUDED = -1e9
_TINY = 1e-4


class Pairs(NamedTuple):
    boxes: tf.Tensor
    """[B, D, 4]."""
    scores: tf.Tensor
    kinds: tf.Tensor
    """[B, D, A] one-hot add-on class, and zero for other detections."""
    allowed: tf.Tensor
    """Marks the pairs of an add-on and a person who may own it."""
    squared_miss: tf.Tensor
    """From the object's centre to where the add-on predictor expects it for this person."""
    confidences: tf.Tensor
    """That prediction's p_id, and 0 for a person whom the predictor did not look at."""


@configurable
class Linker(Part):
    """A small network that weighs the heatmap's evidence together with the boxes' geometry.

    Args:
        unowned_above: An object gets no owner where the probability of that is above this.
    """

    def __init__(self, width: int = 64, unowned_above: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**{"name": "links", **kwargs})
        self.width, self.unowned_above = width, unowned_above

    def attach(self) -> None:
        self.hidden = [
            keras.layers.Dense(self.width, "relu", dtype="float32", name=f"hidden{i}")
            for i in range(2)
        ]
        self.owner = output_layer(1, "owner")

    def logits(self, pairs: Pairs) -> tf.Tensor:
        """[B, D, D + 1]: each person's logit, then that of having no owner."""
        objects, people = pairs.boxes[:, :, None], pairs.boxes[:, None]
        person_size = tf.sqrt(tf.reduce_prod(box_ops.sides(people), axis=-1))
        object_size = tf.sqrt(tf.reduce_prod(box_ops.sides(objects), axis=-1))
        low, high = people[..., :2], people[..., 2:]
        # Eq. 1 on boxes, and the gap between them.
        overhang = _length(tf.maximum(low - objects[..., :2], objects[..., 2:] - high))
        gap = _length(tf.maximum(low - objects[..., 2:], objects[..., :2] - high))
        apart = _length(tf.abs(box_ops.centres(objects) - box_ops.centres(people)))
        inside = box_ops.coverage(pairs.boxes, pairs.boxes)
        layout = tf.unstack(relations.layout(pairs.boxes, pairs.boxes), axis=-1)
        width, height = tf.unstack(box_ops.sides(people), axis=-1)
        seen = tf.cast(pairs.confidences > 0, tf.float32)

        def behind_nearest(distance: tf.Tensor) -> tf.Tensor:
            nearest = tf.reduce_min(tf.where(pairs.allowed, distance, -EXCLUDED), -1, keepdims=True)
            return _damped(tf.nn.relu(distance - nearest) / object_size)

        cues = [
            *layout,
            tf.abs(layout[0]),
            inside,
            _damped(overhang / person_size),
            _damped(overhang / object_size),
            _damped(gap / person_size),
            behind_nearest(overhang),
            behind_nearest(apart),
            tf.math.log(width / height),
            pairs.scores[:, None] * 2,
            seen,
            seen * _damped(tf.sqrt(pairs.squared_miss) / height),
            seen * tf.math.log(pairs.confidences + _TINY) / 3,
        ]
        zeros = tf.zeros_like(inside)
        x = tf.concat(
            [
                tf.stack([cue + zeros for cue in cues], -1),
                pairs.kinds[:, :, None] + zeros[..., None],
            ],
            axis=-1,
        )
        for layer in self.hidden:
            x = layer(x)
        # The network corrects a plain box rule, which is therefore what little data falls back to.
        rule = 2 + inside - 2 * _damped(gap / person_size) - behind_nearest(overhang)
        logits = tf.where(pairs.allowed, rule + self.owner(x)[..., 0], EXCLUDED)
        return tf.pad(logits, [[0, 0], [0, 0], [0, 1]])


def _length(offsets: tf.Tensor) -> tf.Tensor:
    return tf.norm(tf.nn.relu(offsets), axis=-1)


def _damped(ratio: tf.Tensor) -> tf.Tensor:
    return tf.math.log1p(10 * ratio)

"""Choosing each object's person (end of section 4.3). B images, D detections.

Pair tensors are [B, D, K]: each object against K people who might own it.
"""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part, label, output_layer, per_class
from ctx_tf.models.forward_pass import BaseDetector
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import relations
from ctx_tf.ops.tensors import batch_gather, shape_list
from ctx_tf.settings import Count, Share, configurable
from ctx_tf.structures.tensors import Tensors

EXCLUDED = -1e9
_TINY = 1e-4
_NEAREST = 32
_CUES = 16


class Pairs(NamedTuple):
    boxes: tf.Tensor
    """[B, D, 4]."""
    scores: tf.Tensor
    kinds: tf.Tensor
    """[B, D, A] one-hot add-on class, and zero for other detections."""
    people: tf.Tensor
    """The index of each pair's person among the detections."""
    allowed: tf.Tensor
    """Marks the pairs of an add-on and a person who may own it."""
    squared_miss: tf.Tensor
    """From the object's centre to where the add-on predictor expects it for this person."""
    confidences: tf.Tensor
    """That prediction's p_id, and 0 for a person whom the predictor did not look at."""


def nearest_people(boxes: tf.Tensor, owns: tf.Tensor, limited: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """For each box the indices of those that `owns` marks, nearest first, and which are real.

    With `limited` there are only a few, so that a crowd costs in proportion to its size.
    """
    count = shape_list(boxes)[1]
    if limited:
        count = min(count, _NEAREST) if isinstance(count, int) else tf.minimum(count, _NEAREST)
    nearness = -_overhang(boxes[:, :, None], boxes[:, None])
    top = tf.math.top_k(tf.where(owns[:, None], nearness, EXCLUDED), count)
    return top.indices, top.values > EXCLUDED


@configurable
class Linker(Part):
    """A small network that weighs the heatmap's evidence together with the boxes' geometry.

    Args:
        unowned_above: An object gets no owner where the probability of that is above this.
        min_score: Nor where its likeliest owner's probability is below this.
    """

    default_name = "links"

    def __init__(
        self, width: Count = 64, unowned_above: Share = 0.5, min_score: Share = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.width, self.unowned_above, self.min_score = width, unowned_above, min_score

    def attach(self, base: BaseDetector) -> None:
        self.hidden = [
            keras.layers.Dense(self.width, "relu", dtype="float32", name=f"hidden{i}")
            for i in range(2)
        ]
        label(self.hidden[0], inputs=per_class([None], _CUES) + per_class(base.add_ons))
        self.owner = output_layer(1, "owner")

    def choose(self, pairs: Pairs) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """[B, D] each object's likeliest pair, its probability, and whether it is a link."""
        return likeliest(self.logits(pairs), pairs.allowed, self.unowned_above, self.min_score)

    def logits(self, pairs: Pairs) -> tf.Tensor:
        """[B, D, K + 1]: each person's logit, then that of having no owner."""
        people = batch_gather(pairs.boxes, pairs.people)
        cues, rule = box_cues(pairs.boxes[:, :, None], people, pairs.allowed)
        seen = tf.cast(pairs.confidences > 0, tf.float32)
        cues |= {
            "score": batch_gather(pairs.scores, pairs.people) * 2,
            "seen": seen,
            "miss": seen * _damped(tf.sqrt(pairs.squared_miss) / box_ops.sides(people)[..., 1]),
            "confidence": seen * tf.math.log(pairs.confidences + _TINY) / 3,
        }
        kinds = pairs.kinds[:, :, None] + tf.zeros_like(rule)[..., None]
        x = tf.concat([tf.stack(list(cues.values()), -1), kinds], axis=-1)
        for layer in self.hidden:
            x = layer(x)
        # The network corrects a plain box rule, which is therefore what little data falls back to.
        return with_no_owner(rule + self.owner(x)[..., 0], pairs.allowed)


def box_cues(
    objects: tf.Tensor, people: tf.Tensor, allowed: tf.Tensor
) -> tuple[Tensors, tf.Tensor]:
    """What boxes [B, D, 1, 4] and [B, D, K, 4] say of each pair, and a plain rule's logit."""
    person_size = tf.sqrt(tf.reduce_prod(box_ops.sides(people), axis=-1))
    object_size = tf.sqrt(tf.reduce_prod(box_ops.sides(objects), axis=-1))
    overhang = _overhang(objects, people)
    gap = _length(
        tf.maximum(people[..., :2] - objects[..., 2:], objects[..., :2] - people[..., 2:])
    )
    apart = _length(tf.abs(box_ops.centres(objects) - box_ops.centres(people)))
    layout = tf.unstack(relations.damp(box_ops.encode(objects, people)), axis=-1)
    width, height = tf.unstack(box_ops.sides(people), axis=-1)

    def behind_nearest(distance: tf.Tensor) -> tf.Tensor:
        nearest = tf.reduce_min(tf.where(allowed, distance, -EXCLUDED), -1, keepdims=True)
        return _damped(tf.nn.relu(distance - nearest) / object_size)

    cues = {
        **dict(zip(("x", "y", "width", "height"), layout, strict=True)),
        "sideways": tf.abs(layout[0]),
        "inside": box_ops.coverage(objects, people)[:, :, 0],
        "overhang": _damped(overhang / person_size),
        "own_overhang": _damped(overhang / object_size),
        "gap": _damped(gap / person_size),
        "extra_overhang": behind_nearest(overhang),
        "extra_distance": behind_nearest(apart),
        "aspect": tf.math.log(width / height),
    }
    return cues, 2 + cues["inside"] - 2 * cues["gap"] - cues["extra_overhang"]


def with_no_owner(logits: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
    """[B, D, K + 1]: the allowed pairs' logits, then 0 for having no owner."""
    return tf.pad(tf.where(allowed, logits, EXCLUDED), [[0, 0], [0, 0], [0, 1]])


def likeliest(
    logits: tf.Tensor, allowed: tf.Tensor, unowned_above: float = 0.5, min_score: float = 0.0
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """`Linker.choose`, from logits."""
    chances = tf.nn.softmax(logits)
    scores = tf.reduce_max(chances[..., :-1], axis=-1)
    owned = (chances[..., -1] <= unowned_above) & (scores >= min_score)
    owned &= tf.reduce_any(allowed, axis=-1)
    return tf.argmax(chances[..., :-1], -1, tf.int32), scores, owned


def _overhang(objects: tf.Tensor, people: tf.Tensor) -> tf.Tensor:
    """Eq. 1 on boxes: how far an object reaches out of a person."""
    return _length(
        tf.maximum(people[..., :2] - objects[..., :2], objects[..., 2:] - people[..., 2:])
    )


def _length(offsets: tf.Tensor) -> tf.Tensor:
    return tf.norm(tf.nn.relu(offsets), axis=-1)


def _damped(ratio: tf.Tensor) -> tf.Tensor:
    return tf.math.log1p(10 * ratio)

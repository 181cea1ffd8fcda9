"""A class-agnostic linker that sees only boxes. scripts/make_box_linker.py trains its weights.

B images, D detections, K possible owners of each, F features.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from ctx_tf.models.contexts.linker import (
    EXCLUDED,
    box_cues,
    likeliest,
    nearest_people,
    with_no_owner,
)
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import relations
from ctx_tf.ops.tensors import batch_gather
from ctx_tf.structures.tensors import PaddedDetections
from ctx_tf.weights_file import Arrays, read_arrays

WEIGHTS_FILE = Path(__file__).parents[2] / "pretrained" / "box_linker.safetensors"
LAYERS = "hidden0", "hidden1", "owner"
_LEAST_SCORE = 1e-3


def link_by_boxes(
    found: PaddedDetections,
    owns: tf.Tensor,
    is_item: tf.Tensor,
    is_far: Any = False,
    are_people: Any = True,
) -> PaddedDetections:
    """The detections with new links for those that `is_item` [B, D] marks.

    Args:
        owns: [B, D] marks the possible owners.
        is_far: [B, D] marks what is played at a distance, as a ball is.
        are_people: The network knows only the shape of people. Other owners get the plain rule.
    """
    people, allowed = nearest_people(found.boxes, owns, limited=True)
    allowed &= is_item[..., None]
    boxes, scores = (batch_gather(x, people) for x in (found.boxes, found.scores))
    features, rule = pair_features(found.boxes, is_far, boxes, scores, allowed)
    logits = rule + tf.where(are_people, correction(features, _weights()), 0.0)
    chosen, chances, owned = likeliest(with_no_owner(logits, allowed), allowed)
    owners = tf.where(owned, tf.gather(people, chosen, batch_dims=2), -1)
    return found._replace(
        owners=tf.where(is_item, owners, found.owners),
        owner_scores=tf.where(is_item, tf.where(owned, chances, 0.0), found.owner_scores),
    )


def pair_features(
    objects: tf.Tensor, is_far: Any, people: tf.Tensor, scores: tf.Tensor, allowed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """[B, D, K, F] and the plain rule's logits, for objects [B, D, 4] and people [B, D, K, 4].

    Scores count only against each other, since every detector has a scale of its own.
    """
    cues, rule = box_cues(objects[:, :, None], people, allowed)

    def behind_best(values: tf.Tensor) -> tf.Tensor:
        best = tf.reduce_max(tf.where(allowed, values, EXCLUDED), -1, keepdims=True)
        return tf.nn.relu(best - values)

    doubt = behind_best(tf.math.log(tf.maximum(scores, _LEAST_SCORE)))
    is_surer = allowed[:, :, None] & (scores[:, :, None] > scores[..., None])
    repeats = tf.reduce_max(tf.where(is_surer, box_ops.iou(people, people), 0.0), axis=-1)
    top = (objects[:, :, None, 1] - people[..., 1]) / box_ops.sides(objects)[:, :, None, 1]
    features = [
        *(value for name, value in cues.items() if name != "x"),  # Left and right are alike.
        tf.sign(top) * tf.math.log(tf.abs(top) + tf.sqrt(top**2 + 1)),  # LiteRT has no asinh.
        behind_best(cues["inside"]),
        tf.minimum(behind_best(rule), 5.0),
        doubt,
        repeats,
        tf.zeros_like(rule) + tf.cast(is_far, tf.float32)[..., None],
    ]
    rule -= doubt / 2 + cues["extra_distance"] / 10
    rivals = _rivals(people, tf.sign(cues["x"]), with_no_owner(rule, allowed))
    return tf.concat([tf.stack(features, axis=-1), rivals], axis=-1), rule


def _rivals(people: tf.Tensor, side: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """[B, D, K, 6] how the object's other likely owners stand, which hints at who hides whom."""
    places = tf.range(tf.shape(logits)[-1])
    shares = tf.nn.softmax(tf.where(places[:-1, None] == places, EXCLUDED, logits[:, :, None]))
    x, *layout = tf.unstack(
        relations.damp(box_ops.encode(people[:, :, None], people[..., None, :])), axis=-1
    )
    covered = box_ops.coverage(people, people)
    cues = [x * side[..., None], *layout, covered, tf.linalg.matrix_transpose(covered)]
    return tf.reduce_sum(tf.stack(cues, axis=-1) * shares[..., :-1, None], axis=-2)


def correction(features: tf.Tensor, weights: Mapping[str, Any]) -> tf.Tensor:
    """[B, D, K] what the network adds to the rule."""
    for name in LAYERS:
        features = tf.matmul(features, weights[f"{name}/kernel"]) + weights[f"{name}/bias"]
        features = features if name == LAYERS[-1] else tf.nn.relu(features)
    return features[..., 0]


@functools.cache
def _weights() -> Arrays:
    """They enter a graph as constants, so no model file or export has to track them."""
    return read_arrays(WEIGHTS_FILE)[0]

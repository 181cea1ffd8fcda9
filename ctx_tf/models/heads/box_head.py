"""The Fast R-CNN head. B images, N boxes, K classes; class 0 of the logits is the background."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part, output_layer, per_class
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import shape_list
from ctx_tf.settings import Count, Positive, configurable
from ctx_tf.structures.tensors import (
    HeadOutputs,
)


class Head(Part):
    """`call(pooled, seeds)` turns [B, N, size, size, C] into float32 features [B, N, F].

    `seeds` [B, 2] are for a training step's random draws, and None everywhere else.

    Attributes:
        pool_size: Cells on each side of a pooled box.
    """

    default_name = "head"
    pool_size = 7


@configurable
class BoxHead(Head):
    """Two fully connected layers, fc6 and fc7, over pooled features."""

    def __init__(self, width: Count = 1024, pool_size: Count = 7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.pool_size = width, pool_size
        options = {"activation": "relu", "kernel_initializer": "he_uniform"}
        self.fc6 = keras.layers.Dense(width, name="fc6", **options)
        self.fc7 = keras.layers.Dense(width, name="fc7", **options)

    def call(self, pooled: tf.Tensor, seeds: tf.Tensor | None = None) -> tf.Tensor:
        batch, count, *_, channels = shape_list(pooled)
        flat = tf.reshape(pooled, [-1, self.pool_size**2 * channels])
        return tf.cast(tf.reshape(self.fc7(self.fc6(flat)), [batch, count, self.width]), tf.float32)


@configurable
class BoxCoder(Part):
    """How the head's outputs stand for boxes.

    Args:
        per_class: Regress a box for each class, as the paper does. One box for all classes learns
            from far fewer images.
        scales: The factors on the four regression targets.
    """

    default_name = "coder"

    def __init__(
        self, per_class: bool = False, scales: Sequence[Positive] = (10, 10, 5, 5), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.per_class, self.scales = per_class, tuple(map(float, scales))

    def encode(self, boxes: tf.Tensor, references: tf.Tensor) -> tf.Tensor:
        return box_ops.encode(boxes, references) * list(self.scales)

    def decode(self, deltas: tf.Tensor, references: tf.Tensor) -> tf.Tensor:
        return box_ops.decode(deltas / list(self.scales), references)

    def select(self, deltas: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The deltas [B, N, 4] for class indices [B, N]."""
        return tf.gather(deltas, labels, batch_dims=2) if self.per_class else deltas[:, :, 0]


class Classifier(Part):
    """The linear classifier and box regressor. With `deviation` 0 its outputs start at zero."""

    def __init__(
        self, classes: Sequence[str], box_a_class: bool, deviation: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.classes, self.box_a_class, self.deviation = tuple(classes), box_a_class, deviation

    def build(self, *shapes: Any) -> None:
        """Made this late, its random start does not depend on which contexts there are."""
        self.scores = output_layer(per_class([None, *self.classes]), "scores", self.deviation)
        boxes = per_class(self.classes if self.box_a_class else [None], 4)
        self.boxes = output_layer(boxes, "boxes", self.deviation / 10)

    def call(self, features: tf.Tensor) -> HeadOutputs:
        shape = [*shape_list(features)[:2], self.boxes.units // 4, 4]
        return HeadOutputs(self.scores(features), tf.reshape(self.boxes(features), shape))

"""The Fast R-CNN head. B images, N boxes, K classes; class 0 of the logits is the background."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part, configurable, output_layer
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import shape_list


class Predictions(NamedTuple):
    logits: tf.Tensor
    """[B, N, 1 + K]."""
    deltas: tf.Tensor
    """[B, N, K, 4], or [B, N, 1, 4] where the classes share one box."""


@configurable
class BoxHead(Part):
    """Two fully connected layers, fc6 and fc7, over pooled features."""

    def __init__(self, width: int = 1024, pool_size: int = 7, **kwargs: Any) -> None:
        super().__init__(**{"name": "head", **kwargs})
        self.width, self.pool_size = width, pool_size
        options = {"activation": "relu", "kernel_initializer": "he_uniform"}
        self.fc6 = keras.layers.Dense(width, name="fc6", **options)
        self.fc7 = keras.layers.Dense(width, name="fc7", **options)

    def call(self, pooled: tf.Tensor, seeds: tf.Tensor | None = None) -> tf.Tensor:
        """[B, N, size, size, C] gives float32 [B, N, width]. Training steps give `seeds` [B, 2]."""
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

    def __init__(
        self, per_class: bool = False, scales: Sequence[float] = (10, 10, 5, 5), **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "coder", **kwargs})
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
        self, classes: int, per_class: bool, deviation: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "classifier", **kwargs})
        self.classes, self.per_class, self.deviation = classes, per_class, deviation
        self.scores = output_layer(1 + classes, "scores", deviation)
        self.boxes = output_layer(4 * (classes if per_class else 1), "boxes", deviation / 10)

    def call(self, features: tf.Tensor) -> Predictions:
        shape = [*shape_list(features)[:2], self.boxes.units // 4, 4]
        return Predictions(self.scores(features), tf.reshape(self.boxes(features), shape))

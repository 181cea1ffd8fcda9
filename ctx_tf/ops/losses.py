"""Loss terms. Each gives one value an entry; objectives mask and normalise them."""

import tensorflow as tf


def huber(residuals: tf.Tensor, knee: float = 1.0) -> tf.Tensor:
    """The loss of section 3, summed over the last axis. Past `knee` its slope is 1."""
    size = tf.abs(residuals)
    return tf.reduce_sum(tf.where(size < knee, size**2 / (2 * knee), size - knee / 2), axis=-1)


def binary_nll(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels, tf.float32), logits)


def class_nll(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def giou(boxes: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """One minus the generalised IoU of each box [..., 4] with its target."""

    def area(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
        width, height = tf.unstack(tf.nn.relu(high - low), axis=-1)
        return width * height

    (low, high), (target_low, target_high) = tf.split(boxes, 2, -1), tf.split(targets, 2, -1)
    shared = area(tf.maximum(low, target_low), tf.minimum(high, target_high))
    hull = area(tf.minimum(low, target_low), tf.maximum(high, target_high)) + 1e-7
    union = area(low, high) + area(target_low, target_high) - shared + 1e-7
    return 2 - shared / union - union / hull

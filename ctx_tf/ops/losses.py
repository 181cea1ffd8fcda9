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

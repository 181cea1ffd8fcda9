"""Noisy-Or multiple instance learning (section 5.1). B images, N regions, K classes."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from ctx_tf.layers.base import Part, output_layer
from ctx_tf.ops.tensors import in_litert

_SMALL_HAZARD = 1e-20
_SERIES_BELOW = 5e-3


class Presence(NamedTuple):
    region_logits: tf.Tensor
    """[B, N, K] logits of p_ir."""
    log_present: tf.Tensor
    """[B, K] log p_i."""
    log_absent: tf.Tensor
    """[B, K] log (1 - p_i)."""


class NoisyOr(Part):
    """Scores each region for each class, and combines them into the image's probability (eq. 5).

    Args:
        classes: K.
        regions: The usual N. The bias starts below -log(N), or the product would saturate at once.
    """

    def __init__(self, classes: int, regions: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes, self.regions = classes, regions
        self.classifier = output_layer(classes, "classifier", bias=-math.log(regions) - 2)

    def call(self, features: tf.Tensor, valid: tf.Tensor) -> Presence:
        """Takes region features [B, N, F], of which `valid` [B, N] marks the real ones."""
        logits = self.classifier(features)
        # Eq. 5 in log space: -log(1 - p_i) is the sum over r of -log(1 - p_ir).
        hazard = tf.reduce_sum(tf.where(valid[..., None], _softplus(logits), 0.0), axis=1)
        log_present = tf.math.log(-_expm1(-tf.maximum(hazard, _SMALL_HAZARD)))
        return Presence(logits, log_present, -hazard)


def _softplus(x: tf.Tensor) -> tf.Tensor:
    """LiteRT's is log(1 + exp(x)) as written, which overflows and rounds small values to zero."""
    if not in_litert():
        return tf.nn.softplus(x)
    small = tf.exp(-tf.abs(x))
    return tf.nn.relu(x) + tf.where(
        small < _SERIES_BELOW, small - small**2 / 2, tf.math.log1p(small)
    )


def _expm1(x: tf.Tensor) -> tf.Tensor:
    """For negative x. LiteRT's rounds small values to zero too."""
    if not in_litert():
        return tf.math.expm1(x)
    return tf.where(x > -_SERIES_BELOW, x + x**2 / 2, tf.math.expm1(x))

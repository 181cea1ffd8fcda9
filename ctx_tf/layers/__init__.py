"""Keras layers for the paper's parts. They work on their own, in any Keras model."""

from ctx_tf.layers.heatmaps import Heatmaps
from ctx_tf.layers.noisy_or import NoisyOr
from ctx_tf.layers.relation_context import RelationContext
from ctx_tf.layers.roi_pool import RoiPool

__all__ = ["Heatmaps", "NoisyOr", "RelationContext", "RoiPool"]

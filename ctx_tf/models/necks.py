"""Necks: the trunk's maps to the maps that proposals and boxes are read from."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part
from ctx_tf.ops.tensors import shape_list
from ctx_tf.settings import Count, configurable


@configurable
class Fpn(Part):
    """A feature pyramid with one output of `width` channels for each of the trunk's maps."""

    default_name = "neck"

    def __init__(self, width: Count = 128, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width

    def build(self, shapes: Sequence[Any]) -> None:  # type: ignore[override]
        def convs(size: int, name: str) -> list[keras.Layer]:
            options = {"padding": "same", "kernel_initializer": "lecun_uniform"}
            return [
                keras.layers.Conv2D(self.width, size, name=f"{name}{level}", **options)
                for level in range(len(shapes))
            ]

        self.laterals, self.smoothers = convs(1, "lateral"), convs(3, "smooth")

    def call(self, maps: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        merged = [lateral(x) for lateral, x in zip(self.laterals, maps, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] += _doubled(merged[level + 1])
        return [smooth(x) for smooth, x in zip(self.smoothers, merged, strict=True)]


def _doubled(maps: tf.Tensor) -> tf.Tensor:
    batch, height, width, channels = shape_list(maps)
    wide = tf.reshape(tf.concat([maps, maps], -1), [batch, height, 2 * width * channels])
    return tf.reshape(tf.concat([wide, wide], -1), [batch, 2 * height, 2 * width, channels])

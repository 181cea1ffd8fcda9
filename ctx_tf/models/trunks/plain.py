"""The demo's trunk."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ctx_tf.models.trunks.base import Trunk
from ctx_tf.ops.images import normalise
from ctx_tf.settings import Count, configurable


@configurable
class PlainTrunk(Trunk):
    """A few plain convolutions that learn from scratch, for the demo.

    Args:
        widths: The channels at strides 2, 4, 8 and so on.
        strides: The maps to return.
    """

    def __init__(
        self, widths: Sequence[Count] = (16, 32, 48), strides: Sequence[Count] = (8,), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.widths, self.strides = tuple(widths), tuple(strides)

        def conv(width: int, stride: int, name: str) -> keras.Layer:
            options = {"activation": "relu", "kernel_initializer": "he_normal", "name": name}
            return keras.layers.Conv2D(width, 3, stride, "same", **options)

        self.reducers = [conv(width, 2, f"reduce{i}") for i, width in enumerate(widths)]
        self.mixers = [conv(widths[s.bit_length() - 2], 1, f"mix{s}") for s in strides]

    def call(self, images: tf.Tensor) -> list[tf.Tensor]:
        x, maps = normalise(images), list[tf.Tensor]()
        for i, reduce in enumerate(self.reducers):
            x = reduce(x)
            if 2 ** (i + 1) in self.strides:
                x = self.mixers[len(maps)](x)
                maps.append(x)
        return maps

"""ROI pooling."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ctx_tf.layers.base import Part
from ctx_tf.ops.pooling import crop_and_resize_max
from ctx_tf.settings import Count


class RoiPool(Part):
    """Pools each box to a fixed grid by crop-and-resize-max, from the level that suits its size.

    Args:
        strides: Pixels a cell for each level, doubling from one to the next.
        size: Cells on each side of the output.
        samples: Bilinear samples on each side of a cell, of which the largest is kept.
    """

    def __init__(
        self, strides: Sequence[Count], size: Count = 7, samples: Count = 2, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.strides, self.size, self.samples = tuple(strides), size, samples

    def call(self, levels: Sequence[tf.Tensor], boxes: tf.Tensor) -> tf.Tensor:
        """Maps [B, H, W, C] and boxes [B, N, 4] in pixels give [B, N, size, size, C]."""
        return crop_and_resize_max(levels, self.strides, boxes, self.size, self.samples)

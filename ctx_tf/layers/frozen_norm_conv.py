"""The convolution of pretrained trunks."""

from typing import Any

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part
from ctx_tf.ops.tensors import in_litert, shape_list


class FrozenNormConv(Part):
    """A convolution and its frozen batch norm as one op, padded evenly on all sides.

    The norm's scale stays apart from the kernel, so that fine-tuning takes steps of the size that
    the kernel was trained with.
    """

    def __init__(
        self, filters: int, size: int, stride: int = 1, start_scale: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.filters, self.size, self.stride, self.start_scale = filters, size, stride, start_scale
        self._folded = False

    def build(self, shape: Any) -> None:  # type: ignore[override]
        kernel = (self.size, self.size, shape[-1], self.filters)
        scale = keras.initializers.Constant(self.start_scale)
        self.kernel = self.add_weight(kernel, "he_uniform", name="kernel")
        self.scale = self.add_weight((self.filters,), scale, trainable=False, name="scale")
        self.bias = self.add_weight((self.filters,), "zeros", trainable=False, name="bias")

    def fold(self) -> None:
        """Moves the scale into the kernel, which saves a pass over it in every later call."""
        self.kernel.assign(self.kernel * self.scale)
        self.scale.assign(tf.ones_like(self.scale))
        self._folded = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        kernel = self.kernel if self._folded else self.kernel * self.scale
        inputs, kernel, bias = (tf.cast(x, self.compute_dtype) for x in (inputs, kernel, self.bias))
        if in_litert() and self.stride == 2 and inputs.shape[-1] == 3:
            return tf.nn.bias_add(self._on_pairs_of_pixels(inputs, kernel), bias)
        padding = "SAME"
        if self.stride > 1:
            edge = [self.size // 2] * 2
            inputs, padding = tf.pad(inputs, [[0, 0], edge, edge, [0, 0]]), "VALID"
        return tf.nn.bias_add(tf.nn.conv2d(inputs, kernel, self.stride, padding), bias)

    def _on_pairs_of_pixels(self, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """The same at stride 2 in about half the time, as LiteRT takes eight channels at once."""
        (batch, height, width, _), edge = shape_list(images), self.size // 2
        rows = tf.reshape(images, [batch, height, width * 3])
        rows = tf.pad(rows, [[0, 0], [edge, edge], [3 * edge, 3 * (edge + width % 2)]])
        pairs = tf.reshape(rows, [batch, height + 2 * edge, (width + 1) // 2 + edge, 6])
        kernel = tf.pad(kernel, [[0, 0], [0, 1], [0, 0], [0, 0]])
        return tf.nn.conv2d(
            pairs, tf.reshape(kernel, [self.size, edge + 1, 6, -1]), [2, 1], "VALID"
        )

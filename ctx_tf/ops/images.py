"""Putting an image on its canvas, the same way wherever TensorFlow runs the detector."""

import tensorflow as tf

from ctx_tf.colours import DEVIATION, MEAN, PADDING
from ctx_tf.ops.tensors import shape_list


@tf.function(
    input_signature=[
        tf.TensorSpec([None, None, 3], tf.uint8),
        tf.TensorSpec([2], tf.int32),
        tf.TensorSpec([2], tf.int32),
    ],
    autograph=False,
)
def place(image: tf.Tensor, canvas: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Resizes a uint8 image to `size`, and pads it below and to the right with the mean colour."""

    def resize(antialias: bool) -> tf.Tensor:
        return tf.saturate_cast(tf.image.resize(image, size, antialias=antialias) + 0.5, tf.uint8)

    given = tf.shape(image)[:2]
    resized = tf.case(
        [
            (tf.reduce_all(given == size), lambda: image),
            (tf.reduce_all(given <= size), lambda: resize(antialias=False)),
        ],
        default=lambda: resize(antialias=True),
    )

    def filler(height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        return tf.tile(tf.constant([[PADDING]], tf.uint8), [height, width, 1])

    rows = tf.concat([resized, filler(size[0], canvas[1] - size[1])], axis=1)
    placed = tf.concat([rows, filler(canvas[0] - size[0], canvas[1])], axis=0)
    return tf.ensure_shape(placed, [None, None, 3])


def normalise(images: tf.Tensor) -> tf.Tensor:
    """From 0-255 to the range that ImageNet trunks expect."""
    *leading, width, _ = shape = shape_list(images)
    # Broadcasting over a row at a time is several times faster than over a pixel.
    rows = tf.reshape(tf.cast(images, tf.float32), [*leading, width * 3])
    return tf.reshape((rows - tf.tile(MEAN, [width])) / tf.tile(DEVIATION, [width]), shape)

"""The inputs of a forward pass, for TensorFlow graphs. Specs leave out the batch axis."""

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases, Inputs
from ctx_tf.ops.images import place
from ctx_tf.ops.matching import Truth
from ctx_tf.ops.tensors import shape_list


def input_specs(external_boxes: int | None = None, objects: int | None = None) -> Inputs:
    """The spec of each input, for any canvas. None allows any number of those rows."""

    def rows(count: int | None, *dtypes: tf.DType) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([count, 4]), *(tf.TensorSpec([count], dtype) for dtype in dtypes)]

    external = rows(external_boxes, tf.bool, tf.int32, tf.float32)
    return {
        "image": tf.TensorSpec([None, None, 3], tf.uint8),
        "image_size": tf.TensorSpec([2], tf.int32),
        "original_size": tf.TensorSpec([2], tf.int32),
        "threshold": tf.TensorSpec([]),
        "external_boxes": dict(zip(("boxes", "valid", "labels", "scores"), external, strict=True)),
        "truth": Truth(*rows(objects, tf.int32, tf.bool, tf.bool, tf.int32, tf.bool)),
    }


def image_inputs(pixels: NDArray[np.uint8], canvases: Canvases, flipped: bool = False) -> Inputs:
    """An upright image on its canvas, with its two sizes."""
    original = np.array(pixels.shape[:2], np.int32)
    canvas, size = canvases.fit_with(np, original)
    with tf.device("CPU"):  # A GPU is for the model.
        image = place(tf.reverse(pixels, [1]) if flipped else pixels, canvas, size).numpy()
    return {"image": image, "image_size": size, "original_size": original}


def image_inputs_in_graph(images: tf.Tensor, canvases: Canvases) -> Inputs:
    """`image_inputs` for a batch [B, H, W, 3], as TensorFlow ops."""
    original = tf.shape(images)[1:3]
    canvas, size = canvases.fit_with(tf.experimental.numpy, original)
    if images.shape[0] == 1:
        placed = place(images[0], canvas, size)[None]
    else:
        placed = tf.map_fn(lambda image: place(image, canvas, size), images)
    size, original = (tf.tile(x[None], [shape_list(images)[0], 1]) for x in (size, original))
    return {"image": placed, "image_size": size, "original_size": original}

"""Images and labels as the arrays that a forward pass takes, without the batch axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases, resized_boxes
from ctx_tf.data.dataset import Example
from ctx_tf.data.digests import image_digests
from ctx_tf.data.images import read_image
from ctx_tf.data.proposals import external_boxes
from ctx_tf.errors import UserError
from ctx_tf.ops.images import place
from ctx_tf.ops.matching import Truth
from ctx_tf.ops.tensors import shape_list
from ctx_tf.structures.detections import NO_OWNER

Inputs = dict[str, Any]

_FEWEST_ROWS = 16


def input_specs(external_boxes: int | None = None) -> Inputs:
    """The spec of each input, for any canvas. None allows any number of external boxes."""

    def rows(count: int | None, *dtypes: tf.DType) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([count, 4]), *(tf.TensorSpec([count], dtype) for dtype in dtypes)]

    external = rows(external_boxes, tf.bool, tf.int32, tf.float32)
    return {
        "image": tf.TensorSpec([None, None, 3], tf.uint8),
        "image_size": tf.TensorSpec([2], tf.int32),
        "original_size": tf.TensorSpec([2], tf.int32),
        "threshold": tf.TensorSpec([]),
        "external_boxes": dict(zip(("boxes", "valid", "labels", "scores"), external, strict=True)),
        "truth": Truth(*rows(None, tf.int32, tf.bool, tf.bool, tf.int32)),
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


class View(NamedTuple):
    """An example as a step sees it."""

    number: int
    """The example's place in its list."""
    flipped: bool = False


@dataclass(frozen=True, eq=False)
class Views:
    """The inputs of each view of some examples.

    Args:
        mirrored: Each class's index in a flipped image, where left and right classes swap. None
            where images must not be flipped.
        same_rows: Pad every image's truth alike, so that XLA compiles once a canvas.
    """

    examples: Sequence[Example]
    canvases: Canvases
    mirrored: Sequence[int] | None = None
    same_rows: bool = False

    @cached_property
    def digests(self) -> list[str]:
        return image_digests(self.examples)

    @cached_property
    def _most_objects(self) -> int:
        return max(len(example.boxes) for example in self.examples)

    def rows(self, views: Sequence[View]) -> int:
        """The length to which a batch's truth is padded."""
        own = max(len(self.examples[view.number].boxes) for view in views)
        most = self._most_objects if self.same_rows else own
        return max(-(-most // _FEWEST_ROWS), 1) * _FEWEST_ROWS

    def sizes(self, view: View) -> Inputs:
        example = self.examples[view.number]
        original = np.array([example.height, example.width], np.int32)
        return {"image_size": self.canvases.fit_with(np, original).size, "original_size": original}

    def image(self, view: View) -> NDArray[np.uint8]:
        pixels = read_image(self.examples[view.number].source)
        return image_inputs(pixels, self.canvases, view.flipped)["image"]

    def truth(self, view: View, rows: int) -> Truth:
        example, (size, original) = self.examples[view.number], self.sizes(view).values()
        boxes = resized_boxes(example.boxes, original, size, view.flipped)
        owners = np.full(len(boxes), NO_OWNER) if example.owners is None else example.owners

        def padded(values: NDArray, dtype: type, fill: int = 0) -> NDArray:
            result: NDArray = np.full((rows, *values.shape[1:]), fill, dtype)
            result[: len(values)] = values
            return result

        return Truth(
            padded(boxes, np.float32),
            padded(self._labels(example.labels, view), np.int32),
            padded(~example.crowd, np.bool_),
            padded(example.crowd, np.bool_),
            padded(owners, np.int32, NO_OWNER),
        )

    def external_boxes(self, view: View, count: int) -> dict[str, NDArray[Any]]:
        example, (size, original) = self.examples[view.number], self.sizes(view).values()
        if example.proposals is None:
            raise UserError(
                f"The model takes its boxes from files, and {example.file_name} has none. Add them"
                " with ctx_tf.data.proposals.with_proposals."
            )
        boxes = external_boxes(example.proposals, original, size, view.flipped, count)
        return boxes | {"labels": self._labels(boxes["labels"], view)}

    def _labels(self, labels: NDArray[np.int32], view: View) -> NDArray[np.int32]:
        if view.flipped and self.mirrored is not None:
            return np.array(self.mirrored, np.int32)[labels]
        return labels

"""The graph that is exported: from a batch of images to the response. B images, D detections."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Category
from ctx_tf.export.box_inputs import SentBoxes
from ctx_tf.export.decoding import Checked, Status, check, decode
from ctx_tf.models.detector import Outputs
from ctx_tf.models.storage import Model
from ctx_tf.ops.images import place
from ctx_tf.structures.detections import NO_OWNER

ENCODED, DECODED, INPUT = "serving_default", "image_tensor", "inputs"

_IMAGES_AT_ONCE = 4
_NO_CLASS = -1

Response = dict[str, tf.Tensor]


def class_numbers(categories: Sequence[Category]) -> NDArray[np.signedinteger]:
    """What `detection_classes` holds for each class: its id if possible, else its place from 1."""
    ids = [category.id for category in categories]
    for dtype in np.int32, np.int64:
        limits = np.iinfo(dtype)
        if all(isinstance(id_, int) and limits.min <= id_ <= limits.max for id_ in ids):
            return np.array(ids, dtype)
    return np.arange(1, len(ids) + 1, dtype=np.int32)


def signatures(model: Model, max_pixels: int) -> dict[str, tuple[Callable, list[tf.TensorSpec]]]:
    """Each signature's function and inputs. They share one trace of the detector.

    Every image gets a pass of its own, so not even rounding depends on the rest of its batch.
    """
    canvases = Canvases(model.detector.canvases)
    sent = SentBoxes(model.detector, class_numbers(model.categories))
    one_image = [tf.TensorSpec([None, None, 3], tf.uint8)]
    one_image += [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in sent.specs]

    @tf.function(input_signature=one_image, autograph=False)
    def detect(pixels: tf.Tensor, *boxes: tf.Tensor) -> tuple[Outputs, tf.Tensor]:
        original = tf.shape(pixels)[:2]
        canvas, size = canvases.fit_with(tf.experimental.numpy, original)
        image, threshold = place(pixels, canvas, size), tf.constant(model.threshold, tf.float32)
        given = sent.given(original[None], size[None], *boxes) if boxes else None
        outputs = model.detector(image[None], size[None], original[None], threshold, given=given)
        return tf.nest.map_structure(lambda x: x[0], outputs), original

    specs = tf.nest.map_structure(
        lambda x: tf.TensorSpec(x.shape, x.dtype), detect.get_concrete_function().structured_outputs
    )

    def nothing() -> tuple[Outputs, tf.Tensor]:
        return tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), specs)

    def signature(read: Callable[[tf.Tensor, int], Checked]) -> Callable[..., Response]:
        def answer(item: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
            image, *boxes = item
            status, pixels = read(image, max_pixels)
            if boxes:
                is_bad = (status == int(Status.OK)) & ~sent.are_sound(*boxes)
                status = tf.where(is_bad, int(Status.BAD_BOXES), status)
            is_fine = status == int(Status.OK)
            return *tf.cond(is_fine, lambda: detect(pixels, *boxes), nothing), status

        def serve(inputs: tf.Tensor, *boxes: tf.Tensor) -> Response:
            results = tf.map_fn(
                answer,
                (inputs, *boxes),
                parallel_iterations=_IMAGES_AT_ONCE,
                fn_output_signature=(*specs, tf.TensorSpec([], tf.int32)),
            )
            return _response(model, *results)

        return serve

    files = tf.TensorSpec([None], tf.string, INPUT)
    pixels = tf.TensorSpec([None, None, None, 3], tf.uint8, INPUT)
    return {
        ENCODED: (signature(decode), [files, *sent.specs]),
        DECODED: (signature(check), [pixels, *sent.specs]),
    }


def _response(model: Model, outputs: Outputs, sizes: tf.Tensor, status: tf.Tensor) -> Response:
    real = tf.range(outputs.scores.shape[1]) < outputs.count[:, None]
    numbers = tf.gather(class_numbers(model.categories), outputs.labels)
    names = tf.gather([category.name for category in model.categories], outputs.labels)
    sizes = tf.cast(sizes, tf.float32)
    return {
        "detection_boxes": tf.gather(outputs.boxes, [1, 0, 3, 2], axis=-1),
        "detection_scores": outputs.scores,
        "detection_classes": tf.where(real, numbers, tf.constant(_NO_CLASS, numbers.dtype)),
        "detection_names": tf.where(real, names, ""),
        "detection_attached_to": tf.where(real, outputs.owners, NO_OWNER),
        "detection_attachment_scores": outputs.owner_scores,
        "num_detections": outputs.count,
        "image_info": tf.stack([sizes, sizes, tf.ones_like(sizes), tf.zeros_like(sizes)], axis=1),
        "score_threshold": tf.fill(tf.shape(status), tf.constant(model.threshold, tf.float32)),
        "status": status,
    }

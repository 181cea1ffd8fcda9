"""The graph that is exported: from a batch of images to the response. B images, D detections."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Category
from ctx_tf.data.inputs import image_inputs_in_graph, input_specs
from ctx_tf.export.box_inputs import BoxInputs
from ctx_tf.export.decoding import Checked, Status, check, decode
from ctx_tf.inference.runner import trace
from ctx_tf.models.storage import TrainedDetector
from ctx_tf.structures.detections import NO_OWNER, Verdict
from ctx_tf.structures.tensors import PaddedDetections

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


def describe_items(model: TrainedDetector) -> dict[str, Any]:
    """What a client needs to read the verdicts."""
    return {
        "items": model.detector.items,
        "required_items": model.roles.required_items if model.roles else (),
        "verdicts": {verdict.name.lower(): verdict.value for verdict in Verdict},
    }


def signatures(
    model: TrainedDetector, max_pixels: int
) -> dict[str, tuple[Callable, list[tf.TensorSpec]]]:
    """Each signature's function and inputs. They share one trace of the detector.

    Every image gets a pass of its own, so not even rounding depends on the rest of its batch.
    """
    canvases = Canvases(model.detector.canvases)
    box_inputs = BoxInputs(model.detector, class_numbers(model.categories))
    one_image = [tf.TensorSpec([None, None, 3], tf.uint8)]
    one_image += [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in box_inputs.specs]
    specs = input_specs(model.detector.proposer.count)
    names = ["image", "image_size", "original_size"] + ["external_boxes"] * bool(box_inputs.specs)
    run = trace(model.detector, {name: specs[name] for name in names}, batch_size=1)

    @tf.function(input_signature=one_image, autograph=False)
    def detect(pixels: tf.Tensor, *boxes: tf.Tensor) -> tuple[PaddedDetections, tf.Tensor]:
        inputs = image_inputs_in_graph(pixels[None], canvases)
        if boxes:
            sizes = inputs["original_size"], inputs["image_size"]
            inputs["external_boxes"] = box_inputs.external_boxes(*sizes, *boxes)
        return tf.nest.map_structure(lambda x: x[0], (run(inputs), inputs["original_size"]))

    outputs = tf.nest.map_structure(
        lambda x: tf.TensorSpec(x.shape, x.dtype), detect.get_concrete_function().structured_outputs
    )

    def nothing() -> tuple[PaddedDetections, tf.Tensor]:
        return tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), outputs)

    def signature(read: Callable[[tf.Tensor, int], Checked]) -> Callable[..., Response]:
        def answer(item: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
            image, *boxes = item
            status, pixels = read(image, max_pixels)
            if boxes:
                is_bad = (status == int(Status.OK)) & ~box_inputs.are_sound(*boxes)
                status = tf.where(is_bad, int(Status.BAD_BOXES), status)
            is_fine = status == int(Status.OK)
            return *tf.cond(is_fine, lambda: detect(pixels, *boxes), nothing), status

        def serve(inputs: tf.Tensor, *boxes: tf.Tensor) -> Response:
            results = tf.map_fn(
                answer,
                (inputs, *boxes),
                parallel_iterations=_IMAGES_AT_ONCE,
                fn_output_signature=(*outputs, tf.TensorSpec([], tf.int32)),
            )
            return _response(model, *results)

        return serve

    files = tf.TensorSpec([None], tf.string, INPUT)
    pixels = tf.TensorSpec([None, None, None, 3], tf.uint8, INPUT)
    return {
        ENCODED: (signature(decode), [files, *box_inputs.specs]),
        DECODED: (signature(check), [pixels, *box_inputs.specs]),
    }


def _response(
    model: TrainedDetector, outputs: PaddedDetections, sizes: tf.Tensor, status: tf.Tensor
) -> Response:
    real = outputs.valid
    numbers = tf.gather(class_numbers(model.categories), outputs.labels)
    names = tf.gather([category.name for category in model.categories], outputs.labels)
    sizes = tf.cast(sizes, tf.float32)
    verdicts = {
        "detection_p_lacks": outputs.p_lacks,
        "detection_verdicts": tf.where(real[..., None], outputs.verdicts, int(Verdict.NONE)),
    }
    return (verdicts if model.detector.items else {}) | {
        "detection_boxes": tf.gather(outputs.boxes, [1, 0, 3, 2], axis=-1),
        "detection_scores": outputs.scores,
        "detection_classes": tf.where(real, numbers, tf.constant(_NO_CLASS, numbers.dtype)),
        "detection_names": tf.where(real, names, ""),
        "detection_attached_to": tf.where(real, outputs.owners, NO_OWNER),
        "detection_attachment_scores": outputs.owner_scores,
        "num_detections": tf.reduce_sum(tf.cast(real, tf.int32), axis=1),
        "image_info": tf.stack([sizes, sizes, tf.ones_like(sizes), tf.zeros_like(sizes)], axis=1),
        "score_threshold": tf.fill(tf.shape(status), float(model.detector.threshold)),
        "status": status,
    }

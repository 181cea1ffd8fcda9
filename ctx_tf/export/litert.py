"""Converting the detector, or any function of images, to a LiteRT file of built-in ops."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.lite.python.convert_phase import ConverterError

from ctx_tf.data.canvas import flat_inputs
from ctx_tf.data.inputs import input_specs
from ctx_tf.errors import UserError
from ctx_tf.export.dead_leaves import dead_leaves
from ctx_tf.export.quantization import quantize
from ctx_tf.export.signatures import describe_items
from ctx_tf.files import write_atomically
from ctx_tf.models.detector import Detector
from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.models.storage import TrainedDetector
from ctx_tf.ops.matching import Truth
from ctx_tf.ops.tensors import pad_rows, tracing_for_litert
from ctx_tf.structures.tensors import Tensors

MODEL_FILE, DESCRIPTION_FILE = "model.tflite", "model.json"

_CALIBRATION_SIZE = 256, 320


def export(model: TrainedDetector, export_dir: Path, content: bytes) -> Path:
    """Writes the converted model with what a client needs to know, and returns its path."""
    description = {
        "canvases": model.detector.canvases,
        "threshold": float(model.detector.threshold),
        "classes": [dataclasses.asdict(category) for category in model.categories],
        **describe_items(model),
    }
    write_atomically(export_dir / MODEL_FILE, content)
    write_atomically(export_dir / DESCRIPTION_FILE, json.dumps(description, indent=1).encode())
    return export_dir / MODEL_FILE


def convert(
    function: Callable[[Tensors], Tensors], specs: Mapping[str, tf.TensorSpec], int8: bool
) -> bytes:
    """A file with one signature, which has the function's names for its inputs and outputs.

    Args:
        specs: Of a batch of one. "image" is RGB from 0 to 255, and its sides may be None.
    """
    named = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()}
    with tracing_for_litert("int8" if int8 else "float32"):
        traced = tf.function(function, autograph=False).get_concrete_function(named)
    owner = tf.Module()
    owner.weights = list(traced.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], owner)
    converter.exclude_conversion_metadata = True
    try:
        content = converter.convert()
    except ConverterError as error:
        ops = ", ".join(dict.fromkeys(re.findall(r"error: [^'\n]*'tfl?\.(\w+)'", str(error))))
        raise _cannot_run(f"this model's use of {ops or 'some op'}") from error
    if not int8:
        return content
    spec = specs["image"]
    size = [side or usual for side, usual in zip(spec.shape[1:3], _CALIBRATION_SIZE, strict=True)]
    images = (image[None].astype(spec.dtype.as_numpy_dtype) for image in dead_leaves(*size))
    return quantize(content, "image", images)


def convert_detector(
    detector: Detector,
    int8: bool,
    more: Callable[[ForwardPass], Tensors] = lambda _: {},
    truth_rows: int = 0,
) -> bytes:
    """The whole forward pass for one image on any canvas. docs/serving.md lists its tensors.

    Args:
        more: Reads further outputs from the pass.
        truth_rows: If those need the labels, the length to which they will be padded.
    """
    nested = input_specs(detector.proposer.count, truth_rows)
    if not detector.takes_boxes:
        del nested["external_boxes"]
    if not truth_rows:
        del nested["truth"]
    nested = tf.nest.map_structure(lambda x: tf.TensorSpec([1, *x.shape], x.dtype), nested)
    specs = flat_inputs(nested)

    def detect(inputs: Tensors) -> Tensors:
        boxes = {name: inputs[f"external_{name}"] for name in nested.get("external_boxes", ())}
        truth = Truth(*(inputs.get(f"truth_{name}") for name in Truth._fields))
        forward = detector.forward(inputs | {"external_boxes": boxes, "truth": truth})
        found = forward.detections._asdict() | more(forward)
        return {name: x for name, x in found.items() if x.shape[-1] != 0}

    content, sample = convert(detect, specs, int8), detector.sample_inputs()
    sample["truth"] = tf.nest.map_structure(lambda x: pad_rows(x, truth_rows), sample["truth"])
    sample = flat_inputs(sample | {"threshold": tf.zeros([1])})
    try:  # Some ops convert, and then refuse their types or shapes.
        run = Interpreter(model_content=content).get_signature_runner()
        run(**{name: sample[name].numpy() for name in specs})
    except RuntimeError as error:
        raise _cannot_run(f"this model ({error})") from error
    return content


def _cannot_run(what: str) -> UserError:
    return UserError(
        f"LiteRT cannot run {what}. Rewrite the part of your own that is at fault, or keep to"
        " --precision=float32 and --format=saved_model."
    )

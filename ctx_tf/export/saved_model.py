"""Writing a model as the next version of a folder that TF Serving watches."""

import dataclasses
import errno
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from ctx_tf.data.images import MAX_PIXELS
from ctx_tf.errors import UserError
from ctx_tf.export.box_inputs import BoxInputs
from ctx_tf.export.signatures import (
    DECODED,
    ENCODED,
    INPUT,
    class_numbers,
    describe_items,
    signatures,
)
from ctx_tf.models.storage import TrainedDetector

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
CLASSES_FILE = "assets.extra/classes.json"
ITEMS_FILE = "assets.extra/items.json"

_WARMUP_REDUCTION = 8


def export(model: TrainedDetector, export_dir: Path, max_pixels: int = MAX_PIXELS) -> Path:
    """Returns the version's folder, which appears whole or not at all."""
    if (export_dir / tf.saved_model.SAVED_MODEL_FILENAME_PB).exists():
        raise UserError(f"{export_dir} is one exported version. Export to the folder above it.")
    export_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=export_dir) as private:
        staged = Path(private, "model")  # Unlike its parent, it gets the usual permissions.
        try:
            _write(model, staged, max_pixels)
        except tf.errors.ResourceExhaustedError as error:
            reason = error.message.splitlines()[0]
            raise UserError(f"The export to {export_dir} failed: {reason}") from error
        for path in filter(Path.is_file, staged.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        return publish(staged, export_dir)


def publish(staged: Path, export_dir: Path) -> Path:
    """Renames a folder to the next version. Exports that run at once each get their own."""
    while True:
        names = (path.name for path in export_dir.iterdir())
        version = 1 + max((int(name) for name in names if name.isdecimal()), default=0)
        try:
            return staged.rename(export_dir / str(version))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


def _write(model: TrainedDetector, folder: Path, max_pixels: int) -> None:
    archive = keras.export.ExportArchive()
    for name, (function, specs) in signatures(model, max_pixels).items():
        archive.add_endpoint(name, function, specs)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    archive.write_out(str(folder), options, verbose=False)

    numbers = class_numbers(model.categories).tolist()
    classes = [
        {"class": number, **dataclasses.asdict(category)}
        for number, category in zip(numbers, model.categories, strict=True)
    ]
    (folder / CLASSES_FILE).parent.mkdir()
    (folder / CLASSES_FILE).write_text(json.dumps(classes, indent=1))
    if model.detector.items:
        (folder / ITEMS_FILE).write_text(json.dumps(describe_items(model), indent=1))
    with tf.io.TFRecordWriter(str(folder / WARMUP_FILE)) as writer:
        for log in _warmup_requests(model):
            writer.write(log.SerializeToString())


def _warmup_requests(model: TrainedDetector) -> Iterator[prediction_log_pb2.PredictionLog]:
    """One for each signature and canvas: a small image of noise in the canvas's shape."""
    box_inputs = BoxInputs(model.detector, class_numbers(model.categories))
    for canvas in model.detector.canvases:
        size = [side // _WARMUP_REDUCTION for side in canvas]
        pixels = np.random.default_rng(0).integers(0, 256, [*size, 3], np.uint8)
        for name, image in (ENCODED, tf.io.encode_jpeg(pixels)), (DECODED, pixels):
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = name
            for key, value in {
                INPUT: tf.stack([image]).numpy(),
                **box_inputs.sample(*size),
            }.items():
                request.inputs[key].CopyFrom(tf.make_tensor_proto(value))
            yield log

"""Our cases that detect objects."""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import ctx_tf
from ctx_tf.benchmark.materials import (
    PEOPLE_FILE,
    check_device,
    facts_of,
    files_in,
    generated_jpeg,
    people_seen,
    precision_of,
    same_size,
)
from ctx_tf.benchmark.worker import PHOTOS_IN_TURN, Case
from ctx_tf.data.canvas import Canvases, Inputs
from ctx_tf.data.images import read_image
from ctx_tf.data.inputs import image_inputs, input_specs
from ctx_tf.errors import UserError
from ctx_tf.export.signatures import ENCODED, INPUT
from ctx_tf.hardware import choose_hardware
from ctx_tf.inference.predictor import Predictor
from ctx_tf.inference.runner import Runner
from ctx_tf.inference.tensorflow_backend import TensorFlowBackend
from ctx_tf.layers.base import building
from ctx_tf.models import Detector, storage
from ctx_tf.models.contexts.person import PersonContext
from ctx_tf.precision import Precision
from ctx_tf.training.transfer import copy_weights

PEOPLE = 10
_MIXED_SIZES = 24


def inference(
    images: str, size: list[int], batch: int, gpu: bool, bfloat16: bool, gin_params: list[str]
) -> Case:
    """The detector as the predictor traces it, from pixels on the host to detections there."""
    detector, _, hardware = same_size(size, batch, gpu, bfloat16, gin_params)
    detector.trunk.fold()
    inputs, facts = inputs_of(detector, images, batch), facts_of(detector)
    runner = Runner(lambda x: detector(x), {k: input_specs()[k] for k in inputs[0]}, hardware)

    def call(_: int) -> None:
        first, *_rest = runner(inputs)
        facts["detections"] = int(first.valid.sum())

    return Case(call, facts)


def api(model: str, images: str, count: int = 1, precision: Precision | None = None) -> Case:
    """`predict` on `count` JPEGs a call."""
    predictor = ctx_tf.load(model, precision or precision_of(model))
    paths = files_in(images, max(count, PHOTOS_IN_TURN))

    def call(turn: int) -> None:
        chosen = paths[:count] if count > 1 else [paths[turn % len(paths)]]
        predictor.predict([path.read_bytes() for path in chosen])

    facts = {"precision": predictor.precision, "classes": len(predictor.categories)}
    if (people := Path(images, PEOPLE_FILE)).exists():
        facts["people"] = people.read_text()
    return Case(call, facts, len(paths) if count == 1 else 1, divisor=count)


def saved_model(model: str, images: str) -> Case:
    loaded = tf.saved_model.load(str(Path(model, "1")))
    files = [path.read_bytes() for path in files_in(images, PHOTOS_IN_TURN)]

    def call(turn: int) -> None:
        response = loaded.signatures[ENCODED](**{INPUT: tf.constant([files[turn % len(files)]])})
        if {name: x.numpy() for name, x in response.items()}["status"].any():
            raise UserError("The SavedModel could not decode a photo.")

    return Case(call, warm_ups=len(files))


def litert_size(model: str) -> Case:
    def call(_: int) -> float:
        with tempfile.TemporaryDirectory(dir=Path(model).parent) as folder:
            return ctx_tf.load(model, "int8").export(folder, "litert").stat().st_size / 2**20

    return Case(call, warm_ups=0, measures_itself=True)


def contexts(model: str, images: str, kept: list[str]) -> Case:
    """The model with only the contexts named, and otherwise the same weights."""
    whole = storage.load_model(Path(model))
    detector = with_contexts(whole.detector, kept)
    detector.trunk.fold()
    [inputs] = inputs_of(detector, images, 1)
    facts = {"people": admit_people(detector, inputs, PEOPLE)} if "person" in kept else {}
    predictor = Predictor(
        TensorFlowBackend(dataclasses.replace(whole, detector=detector), choose_hardware(False))
    )
    return Case(lambda _: predictor.predict([inputs["image"]]), facts)


def with_contexts(whole: Detector, kept: Sequence[str]) -> Detector:
    saved = keras.saving.serialize_keras_object(whole)
    config = saved["config"]
    pairs = zip(whole.contexts, config["contexts"], strict=True)
    config["contexts"] = [own for context, own in pairs if context.name in kept]
    if len(config["contexts"]) < len(kept):
        raise UserError("This row needs a --model_dir with both contexts, from gin/full.gin.")
    with building():
        detector = keras.saving.deserialize_keras_object(saved)
    copy_weights(whole, detector, detector.parts())
    return detector


def admit_people(detector: Detector, inputs: Inputs, count: int) -> int:
    """Gives the add-on predictor the best `count` people, and returns how many it then sees."""
    context = detector.context(PersonContext)
    context.predictor.people.configure(max_detections=count, score_floor=0.0)  # type: ignore[attr-defined]
    forward = detector.forward({name: tf.constant(x[None]) for name, x in inputs.items()})
    return int(people_seen(forward)[0])


def compilations(model: str, gpu: bool) -> Case:
    """The traces and XLA programs that images of new sizes cause, once each canvas is warm."""
    dumps = Path(tempfile.mkdtemp(dir=Path(model).parent))
    os.environ["XLA_FLAGS"] = f"--xla_dump_to='{dumps}' --xla_dump_hlo_as_text"
    check_device(gpu)
    predictor, facts = ctx_tf.load(model, "float32"), dict[str, Any]()

    def caused_by(sizes: Sequence[Sequence[int]]) -> tuple[int, int]:
        before = set(dumps.glob("*before_optimizations.txt"))
        spy = mock.patch.object(Detector, "forward", autospec=True, side_effect=Detector.forward)
        with spy as tracing:
            predictor.predict(generated_jpeg(height, width, 0) for height, width in sizes)
        return tracing.call_count, len(set(dumps.glob("*before_optimizations.txt")) - before)

    def call(turn: int) -> int:
        canvases = predictor.detector.canvases
        first = caused_by([*canvases] * (predictor.hardware.batch_size + 1))  # Full and single.
        if not (all if gpu else any)(first):
            raise UserError("The first compilation was not seen, so none can be counted.")
        facts.update(zip(("canvases", "traces", "programs"), (len(canvases), *first), strict=True))
        return sum(
            caused_by(np.random.default_rng(turn).integers(64, 2000, (_MIXED_SIZES, 2)).tolist())
        )

    return Case(call, facts, warm_ups=0, measures_itself=True)


def inputs_of(detector: Detector, images: str, count: int) -> list[Inputs]:
    canvases = Canvases(detector.canvases)
    return [image_inputs(read_image(path), canvases) for path in files_in(images, count)]

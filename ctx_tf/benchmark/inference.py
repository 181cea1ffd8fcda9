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
    check_device,
    configure_same_size,
    facts_of,
    files_in,
    generated_jpeg,
    untrained,
)
from ctx_tf.benchmark.worker import PHOTOS_IN_TURN, Case
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.images import read_image
from ctx_tf.data.pipeline import on_canvas
from ctx_tf.errors import UserError
from ctx_tf.export.signatures import ENCODED, INPUT
from ctx_tf.inference.predictor import Predictor
from ctx_tf.inference.runner import traced
from ctx_tf.layers.base import describe, revive
from ctx_tf.models import storage
from ctx_tf.models.contexts.person import PersonContext
from ctx_tf.models.detector import Detector
from ctx_tf.models.heads.selection import Selection
from ctx_tf.models.proposals.base import Proposals
from ctx_tf.models.scene import Scene

PEOPLE = 10
_MIXED_SIZES = 24


def inference(
    images: str, size: list[int], batch: int, gpu: bool, bfloat16: bool, gin_params: list[str]
) -> Case:
    """The detector as the predictor traces it, from pixels on the host to detections there."""
    keras.config.set_dtype_policy("mixed_bfloat16" if bfloat16 else "float32")
    configure_same_size(size, gin_params, gpu)
    detector = untrained().detector
    detector.trunk.fold()
    pixels = np.stack([read_image(path) for path in files_in(images, batch)])
    sizes, facts = tf.constant([size] * batch), facts_of(detector)
    detect = traced(detector, [tf.TensorSpec(x.shape, x.dtype) for x in (pixels, sizes, sizes)])

    def call(_: int) -> None:
        outputs = tf.nest.map_structure(lambda x: x.numpy(), detect(pixels, sizes, sizes))
        facts["detections"] = int(outputs.count[0])

    return Case(call, facts)


def api(model: str, images: str, count: int = 1) -> Case:
    """`predict` on `count` JPEGs a call."""
    predictor = ctx_tf.load(model)
    paths = files_in(images, max(count, PHOTOS_IN_TURN))

    def call(turn: int) -> None:
        chosen = paths[:count] if count > 1 else [paths[turn % len(paths)]]
        predictor.predict(path.read_bytes() for path in chosen)

    warm_ups = len(paths) if count == 1 else 1
    return Case(call, facts_of(predictor.model.detector), warm_ups, divisor=count)


def saved_model(model: str, images: str) -> Case:
    loaded = tf.saved_model.load(str(Path(model, "1")))
    files = [path.read_bytes() for path in files_in(images, PHOTOS_IN_TURN)]

    def call(turn: int) -> None:
        response = loaded.signatures[ENCODED](**{INPUT: tf.constant([files[turn % len(files)]])})
        if {name: x.numpy() for name, x in response.items()}["status"].any():
            raise UserError("The SavedModel could not decode a photo.")

    return Case(call, warm_ups=len(files))


def model_alone(model: str, images: str) -> Case:
    """Images that are already decoded and on their canvas."""
    predictor = ctx_tf.load(model)
    pixels = _on_canvases(predictor.model.detector, files_in(images, PHOTOS_IN_TURN))
    return Case(lambda _: predictor.predict(pixels), warm_ups=1, divisor=len(pixels))


def contexts(model: str, images: str, kept: list[str]) -> Case:
    """The model with only the contexts named, and otherwise the same weights."""
    whole = storage.load_model(Path(model))
    detector = with_contexts(whole.detector, kept)
    detector.trunk.fold()
    pixels, threshold, facts = _on_canvases(detector, files_in(images, 1)), whole.threshold, {}
    if "person" in kept:
        threshold, facts["people"] = admit_people(detector, pixels[0], PEOPLE)
    predictor = Predictor(dataclasses.replace(whole, detector=detector, threshold=threshold))
    return Case(lambda _: predictor.predict(pixels), facts)


def with_contexts(whole: Detector, kept: Sequence[str]) -> Detector:
    description = describe(whole)
    description["settings"]["contexts"] = describe([c for c in whole.contexts if c.name in kept])
    if len(description["settings"]["contexts"]) < len(kept):
        raise UserError("This row needs a --model_dir with both contexts, from gin/full.gin.")
    detector = revive(description)
    detector.make_weights()
    arrays = storage.arrays_of(storage.weights_of(whole))
    for name, weight in storage.weights_of(detector).items():
        # The final classifier has fewer inputs, and fc7's come first.
        weight.assign(arrays[name][tuple(map(slice, weight.shape))])
    return detector


def admit_people(detector: Detector, canvas: np.ndarray, count: int) -> tuple[float, int]:
    """Sets the least score of a person so that the add-on predictor gets the best `count`.

    Returns that score, and the number of people that the context then observes.
    """
    context = detector.context(PersonContext)
    inputs = {"image": tf.constant(canvas[None]), "image_size": tf.constant([canvas.shape[:2]])}
    scene = Scene(detector, inputs)
    proposals = Proposals(scene.regions.boxes, scene.regions.proposed)
    people = Selection(count + 1, 0.0).select(
        proposals, scene.first_pass, detector.coder, scene.image_size, context.person_label
    )
    context.predictor.person_threshold = least = float(np.mean(people.scores[0, -2:]))
    return least, int(np.any(context.observe(scene)["confidences"][0], axis=-1).sum())


def compilations(model: str, gpu: bool) -> Case:
    """The traces and XLA programs that images of new sizes cause, once each canvas is warm."""
    dumps = Path(tempfile.mkdtemp(dir=Path(model).parent))
    os.environ["XLA_FLAGS"] = f"--xla_dump_to='{dumps}' --xla_dump_hlo_as_text"
    check_device(gpu)
    predictor, facts = ctx_tf.load(model), dict[str, Any]()

    def caused_by(sizes: Sequence[Sequence[int]]) -> tuple[int, int]:
        before = set(dumps.glob("*before_optimizations.txt"))
        spy = mock.patch.object(
            Detector, "outputs_of", autospec=True, side_effect=Detector.outputs_of
        )
        with spy as tracing:
            predictor.predict(generated_jpeg(height, width, 0) for height, width in sizes)
        return tracing.call_count, len(set(dumps.glob("*before_optimizations.txt")) - before)

    def call(turn: int) -> int:
        canvases = predictor.model.detector.canvases
        first = caused_by(canvases)
        if not (all if gpu else any)(first):
            raise UserError("The first compilation was not seen, so none can be counted.")
        facts.update(zip(("canvases", "traces", "programs"), (len(canvases), *first), strict=True))
        return sum(
            caused_by(np.random.default_rng(turn).integers(64, 2000, (_MIXED_SIZES, 2)).tolist())
        )

    return Case(call, facts, warm_ups=0, measures_itself=True)


def _on_canvases(detector: Detector, paths: Sequence[Path]) -> list[np.ndarray]:
    return [on_canvas(read_image(path), Canvases(detector.canvases)) for path in paths]

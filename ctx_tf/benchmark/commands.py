"""Our cases that do a command's work on a folder, its files included."""

import tempfile
import time
from pathlib import Path

import ctx_tf
from ctx_tf.benchmark.materials import files_in
from ctx_tf.benchmark.worker import LABELS_FILE, Case
from ctx_tf.errors import UserError
from ctx_tf.inference.outputs import PredictionWriter, find_sources, output_folder


def predict(model: str, images: str) -> Case:
    loaded = ctx_tf.load(model)
    return Case(lambda _: _predict(loaded, images), warm_ups=1, divisor=len(files_in(images)))


def evaluate(model: str, images: str) -> Case:
    """Each call traces the model anew, so the time for a single image is taken off."""
    loaded, labels = ctx_tf.load(model), Path(images, LABELS_FILE)

    def seconds(subset: int | None) -> float:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(dir=Path(model).parent) as output_dir:
            loaded.evaluate(labels, images=images, subset=subset, output_dir=output_dir)
        return time.perf_counter() - start

    others = len(files_in(images)) - 1
    return Case(lambda _: seconds(None) - seconds(1), {}, 1, others, measures_itself=True)


def whole_predict(model: str, images: str, count: int) -> Case:
    """Loading and compiling included."""
    source = images if count > 1 else files_in(images)[0]
    return Case(lambda _: _predict(ctx_tf.load(model), source), warm_ups=0)


def _predict(model: ctx_tf.Model, source: str | Path) -> None:
    with (
        tempfile.TemporaryDirectory(dir=model.model_dir and model.model_dir.parent) as output_dir,
        PredictionWriter(output_folder(output_dir), find_sources(source)) as writer,
    ):
        writer.write(model.stream)
    if writer.failures:
        raise UserError(writer.failures[0])

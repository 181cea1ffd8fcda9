"""Our cases that do a command's work on a folder, its files included."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ctx_tf
from ctx_tf.benchmark import worker
from ctx_tf.benchmark.materials import files_in, precision_of
from ctx_tf.benchmark.worker import LABELS_FILE, Case
from ctx_tf.errors import UserError
from ctx_tf.inference.outputs import PredictionWriter, find_sources, output_folder

_CTX_TF = "import sys; from ctx_tf.cli.main import main; sys.exit(main())"


def predict(model: str, images: str) -> Case:
    loaded = ctx_tf.load(model, precision_of(model))
    return Case(lambda _: _predict(loaded, images), warm_ups=1, divisor=len(files_in(images)))


def evaluate(model: str, images: str) -> Case:
    """The time for a single image is taken off, which leaves out what each call costs once."""
    loaded, labels = ctx_tf.load(model, precision_of(model)), Path(images, LABELS_FILE)

    def seconds(subset: int | None) -> float:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(dir=Path(model).parent) as output_dir:
            loaded.evaluate(labels, images=images, subset=subset, output_dir=output_dir)
        return time.perf_counter() - start

    others = len(files_in(images)) - 1
    return Case(lambda _: seconds(None) - seconds(1), {}, 1, others, measures_itself=True)


def command(model: str, images: str, count: int) -> Case:
    """`ctx-tf predict` in a process of its own. The warm-up converts the model."""
    return Case(lambda _: _run_predict(model, images, count)[0], warm_ups=1, measures_itself=True)


def command_memory(model: str, images: str) -> Case:
    return Case(lambda _: _run_predict(model, images, 1)[1] / 1e6, {}, 1, measures_itself=True)


def import_tensorflow() -> Case:
    return Case(lambda _: _run("-c", "import tensorflow")[0], warm_ups=1, measures_itself=True)


def _run_predict(model: str, images: str, count: int) -> tuple[float, int]:
    source = images if count > 1 else files_in(images)[0]
    flags = f"--model_dir={model}", f"--precision={precision_of(model)}", f"--images={source}"
    with tempfile.TemporaryDirectory(dir=Path(model).parent) as output_dir:
        return _run("-c", _CTX_TF, "predict", *flags, f"--output_dir={output_dir}")


def _run(*arguments: str) -> tuple[float, int]:
    """The seconds and peak bytes of a Python process.

    A small process starts it, since Linux counts a parent's memory towards its child's peak.
    """
    timing = [sys.executable, "-P", worker.__file__, sys.executable, "-P", *arguments]
    return tuple(json.loads(subprocess.check_output(timing)))


def _predict(model: ctx_tf.Model, source: str | Path) -> None:
    with (
        tempfile.TemporaryDirectory(dir=model.model_dir and model.model_dir.parent) as output_dir,
        PredictionWriter(output_folder(output_dir), find_sources(source)) as writer,
    ):
        writer.write(model.stream)
    if writer.failures:
        raise UserError(writer.failures[0])

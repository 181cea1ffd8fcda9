"""Our cases that run a command. Each turn runs it afresh, from loading the model on."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from tqdm import tqdm

from ctx_tf.benchmark.materials import files_in
from ctx_tf.benchmark.worker import LABELS_FILE, Case
from ctx_tf.cli.main import build_parser
from ctx_tf.errors import UserError


def predict(model: str, images: str) -> Case:
    return _after_start_up(len(files_in(images)), "predict", model, f"--images={images}")


def evaluate(model: str, images: str) -> Case:
    data = f"--data={Path(images, LABELS_FILE)}", f"--images={images}"
    return _after_start_up(len(files_in(images)), "evaluate", model, *data)


def whole_predict(model: str, images: str, count: int) -> Case:
    """Loading and compiling included."""
    source = images if count > 1 else files_in(images)[0]
    return Case(lambda _: _run("predict", model, f"--images={source}"), warm_ups=0)


def _after_start_up(count: int, command: str, model: str, *flags: str) -> Case:
    """Seconds an image from when the command's progress bar passes the first, to its end."""
    ticks, facts = list[float](), dict[str, Any](images=count)

    def timed(items: Any, *arguments: Any, **options: Any) -> Any:
        def ticking() -> Iterator[Any]:
            for item in items:
                yield item
                ticks.append(time.perf_counter())

        bar = tqdm(items, *arguments, **options)
        bar.iterable = ticking() if bar.total == count else items
        return bar

    def call(_: int) -> float:
        ticks.clear()
        start = time.perf_counter()
        with mock.patch("ctx_tf.progress.tqdm", timed):
            end = _run(command, model, *flags)
        if len(ticks) != count:
            raise UserError(f"The progress bar of {command} passed {len(ticks)} of {count} images.")
        facts["seconds of start-up"] = round(ticks[0] - start, 1)
        return end - ticks[0]

    return Case(call, facts, warm_ups=0, divisor=count - 1, measures_itself=True)


def _run(command: str, model: str, *flags: str) -> float:
    """Returns the time at which it ended."""
    with tempfile.TemporaryDirectory(dir=Path(model).parent) as output_dir:
        argv = [command, f"--model_dir={model}", f"--output_dir={output_dir}", *flags]
        args = build_parser().parse_args(argv)
        args.run(args)
        return time.perf_counter()

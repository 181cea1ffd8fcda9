"""Our cases that train, or feed training."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import gin
import numpy as np
import tensorflow as tf

from ctx_tf.benchmark.materials import (
    DEFAULT_CONFIG,
    configure_same_size,
    examples_in,
    facts_of,
    untrained,
)
from ctx_tf.benchmark.worker import Case
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Example
from ctx_tf.data.pipeline import training_batches
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.splits import with_validation
from ctx_tf.hardware import Hardware, choose_hardware
from ctx_tf.models.detector import Detector
from ctx_tf.models.storage import load_model
from ctx_tf.training.batches import Feed
from ctx_tf.training.config import parse_config
from ctx_tf.training.frozen_steps import FrozenPieces
from ctx_tf.training.loop import Loop
from ctx_tf.training.stages import Schedule
from ctx_tf.training.step import Stepper
from ctx_tf.training.trainer import train

_PIPELINE_BATCH, _PIPELINE_STEPS = 4, 64
_TRAINED_FOR_EACH_SCORED = 5


def step(
    images: str, size: list[int], batch: int, gpu: bool, bfloat16: bool, gin_params: list[str]
) -> Case:
    """A step of the base stage on decoded images, in seconds an image."""
    configure_same_size(size, gin_params, gpu)
    hardware = choose_hardware(mixed_precision=bfloat16)
    with hardware.strategy.scope():
        detector = untrained().detector
    stage = gin.get_bindings("train")["stages"][0]
    stepper = Stepper(detector, Schedule(stage, 10**5, batch), hardware)
    known = len(detector.classes)
    examples = [replace(e, labels=e.labels % known) for e in examples_in(images)[:batch]]
    first = next(_batches(detector, examples, hardware, batch, steps=1))
    inputs = tf.nest.map_structure(np.asarray, hardware.strategy.experimental_local_results(first))
    iterator = iter(
        hardware.strategy.distribute_datasets_from_function(
            lambda _: tf.data.Dataset.from_tensors(inputs[0]).repeat()
        )
    )

    def call(_: int) -> None:
        stepper.step(iterator, wants_to_stop=False)
        tf.test.experimental.sync_devices()

    return Case(call, facts_of(detector), warm_ups=3 if gpu else 2, divisor=batch)


def pipeline(model: str, images: str) -> Case:
    """CPU seconds an image, summed over all threads, from files to training batches."""
    hardware, detector = choose_hardware(), load_model(Path(model)).detector
    examples = examples_in(images)

    def call(_: int) -> float:
        start = time.process_time()
        for _batch in _batches(detector, examples, hardware, _PIPELINE_BATCH, _PIPELINE_STEPS):
            pass
        return time.process_time() - start

    kilobytes = np.mean([len(example.source.read_bytes()) for example in examples]) / 1000
    count = _PIPELINE_BATCH * _PIPELINE_STEPS
    return Case(call, {"kB a file": round(kilobytes)}, 1, count, measures_itself=True)


def whole_run(
    workspace: str, data: str, data_images: str | None, train_images: int, gin_params: list[str]
) -> Case:
    """The seconds of all of `train`, for each image that passes through a base stage's step."""
    cache = [f"FeatureCache.directory = {f'{workspace}/cache'!r}", "FeatureCache.spare_gb = 1"]
    parse_config([DEFAULT_CONFIG], [*cache, *gin_params])
    # On a cut dataset `min_steps` would add epochs, which come from the cache and flatter it.
    stages = [
        replace(s, min_steps=1) if s.epochs else s for s in gin.get_bindings("train")["stages"]
    ]
    dataset = with_validation(read_dataset(data, data_images))
    examples = dataset.splits["train"][:train_images]
    scored = dataset.splits["val"][: max(1, len(examples) // _TRAINED_FOR_EACH_SCORED)]
    dataset = replace(dataset, splits={"train": examples, "val": scored})
    facts, run_stage = dict[str, Any]({"images": len(examples)}), Loop.run

    def timed_stage(loop: Loop, schedule: Schedule) -> None:
        start = time.perf_counter()
        run_stage(loop, schedule)
        facts.setdefault("images counted", schedule.steps * schedule.batch_size)
        facts[f"seconds in {schedule.stage.name}"] = round(time.perf_counter() - start)
        if loop.cache is None or loop.cache.full:
            facts["cache"] = "full or off"

    def call(turn: int) -> float:
        start = time.perf_counter()
        with mock.patch.object(Loop, "run", timed_stage):
            result = train(dataset, Path(workspace, f"run{turn}"), stages=stages)
        seconds = time.perf_counter() - start
        facts.update({"seconds in all": round(seconds), **facts_of(result.model.detector)})
        return seconds / facts["images counted"]

    return Case(call, facts, warm_ups=0, measures_itself=True)


def _batches(
    detector: Detector, examples: Sequence[Example], hardware: Hardware, size: int, steps: int
) -> Iterator[Any]:
    feed = Feed(examples, Canvases(detector.canvases), hardware)

    def plan() -> Any:
        batches = training_batches(examples, feed.canvases, size, flip=True, seed=0)
        return itertools.islice(enumerate(batches), steps)

    return feed.iterate(FrozenPieces(detector, ["image"], (), None), plan, size)

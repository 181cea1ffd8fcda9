"""Our cases that train, or feed training."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import gin
import numpy as np
import tensorflow as tf

from ctx_tf.benchmark.materials import DEFAULT_CONFIG, examples_in, facts_of, same_size
from ctx_tf.benchmark.worker import Case
from ctx_tf.config import gin_config
from ctx_tf.data.canvas import Canvases
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.splits import with_validation
from ctx_tf.data.views import Views
from ctx_tf.hardware import Hardware, choose_hardware
from ctx_tf.models import Detector
from ctx_tf.models.storage import load_model
from ctx_tf.training import Loop, Stage, train
from ctx_tf.training.frozen_steps import FrozenSteps
from ctx_tf.training.loop import iterate
from ctx_tf.training.stages import Schedule
from ctx_tf.training.step import Stepper
from ctx_tf.training.time_estimate import TimeEstimate

_PIPELINE_BATCH, _PIPELINE_STEPS = 4, 64
_TRAINED_FOR_EACH_SCORED = 5


def step(
    images: str, size: list[int], batch: int, gpu: bool, bfloat16: bool, gin_params: list[str]
) -> Case:
    """A step of the base stage on decoded images, in seconds an image."""
    detector, stage, hardware = same_size(size, batch, gpu, bfloat16, gin_params)
    stepper = Stepper(detector, Schedule(stage, 10**5, batch), hardware)
    first = next(batches(detector, images, hardware, batch, steps=1))
    iterator = iter(tf.data.Dataset.from_tensors(first).repeat())

    def call(_: int) -> None:
        stepper.step(iterator, wants_to_stop=False)
        tf.test.experimental.sync_devices()

    return Case(call, facts_of(detector), warm_ups=3 if gpu else 2, divisor=batch)


def pipeline(model: str, images: str) -> Case:
    """CPU seconds an image, summed over all threads, from files to training batches."""
    hardware, detector = choose_hardware(), load_model(Path(model)).detector

    def call(_: int) -> float:
        loading = batches(detector, images, hardware, _PIPELINE_BATCH, _PIPELINE_STEPS)
        start = time.process_time()
        for _batch in loading:
            pass
        return time.process_time() - start

    kilobytes = np.mean([len(e.source.read_bytes()) for e in examples_in(images)]) / 1000
    count = _PIPELINE_BATCH * _PIPELINE_STEPS
    return Case(call, {"kB a file": round(kilobytes)}, 1, count, measures_itself=True)


def whole_run(
    workspace: str, data: str, data_images: str | None, train_images: int, gin_params: list[str]
) -> Case:
    """The seconds of all of `train`, for each image that passes through a base stage's step."""
    cache = [f"FeatureCache.directory = {f'{workspace}/cache'!r}", "FeatureCache.spare_gb = 1"]
    dataset = with_validation(read_dataset(data, data_images))
    examples = dataset.splits["train"][:train_images]
    scored = dataset.splits["val"][: max(1, len(examples) // _TRAINED_FOR_EACH_SCORED)]
    dataset = replace(dataset, splits={"train": examples, "val": scored})
    facts, run_stage = dict[str, Any]({"images": len(examples)}), Loop.run

    def timed_stage(loop: Loop, schedule: Schedule, estimate: TimeEstimate) -> None:
        start = time.perf_counter()
        run_stage(loop, schedule, estimate)
        facts.setdefault("images counted", schedule.steps * schedule.batch_size)
        facts[f"seconds in {schedule.stage.name}"] = round(time.perf_counter() - start)
        facts.update(facts_of(loop.model.detector))
        if loop.cache is None or loop.cache.full:
            facts["cache"] = "full or off"

    def call(turn: int) -> float:
        folder, start = Path(workspace, f"run{turn}"), time.perf_counter()
        with (
            gin_config([DEFAULT_CONFIG], [*cache, *gin_params]),
            mock.patch.object(Loop, "run", timed_stage),
        ):
            # On a cut dataset `min_steps` would add epochs from the cache, which flatter it.
            stages = gin.get_bindings("train")["stages"]
            stages = [replace(s, min_steps=1) if s.epochs else s for s in stages]
            train(dataset, folder, stages=stages)
        seconds = time.perf_counter() - start
        facts["seconds in all"] = round(seconds)
        return seconds / facts["images counted"]

    return Case(call, facts, warm_ups=0, measures_itself=True)


def batches(
    detector: Detector, images: str, hardware: Hardware, size: int, steps: int
) -> Iterator[Any]:
    """As training loads them without a cache."""
    known = len(detector.classes)
    examples = [replace(e, labels=e.labels % known) for e in examples_in(images)]
    views = Views(examples, Canvases(detector.canvases), range(known), hardware.xla)
    schedule = Schedule(Stage("load", (), (), min_steps=steps, batch_size=size), 0, size)
    return iterate(FrozenSteps(detector, lambda _: None, None), views, schedule, hardware, 0, 0)

"""The one loop that runs every stage."""

import contextlib
import functools
import itertools
import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gin
import tensorflow as tf

from ctx_tf.data.batches import make_dataset, training_batches
from ctx_tf.data.dataset import Example
from ctx_tf.data.digests import digest
from ctx_tf.data.views import Views
from ctx_tf.errors import UserError
from ctx_tf.hardware import Hardware
from ctx_tf.interrupts import stop_requests
from ctx_tf.models.storage import TrainedDetector, weights_of
from ctx_tf.progress import progress
from ctx_tf.settings import Natural, NonNegative
from ctx_tf.training.best_weights import BestWeights
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.clusters import sample_pairs
from ctx_tf.training.frozen_steps import FrozenSteps
from ctx_tf.training.run_dir import RunDir
from ctx_tf.training.stages import Schedule, Stage
from ctx_tf.training.step import DivergenceError, Stepper
from ctx_tf.training.time_estimate import TimeEstimate
from ctx_tf.training.validation import Validator

logger = logging.getLogger(__name__)

_LOG_EVERY = 20


@gin.configurable(allowlist=["checkpoint_seconds", "validations"])
@dataclass
class Loop:
    """Trains a model's stages, one at a time.

    Args:
        watched: Held-out images to score along the way.
        checkpoint_seconds: The most work that a kill can lose.
        validations: How often to score `watched` in each stage that changes the detections. The
            stage ends with the best of those weights, if they are clearly better than its last.
    """

    model: TrainedDetector
    run_dir: RunDir
    views: Views
    watched: Sequence[Example]
    hardware: Hardware
    cache: FeatureCache | None
    seed: int
    checkpoint_seconds: NonNegative = 120
    validations: Natural = 2

    @functools.cached_property
    def validator(self) -> Validator:
        return Validator(self.model, self.hardware, self.cache)

    def run(self, schedule: Schedule, estimate: TimeEstimate) -> None:
        """Runs a stage from its checkpoint, or else from its start, to its end."""
        stage = schedule.stage
        seed = int(digest([self.seed, stage.name])[:7], 16)
        self._begin(stage, seed)
        if self.cache:
            self.cache.release()
        stepper = Stepper(self.model.detector, schedule, self.hardware, self.cache)
        best = self._best_weights(stage)
        stepper.state |= best.state if best else {}
        start = self.run_dir.restore_checkpoint(stage.name, stepper.state)
        self.hardware.agree(f"{stage.name} {start}")
        if start:
            logger.info("Resuming stage %r at step %d of %d.", stage.name, start, schedule.steps)
        try:
            with self.run_dir.summaries(stage.name).as_default(), _without_locals():
                self._take_steps(stepper, best, schedule, estimate, seed, start)
        except DivergenceError as error:
            raise UserError(
                f"Stopped after step {stepper.steps_taken} of stage {stage.name!r}. This"
                f" overflowed: {error}. {self.run_dir.path} keeps what was saved before."
                f" Try a lower {stage.name}/Stage.learning_rate in a new --model_dir."
            ) from error

    def _take_steps(
        self,
        stepper: Stepper,
        best: BestWeights | None,
        schedule: Schedule,
        estimate: TimeEstimate,
        seed: int,
        start: int,
    ) -> None:
        batches = iterate(stepper.frozen, self.views, schedule, self.hardware, seed, start)
        stage, saved, totals = schedule.stage, time.monotonic(), []
        check_at = {schedule.steps * (n + 1) // self.validations for n in range(self.validations)}
        if best and "first_pass" not in stage.learns and not start:
            self._validate(best, schedule, 0)  # The stage starts from a finished detector.

        def save(step: int) -> None:
            stepper.check_weights()
            self.run_dir.save_checkpoint(stage.name, step, stepper.state)

        bar = progress(None, stage.name, total=schedule.steps, initial=start, unit="step")
        with stop_requests() as requested, bar:
            for step in range(start + 1, schedule.steps + 1):
                terms, stop = stepper.step(batches, requested.is_set())
                totals.append(terms)
                bar.update()
                estimate.step_done(schedule, step, len(stepper.frozen.postponed))
                if step % _LOG_EVERY == 0 or step == schedule.steps:
                    bar.set_postfix(loss=f"{_log(totals, schedule, step):.3f}", refresh=False)
                    totals.clear()
                if best and step in check_at:
                    self._validate(best, schedule, step)
                if stop or time.monotonic() - saved >= self.checkpoint_seconds:
                    save(step)
                    saved = time.monotonic()
                if stop:
                    logger.warning("Saved at step %d. The same command resumes.", step)
                    raise KeyboardInterrupt
            if requested.is_set():
                save(schedule.steps)
                raise KeyboardInterrupt
        stepper.check_weights()

    def _begin(self, stage: Stage, seed: int) -> None:
        """A resumed stage repeats this too, and its checkpoint then restores what it learns."""
        detector = self.model.detector
        for context in detector.contexts:
            context.begin_stage(detector.base, stage.learns)
        if stage.fits_relations and (layer := detector.parts().get("relations")) is not None:
            layer.adapt(*sample_pairs(self.views.examples, stage.flip, seed), seed)

    def _best_weights(self, stage: Stage) -> BestWeights | None:
        has_objects = any((~example.crowd).any() for example in self.watched)
        if not (self.validations and has_objects and {"first_pass", "final"} & {*stage.learns}):
            return None
        weights = weights_of(self.model.detector, stage.learns)
        detect = functools.partial(self.validator.detect, self.watched, "Validating", stage.learns)
        return BestWeights(weights, self.model.categories, self.watched, detect)

    def _validate(self, best: BestWeights, schedule: Schedule, step: int) -> None:
        ap50, ap = best.check(step, step == schedule.steps)
        values = schedule.stage.name, step, ap50, ap
        logger.info("Stage %r, step %d: AP50 %.3f, AP %.3f on the calibration slice.", *values)
        tf.summary.scalar("calibration/AP50", ap50, step)
        tf.summary.scalar("calibration/AP", ap, step)


@contextlib.contextmanager
def _without_locals() -> Iterator[None]:
    """A traceback would keep the loader's threads alive, and they would hang Python's exit."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def iterate(
    frozen: FrozenSteps, views: Views, schedule: Schedule, hardware: Hardware, seed: int, start: int
) -> Iterator[Any]:
    """A distributed iterator over a stage's batches from step `start` on."""
    stage = schedule.stage
    size, flip = schedule.batch_size, stage.flip and views.mirrored is not None
    views = replace(views, augmentation=stage.augmentation, repeat_rare=stage.repeat_rare)
    endless = enumerate(training_batches(views, size, flip, seed), seed)
    batches = list(itertools.islice(endless, start, schedule.steps))
    frozen.fill(views, (view for _, batch in batches for view in batch))
    load = functools.partial(frozen.load, views)
    dataset = functools.partial(make_dataset, views, batches, load, frozen.specs, size)
    return iter(hardware.strategy.distribute_datasets_from_function(dataset))


def _log(totals: list[dict[str, float]], schedule: Schedule, step: int) -> float:
    """Writes the terms' means to TensorBoard, and returns the mean loss."""
    means = {name: sum(terms[name] for terms in totals) / len(totals) for name in totals[0]}
    tf.summary.scalar("gradient_norm", means.pop("gradient_norm"), step)
    tf.summary.scalar("learning_rate", schedule.rate(step - 1), step)
    for name, mean in means.items():
        tf.summary.scalar(f"loss/{name}", mean, step)
    return sum(means.values())

"""The one loop that runs every stage."""

import itertools
import logging
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import gin
import tensorflow as tf

from ctx_tf.data.digests import digest
from ctx_tf.data.pipeline import Batch, training_batches
from ctx_tf.errors import UserError
from ctx_tf.evaluation.coco import score
from ctx_tf.interrupts import stop_requests
from ctx_tf.models.storage import Model
from ctx_tf.progress import progress
from ctx_tf.training.batches import Feed
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.clusters import fit_clusters
from ctx_tf.training.frozen_steps import FrozenPieces
from ctx_tf.training.run_dir import RunFolder
from ctx_tf.training.stages import Schedule, Stage
from ctx_tf.training.step import NotFiniteError, Stepper
from ctx_tf.training.validation import detect

logger = logging.getLogger(__name__)

_LOG_EVERY = 20


@gin.configurable(allowlist=["checkpoint_seconds", "validations"])
@dataclass
class Loop:
    """Trains a model's stages, one at a time.

    Args:
        watched: Held-out images to score along the way.
        checkpoint_seconds: The most work that a kill can lose.
        validations: How often to score `watched` in each stage that changes the detections.
    """

    model: Model
    folder: RunFolder
    train: Feed
    watched: Feed
    cache: FeatureCache | None
    seed: int
    checkpoint_seconds: float = 120
    validations: int = 2

    def run(self, schedule: Schedule) -> None:
        """Runs a stage from its checkpoint, or else from its start, to its end."""
        stage, detector = schedule.stage, self.model.detector
        seed = int(digest([self.seed, stage.name])[:7], 16)
        stepper = Stepper(detector, schedule, self.train.hardware)
        start = self.folder.restore_checkpoint(stage.name, stepper.state)
        self.train.hardware.agree(f"{stage.name} {start}")
        if start:
            logger.info("Resuming stage %r at step %d of %d.", stage.name, start, schedule.steps)
        else:
            self._begin(stage, seed)

        iterator = self._inputs(schedule, seed, start)
        checks = range(1, self.validations + 1) if {"first_pass", "final"} & {*stage.learns} else ()
        check_at = {schedule.steps * check // self.validations for check in checks}

        saved, totals = time.monotonic(), []
        bar = progress(None, stage.name, total=schedule.steps, initial=start, unit="step")
        with self.folder.summaries(stage.name).as_default(), stop_requests() as requested, bar:
            for step in range(start + 1, schedule.steps + 1):
                try:
                    terms, stop = stepper.step(iterator, requested.is_set())
                except NotFiniteError as error:
                    raise UserError(
                        f"Stopped at step {step} of stage {stage.name!r}. Not finite: {error}."
                        f" {self.folder.path} keeps the last good checkpoint. Try a lower"
                        f" {stage.name}/Stage.learning_rate in a new --model_dir."
                    ) from error
                totals.append(terms)
                bar.update()
                if step % _LOG_EVERY == 0 or step == schedule.steps:
                    bar.set_postfix(loss=f"{_log(totals, schedule, step):.3f}", refresh=False)
                    totals.clear()
                if stop or time.monotonic() - saved >= self.checkpoint_seconds:
                    self.folder.save_checkpoint(stage.name, step, stepper.state)
                    saved = time.monotonic()
                if stop:
                    logger.warning("Saved at step %d. The same command resumes.", step)
                    raise KeyboardInterrupt
                if step in check_at:
                    self._validate(schedule, step)
            if requested.is_set():
                self.folder.save_checkpoint(stage.name, schedule.steps, stepper.state)
                raise KeyboardInterrupt

    def _begin(self, stage: Stage, seed: int) -> None:
        detector = self.model.detector
        for context in detector.contexts:
            context.begin_stage(detector, stage.learns)
        if stage.fits_relations and (layer := detector.parts().get("relations")) is not None:
            centres = fit_clusters(self.train.examples, layer.clusters, stage.flip, seed)
            layer.centres.assign(centres)

    def _inputs(self, schedule: Schedule, seed: int, start: int) -> Iterator[Any]:
        """The stage's batches from step `start` on, as far precomputed as it allows."""
        stage, feed = schedule.stage, self.train

        def batches() -> Iterator[tuple[int, Batch]]:
            size = schedule.batch_size
            plan = training_batches(feed.examples, feed.canvases, size, stage.flip, seed)
            return itertools.islice(enumerate(plan, seed), start, schedule.steps)

        reads = {piece for o in stage.objectives for piece in o.reads(self.model.detector)}
        # Adding true boxes changes the regions as a learning proposer would.
        changes = ["proposer"] if any(o.adds_truth() for o in stage.objectives) else []
        pieces = self.pieces(reads, [*stage.learns, *changes])
        return feed.iterate(pieces, batches, schedule.batch_size)

    def pieces(self, reads: Collection[str], learns: Collection[str] = ()) -> FrozenPieces:
        return FrozenPieces(self.model.detector, reads, learns, self.cache)

    def _validate(self, schedule: Schedule, step: int) -> None:
        detector, stage = self.model.detector, schedule.stage
        pieces = self.pieces(detector.detection_reads(), stage.learns)
        found = detect(self.model, self.watched, pieces, "Validating")
        limit = detector.selection.max_detections
        metrics = score(self.model.categories, self.watched.examples, found, limit)
        if metrics["AP"] is not None:
            values = stage.name, step, metrics["AP50"], metrics["AP"]
            logger.info("Stage %r, step %d: AP50 %.3f, AP %.3f on the calibration slice.", *values)
            for name in ("AP", "AP50"):
                tf.summary.scalar(f"calibration/{name}", metrics[name], step)


def _log(totals: list[dict[str, float]], schedule: Schedule, step: int) -> float:
    """Writes the terms' means to TensorBoard, and returns the mean loss."""
    means = {name: sum(terms[name] for terms in totals) / len(totals) for name in totals[0]}
    tf.summary.scalar("gradient_norm", means.pop("gradient_norm"), step)
    tf.summary.scalar("learning_rate", schedule.rate(step - 1), step)
    for name, mean in means.items():
        tf.summary.scalar(f"loss/{name}", mean, step)
    return sum(means.values())

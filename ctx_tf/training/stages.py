"""A stage of training: what learns, from which losses, on which schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
import tensorflow as tf

from ctx_tf.data.augmentation import Augmentation
from ctx_tf.errors import UserError
from ctx_tf.settings import Count, Natural, NonNegative, Positive, configurable
from ctx_tf.training.objectives import Objective


class _Reduced:
    """Tells a Keras optimizer that the loop has already summed the replicas' gradients."""

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        return grads_and_vars


class _AdamW(_Reduced, keras.optimizers.AdamW):
    pass


class _Sgd(_Reduced, keras.optimizers.SGD):
    pass


@configurable
@dataclass(frozen=True)
class Stage:
    """Parts that the detector lacks are passed over, and so is a stage that is left with none.

    Args:
        learns: The names of parts.
        epochs: The length, but at least `min_steps`.
        min_steps: Counted at `batch_size`, as are `warmup_steps` and `drops`. A larger global batch
            takes fewer steps at a higher rate: in proportion for SGD, by the square root for AdamW.
        batch_size: Images a step over all replicas. It is rounded up to a multiple of their number.
        optimizer: "adamw", or "sgd" with momentum 0.9.
        drops: The steps at which the rate falls tenfold. None decays it along a cosine.
        rate_factors: (part, factor) pairs for parts that learn at another rate.
        clip_norm: The limit on the norm of the whole gradient.
        flip: Show each image mirrored half of the time. Left and right classes then swap.
        augmentation: None shows the images as they are.
        repeat_rare: Draw images with a rare class up to four times as often.
        fits_relations: Start by fitting the relation clusters to training pairs.
    """

    name: str
    learns: Sequence[str]
    objectives: Sequence[Objective]
    epochs: NonNegative = 0
    min_steps: Natural = 0
    batch_size: Count = 4
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Positive = 5e-4
    weight_decay: NonNegative = 0.05
    warmup_steps: Natural = 100
    drops: Sequence[Natural] | None = None
    rate_factors: Sequence[tuple[str, NonNegative]] = ()
    clip_norm: Positive = 10.0
    flip: bool = True
    augmentation: Augmentation | None = None
    repeat_rare: bool = False
    fits_relations: bool = False

    def __post_init__(self) -> None:
        if max(self.epochs, self.min_steps) <= 0:
            raise UserError(f"Stage {self.name!r} needs epochs or min_steps.")


@dataclass(frozen=True)
class Schedule:
    """A stage's steps and rates for one dataset and one global batch."""

    stage: Stage
    images: int
    batch_size: int

    @property
    def _growth(self) -> float:
        return self.batch_size / self.stage.batch_size

    @property
    def steps(self) -> int:
        by_epochs = self.stage.epochs * self.images / self.batch_size
        return math.ceil(max(by_epochs, self.stage.min_steps / self._growth))

    def rate(self, step: tf.Tensor) -> tf.Tensor:
        stage, step = self.stage, tf.cast(step, tf.float32)
        peak = stage.learning_rate * self._growth ** (1.0 if stage.optimizer == "sgd" else 0.5)
        warmup = max(1.0, min(stage.warmup_steps / self._growth, self.steps / 5))
        if stage.drops is None:
            decay = (1 + tf.cos(math.pi * step / self.steps)) / 2
        else:
            passed = step * self._growth >= tf.constant(stage.drops, tf.float32)
            decay = 0.1 ** tf.reduce_sum(tf.cast(passed, tf.float32))
        return peak * tf.minimum((step + 1) / warmup, 1.0) * decay

    def optimizer(self, factor: float) -> keras.Optimizer:
        """An optimizer at `factor` times the rate. It expects gradients summed over replicas."""
        options = {"learning_rate": _Rate(self, factor), "weight_decay": self.stage.weight_decay}
        if self.stage.optimizer == "sgd":
            optimizer = _Sgd(momentum=0.9, name="sgd", **options)
        else:
            optimizer = _AdamW(name="adamw", **options)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer


class _Rate(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule: Schedule, factor: float) -> None:
        self._schedule, self._factor = schedule, factor

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._schedule.rate(step) * self._factor

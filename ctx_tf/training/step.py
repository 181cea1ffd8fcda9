"""One update of the weights, the same whatever the number of replicas."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ctx_tf.data.canvas import Inputs
from ctx_tf.errors import UserError
from ctx_tf.hardware import Hardware
from ctx_tf.models import Detector, ForwardPass
from ctx_tf.models.storage import weights_of
from ctx_tf.structures.tensors import Tensors
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.frozen_steps import FrozenSteps
from ctx_tf.training.stages import Schedule

_LARGEST_WEIGHT = 1e6
_VOTES = "votes to stop"


class DivergenceError(UserError):
    """A loss, the gradient or a weight overflowed."""


class Stepper:
    """Sums the replicas' gradients, then checks, clips and applies them.

    Attributes:
        state: The weights that the stage may change, and the optimizers' own.
        frozen: Loads the batches that `step` takes.
    """

    def __init__(
        self,
        detector: Detector,
        schedule: Schedule,
        hardware: Hardware,
        cache: FeatureCache | None = None,
    ) -> None:
        self._detector, self._schedule, self._hardware = detector, schedule, hardware
        stage = schedule.stage
        self._objectives = [o for o in stage.objectives if o.applies_to(detector)]
        true_boxes = any(objective.adds_truth() for objective in self._objectives)
        self.frozen = FrozenSteps(detector, self._losses, cache, stage.learns, true_boxes)
        self.state = weights_of(detector, stage.learns)
        groups: dict[float, list[keras.Variable]] = {}
        for name, weight in self.state.items():
            if weight.trainable:
                factor = dict(stage.rate_factors).get(name.partition("/")[0], 1.0)
                groups.setdefault(factor, []).append(weight)
        self._groups = list(groups.values())
        with hardware.strategy.scope():
            self._optimizers = [schedule.optimizer(factor) for factor in groups]
            for index, optimizer in enumerate(self._optimizers):
                optimizer.build(self._groups[index])
                self.state |= {
                    f"optimizer{index}/{i}": v for i, v in enumerate(optimizer.variables)
                }
        self._local = tf.function(self.gradients, jit_compile=hardware.xla, autograph=False)
        self._global = tf.function(self._summed, autograph=False)
        # Fusing the update pays on one device. Several replicas' updates cannot be one program.
        fused = hardware.strategy is tf.distribute.get_strategy()
        self._apply = tf.function(self.update, jit_compile=fused, autograph=False)

    def step(self, iterator: Iterator[Any], wants_to_stop: bool) -> tuple[dict[str, float], bool]:
        """Returns the loss terms, and whether any worker wants to stop."""
        gradients, values = self._global(iterator, tf.constant(float(wants_to_stop)))
        local = self._hardware.strategy.experimental_local_results(values)[0]
        terms = {name: float(value) for name, value in local.items()}
        stop = terms.pop(_VOTES) > 0
        if broken := [name for name, value in terms.items() if not math.isfinite(value)]:
            losses = [f"the {name} loss" for name in broken if name != "gradient_norm"]
            raise DivergenceError(" and ".join(losses) or "the gradient")
        self._apply(gradients)
        return terms, stop

    @property
    def steps_taken(self) -> int:
        return int(self._optimizers[0].iterations.numpy())

    def check_weights(self) -> None:
        """Call it before saving, since a loss can stay finite on ruined weights.

        oneDNN's fused dense layer and ReLU makes 0 of NaN. Below this size, a weight cannot
        overflow a layer without that showing in the gradient.
        """
        for name, weight in weights_of(self._detector, self._schedule.stage.learns).items():
            if not np.abs(weight.numpy()).max(initial=0) <= _LARGEST_WEIGHT:
                raise DivergenceError(f"the weight {name}")

    def _losses(self, forward: ForwardPass) -> Tensors:
        terms = (objective(self._detector, forward) for objective in self._objectives)
        return {name: value for each in terms for name, value in each.items()}

    def gradients(self, batch: Inputs) -> tuple[list[list[tf.Tensor]], Tensors]:
        variables = [[weight.value for weight in group] for group in self._groups]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            terms = self._losses(self.frozen.forward(batch))
            terms = {k: tf.reduce_sum(v) / self._schedule.batch_size for k, v in terms.items()}
            total = tf.add_n(list(terms.values()))
        gradients = tape.gradient(total, variables, unconnected_gradients="zero")
        return tf.nest.map_structure(tf.convert_to_tensor, gradients), terms

    def _summed(self, iterator: Iterator[Any], vote: tf.Tensor) -> Any:
        def on_replica(batch: Inputs, vote: tf.Tensor) -> Any:
            gradients, terms = self._local(batch)
            gradients, terms = tf.distribute.get_replica_context().all_reduce(
                "SUM", (gradients, terms | {_VOTES: tf.identity(vote)})
            )
            norm = tf.linalg.global_norm(tf.nest.flatten(gradients))
            return gradients, terms | {"gradient_norm": norm}

        return self._hardware.strategy.run(on_replica, [next(iterator), vote])

    def update(self, gradients: Any) -> None:
        def on_replica(gradients: list[list[tf.Tensor]]) -> None:
            flat, _ = tf.clip_by_global_norm(
                tf.nest.flatten(gradients), self._schedule.stage.clip_norm
            )
            clipped = tf.nest.pack_sequence_as(gradients, flat)
            for optimizer, group, values in zip(
                self._optimizers, self._groups, clipped, strict=True
            ):
                optimizer.apply(values, group)

        self._hardware.strategy.run(on_replica, [gradients])

"""One update of the weights, the same whatever the number of replicas."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.hardware import Hardware
from ctx_tf.models.contexts.base import Tensors
from ctx_tf.models.detector import Detector
from ctx_tf.models.proposals.base import Proposals
from ctx_tf.models.scene import Scene
from ctx_tf.models.storage import weights_of
from ctx_tf.ops.matching import Truth
from ctx_tf.training.frozen_steps import widen
from ctx_tf.training.stages import Schedule

_VOTES = "votes to stop"


class NotFiniteError(UserError):
    """A loss or the gradient overflowed. The weights are as they were before the step."""


class Stepper:
    """Sums the replicas' gradients, then checks, clips and applies them.

    Attributes:
        state: The weights that the stage may change, and the optimizers' own.
    """

    def __init__(self, detector: Detector, schedule: Schedule, hardware: Hardware) -> None:
        self._detector, self._schedule, self._hardware = detector, schedule, hardware
        stage = schedule.stage
        self._objectives = [o for o in stage.objectives if o.reads(detector)]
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
        self._local = tf.function(self._gradients, jit_compile=hardware.xla, autograph=False)
        self._global = tf.function(self._summed, autograph=False)
        # Fusing the update pays on one device. Several replicas' updates cannot be one program.
        fused = hardware.strategy is tf.distribute.get_strategy()
        self._apply = tf.function(self._update, jit_compile=fused, autograph=False)

    def step(self, iterator: Iterator[Any], wants_to_stop: bool) -> tuple[dict[str, float], bool]:
        """Returns the loss terms, and whether any worker wants to stop."""
        gradients, values = self._global(iterator, tf.constant(float(wants_to_stop)))
        local = self._hardware.strategy.experimental_local_results(values)[0]
        terms = {name: float(value) for name, value in local.items()}
        stop = terms.pop(_VOTES) > 0
        if broken := [name for name, value in terms.items() if not math.isfinite(value)]:
            losses = [f"the {name} loss" for name in broken if name != "gradient_norm"]
            raise NotFiniteError(" and ".join(losses) or "the gradient")
        self._apply(gradients)
        return terms, stop

    def _gradients(self, batch: dict[str, Any]) -> tuple[list[list[tf.Tensor]], Tensors]:
        truth, terms = Truth(**batch["truth"]), Tensors()
        adds_truth = any(objective.adds_truth() for objective in self._objectives)
        variables = [[weight.value for weight in group] for group in self._groups]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            added = Proposals(truth.boxes, truth.valid) if adds_truth else None
            scene = Scene(self._detector, widen(batch), added, batch["seed"])
            for objective in self._objectives:
                terms |= objective(scene, truth, batch["seed"])
            terms = {k: tf.reduce_sum(v) / self._schedule.batch_size for k, v in terms.items()}
            total = tf.add_n(list(terms.values()))
        gradients = tape.gradient(total, variables, unconnected_gradients="zero")
        return tf.nest.map_structure(tf.convert_to_tensor, gradients), terms

    def _summed(self, iterator: Iterator[Any], vote: tf.Tensor) -> Any:
        def on_replica(batch: dict[str, Any], vote: tf.Tensor) -> Any:
            gradients, terms = self._local(batch)
            gradients, terms = tf.distribute.get_replica_context().all_reduce(
                "SUM", (gradients, terms | {_VOTES: tf.identity(vote)})
            )
            norm = tf.linalg.global_norm(tf.nest.flatten(gradients))
            return gradients, terms | {"gradient_norm": norm}

        return self._hardware.strategy.run(on_replica, [next(iterator), vote])

    def _update(self, gradients: Any) -> None:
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

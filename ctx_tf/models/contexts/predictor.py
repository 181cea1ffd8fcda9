"""The one shape that every add-on predictor has. B images, P people, A add-on classes."""

from collections.abc import Collection

import keras

from ctx_tf.layers.base import Part
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.structures.tensors import PaddedDetections, Tensors


class Predictor(Part):
    """For each person and add-on class: is there such an object, and where?"""

    default_name = "add_ons"

    def attach(self, base: BaseDetector) -> None:
        """Makes its layers."""

    def expect(self, forward: ForwardPass) -> Tensors:
        """The "people" [B, P, 4], with p_id as "confidences" [B, P, A] and 0 for padding.

        "first" and "final" [B, P, A, 4] are the boxes of its two steps.
        """
        raise NotImplementedError

    def parts(self) -> dict[str, keras.Layer]:
        return {self.name: self}

    def begin_stage(self, base: BaseDetector, learns: Collection[str]) -> None:
        """As `Context.begin_stage`."""

    def state_steps(self, x: ForwardPass) -> None:
        """Adds the steps that `expect` reads to the pass."""

    def refine(
        self, forward: ForwardPass, expected: Tensors, found: PaddedDetections
    ) -> PaddedDetections:
        """As `Context.refine`, given what `expect` gave."""
        return found

    def judge(
        self, forward: ForwardPass, expected: Tensors, found: PaddedDetections
    ) -> PaddedDetections:
        """As `Context.judge`, given what `expect` gave."""
        return found

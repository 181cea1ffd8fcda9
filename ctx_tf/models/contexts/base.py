"""The one shape that every context has."""

from collections.abc import Collection
from typing import Any

import keras

from ctx_tf.layers.base import Label, Part, per_class
from ctx_tf.models.forward_pass import BASE_PARTS, BaseDetector, ForwardPass
from ctx_tf.structures.tensors import ContextOutput, PaddedDetections, Tensors


class Context(Part):
    """Says something about each region from what lies around it. Only `call` is required.

    Attributes:
        part_names: The names that `parts` may give, if it gives several.
        items: The add-ons on which `link` gives verdicts.
    """

    part_names: tuple[str, ...] = ()
    items: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._allow_non_tensor_positional_args = True

    def get_build_config(self) -> None:
        """The detector builds it. Built any earlier, it could make no layers in `attach`."""

    def attach(self, base: BaseDetector) -> None:
        """Makes the layers that depend on the detector, such as those with an output a class."""

    def extract_features(self, forward: ForwardPass) -> Tensors:
        """The costly work on pixels or maps, which `call` reads as `forward[self.name]`.

        Training caches the result while the base detector and `extractor_parts` are frozen.
        """
        return {}

    def call(self, forward: ForwardPass) -> ContextOutput:
        """What it says about each of `forward.regions`."""
        raise NotImplementedError

    def refine(self, forward: ForwardPass, detections: PaddedDetections) -> PaddedDetections:
        """The detections after NMS, with any that it finds by itself."""
        return detections

    def link(self, forward: ForwardPass, detections: PaddedDetections) -> PaddedDetections:
        """The detections with their owners and verdicts."""
        return detections

    def judge(self, forward: ForwardPass, detections: PaddedDetections) -> PaddedDetections:
        """The linked detections, with better verdicts if it has any."""
        return detections

    def state_steps(self, x: ForwardPass) -> None:
        """Adds its own steps to the pass."""
        parts = [*BASE_PARTS, *self.extractor_parts()]
        x.step(self.name, lambda: self.extract_features(x), parts, cached=True)

    def parts(self) -> dict[str, keras.Layer]:
        """Its layers by name. By default it is one part, which learns with the final classifier."""
        return {self.name: self}

    def extractor_parts(self) -> Collection[str]:
        """The parts that `extract_features` uses."""
        return self.parts()

    def begin_stage(self, base: BaseDetector, learns: Collection[str]) -> None:
        """Called before the first step of a stage that trains the parts `learns`."""

    def feature_labels(self, width: int) -> list[Label]:
        """What its features stand for, so that `--init_from` matches them up."""
        return per_class([None], width)

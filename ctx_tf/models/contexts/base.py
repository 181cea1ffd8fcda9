"""The one shape that every context has. B images, N regions, K classes."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part
from ctx_tf.models.heads.selection import Found

if TYPE_CHECKING:
    from ctx_tf.models.detector import Detector
    from ctx_tf.models.scene import Scene

Tensors = dict[str, tf.Tensor]


class Advice(NamedTuple):
    """What a context says about each region."""

    features: tf.Tensor | None = None
    """[B, N, F] to join to fc7, for both the classifier and the box regressor."""
    logits: tf.Tensor | None = None
    """[B, N, 1 + K] to add to the class logits."""
    named: Mapping[str, tf.Tensor] = {}
    """Intermediate results, for drawing."""


class Links(NamedTuple):
    owners: tf.Tensor
    """[B, D] index of the detection that wears or holds each one, or -1."""
    scores: tf.Tensor


class Context(Part):
    """A context works in two steps, so that the costly first can be cached while it is frozen."""

    observes: tuple[str, ...] = ()
    """The pieces of the scene that `observe` reads: "image", "features" or "regions"."""
    observers: tuple[str, ...] = ()
    """The names of this context's parts that `observe` uses."""
    links_objects = False
    """Whether it has `link`."""

    def attach(self, detector: "Detector") -> None:
        """Makes its layers. Making them earlier would shift the base detector's random start."""

    def parts(self) -> dict[str, keras.Layer]:
        """Its layers, under the names by which stages train them."""
        return {}

    def begin_stage(self, detector: "Detector", learns: Collection[str]) -> None:
        """Called before the first step of a stage that trains the parts `learns`."""

    def observe(self, scene: "Scene") -> Tensors:
        """Everything that it needs from the pixels and feature maps."""
        return {}

    def advise(self, scene: "Scene") -> Advice:
        """Its advice, from `scene.regions` and `scene.observed(self)` alone."""
        raise NotImplementedError

    def link(self, scene: "Scene", found: Found, threshold: tf.Tensor) -> Links:
        """Who holds what among the detections. Owners score `threshold` or more."""
        raise NotImplementedError

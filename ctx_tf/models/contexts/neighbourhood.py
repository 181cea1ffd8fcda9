"""The immediate-neighbourhood baseline of section 5.3. B images, N regions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from ctx_tf.layers.base import configurable
from ctx_tf.models.contexts.base import Advice, Context, Tensors
from ctx_tf.ops import boxes as box_ops

if TYPE_CHECKING:
    from ctx_tf.models.scene import Scene


@configurable
class NeighbourhoodContext(Context):
    """Joins fc7 of each box, enlarged by each of `factors` and cut at the border, to its own."""

    observes = ("features", "regions")

    def __init__(self, factors: Sequence[float] = (2, 4), **kwargs: Any) -> None:
        super().__init__(**{"name": "neighbourhood", **kwargs})
        self.factors = tuple(factors)

    def observe(self, scene: "Scene") -> Tensors:
        views = (box_ops.enlarge(scene.regions.boxes, factor) for factor in self.factors)
        described = [scene.describe(box_ops.clip(view, scene.image_size)) for view in views]
        return {"features": tf.concat(described, axis=-1)}

    def advise(self, scene: "Scene") -> Advice:
        return Advice(features=scene.observed(self)["features"])

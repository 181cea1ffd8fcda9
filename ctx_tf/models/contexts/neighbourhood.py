"""The immediate-neighbourhood baseline of section 5.3. B images, N regions."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ctx_tf.models.contexts.base import Context
from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.ops import boxes as box_ops
from ctx_tf.settings import Positive, configurable
from ctx_tf.structures.tensors import (
    ContextOutput,
    Tensors,
)


@configurable
class NeighbourhoodContext(Context):
    """Joins fc7 of each box, enlarged by each of `factors` and cut at the border, to its own."""

    default_name = "neighbourhood"

    def __init__(self, factors: Sequence[Positive] = (2, 4), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.factors = tuple(factors)

    def parts(self) -> dict[str, keras.Layer]:
        return {}

    def extract_features(self, forward: ForwardPass) -> Tensors:
        views = (box_ops.enlarge(forward.regions.boxes, factor) for factor in self.factors)
        features = [forward.box_features(box_ops.clip(view, forward.image_size)) for view in views]
        return {"features": tf.concat(features, axis=-1)}

    def call(self, forward: ForwardPass) -> ContextOutput:
        return ContextOutput(features=forward[self.name]["features"])

"""Which classes the image holds, as a prior on every box. B images, K classes."""

from typing import Any

import tensorflow as tf

from ctx_tf.layers import NoisyOr
from ctx_tf.layers.base import Part, label, per_class
from ctx_tf.layers.noisy_or import Presence
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.ops.tensors import as_cells
from ctx_tf.settings import NonNegative, configurable

_QUIETEST = 1e-4


@configurable
class ScenePrior(Part):
    """Eq. 5 over the cells of the trunk's last map.

    A classifier on fc7 repeats the first pass's mistakes. One on the frozen trunk does not, so
    its opinion of the image is news to the detector.

    Args:
        weight: The factor on the image's log probability of a class, in each box's logit for it.
    """

    default_name = "prior"

    def __init__(self, weight: NonNegative = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = weight

    def attach(self, base: BaseDetector) -> None:
        self._stride = base.trunk.strides[-1]
        height, width = base.canvases[0]
        self.cells = NoisyOr(len(base.classes), height * width // self._stride**2)
        label(self.cells.classifier, outputs=per_class(base.classes))

    def presence(self, forward: ForwardPass) -> Presence:
        cells, on_image = as_cells(forward.last_features, forward.image_size, self._stride)
        cells = tf.cast(cells, tf.float32)
        cells *= tf.math.rsqrt(tf.reduce_mean(cells**2, -1, keepdims=True) + _QUIETEST)
        return self.cells(cells, on_image)

    def offsets(self, log_present: tf.Tensor) -> tf.Tensor:
        """[B, K] gives offsets [B, 1, 1 + K] to the logits."""
        return self.weight * tf.pad(log_present, [[0, 0], [1, 0]])[:, None]

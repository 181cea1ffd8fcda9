"""Which classes the image holds, as a prior on every box. B images, K classes."""

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from ctx_tf.layers import NoisyOr
from ctx_tf.layers.base import Part, configurable
from ctx_tf.layers.noisy_or import Presence
from ctx_tf.ops.tensors import as_cells

if TYPE_CHECKING:
    from ctx_tf.models.detector import Detector
    from ctx_tf.models.scene import Scene

_QUIETEST = 1e-4


@configurable
class ScenePrior(Part):
    """Eq. 5 over the cells of the trunk's last map.

    A classifier on fc7 repeats the first pass's mistakes. One on the frozen trunk does not, so
    its opinion of the image is news to the detector.

    Args:
        weight: The factor on the image's log probability of a class, in each box's logit for it.
    """

    def __init__(self, weight: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**{"name": "prior", **kwargs})
        self.weight = weight

    def attach(self, detector: "Detector") -> None:
        self._stride = detector.trunk.strides[-1]
        height, width = detector.canvases[0]
        self.cells = NoisyOr(len(detector.classes), height * width // self._stride**2)

    def presence(self, scene: "Scene") -> Presence:
        cells, on_image = as_cells(scene.features[-1], scene.image_size, self._stride)
        cells = tf.cast(cells, tf.float32)
        cells *= tf.math.rsqrt(tf.reduce_mean(cells**2, -1, keepdims=True) + _QUIETEST)
        return self.cells(cells, on_image)

    def offsets(self, log_present: tf.Tensor) -> tf.Tensor:
        """[B, K] gives offsets [B, 1, 1 + K] to the logits."""
        return self.weight * tf.pad(log_present, [[0, 0], [1, 0]])[:, None]

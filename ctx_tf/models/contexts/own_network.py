"""A second network, for the parts that the paper trains apart from the detector."""

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers import RoiPool
from ctx_tf.layers.base import Part, configurable, named_weights
from ctx_tf.models.heads.box_head import BoxHead
from ctx_tf.models.trunks.resnet import Trunk

if TYPE_CHECKING:
    from ctx_tf.models.detector import Detector


@configurable
class OwnNetwork(Part):
    """A trunk and fc layers that start as a copy of the detector's (section 5.1)."""

    def __init__(self, trunk: Trunk, head: BoxHead, **kwargs: Any) -> None:
        super().__init__(**{"name": "mil_network", **kwargs})
        self.trunk, self.head = trunk, head
        self.pool = RoiPool(trunk.strides[-1:], head.pool_size)

    def describe(self, images: tf.Tensor, boxes: tf.Tensor, seeds: tf.Tensor | None) -> tf.Tensor:
        """fc7 [B, N, F] of boxes [B, N, 4], from the trunk's last map."""
        return self.head(self.pool(self.trunk(images)[-1:], boxes), seeds)

    def copy(self, detector: "Detector") -> None:
        for ours, theirs in (self.trunk, detector.trunk), (self.head, detector.head):
            source = named_weights(theirs)
            for name, weight in named_weights(ours).items():
                if name not in source or source[name].shape != weight.shape:
                    raise UserError(
                        f"OwnNetwork.{ours.name} must be like the detector's, whose weights it"
                        " starts from, and the detector must have no neck."
                    )
                weight.assign(source[name])

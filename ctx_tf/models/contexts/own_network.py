"""A second network, for the parts that the paper trains apart from the detector."""

from typing import Any

import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers import RoiPool
from ctx_tf.layers.base import Part, named_weights
from ctx_tf.models.forward_pass import BaseDetector
from ctx_tf.models.heads.box_head import Head
from ctx_tf.models.trunks.base import Trunk
from ctx_tf.settings import configurable


@configurable
class OwnNetwork(Part):
    """A trunk and fc layers that start as a copy of the detector's (section 5.1)."""

    default_name = "mil_network"

    def __init__(self, trunk: Trunk, head: Head, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.trunk, self.head = trunk, head
        self.pool = RoiPool(trunk.strides[-1:], head.pool_size)

    def box_features(
        self, images: tf.Tensor, boxes: tf.Tensor, seeds: tf.Tensor | None
    ) -> tf.Tensor:
        """fc7 [B, N, F] of boxes [B, N, 4], from the trunk's last map."""
        return self.head(self.pool(self.trunk(images)[-1:], boxes), seeds)

    def copy(self, base: BaseDetector) -> None:
        for own, shared in (self.trunk, base.trunk), (self.head, base.head):
            source = named_weights(shared)
            for name, weight in named_weights(own).items():
                if name not in source or source[name].shape != weight.shape:
                    raise UserError(
                        f"OwnNetwork.{own.name} must be like the detector's, whose weights it"
                        " starts from, and the detector must have no neck."
                    )
                weight.assign(source[name])

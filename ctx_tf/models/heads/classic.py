"""fc6 and fc7 of VGG-16 and AlexNet as a box head. B images, N boxes."""

from typing import Any

import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.models import hub
from ctx_tf.models.heads.box_head import BoxHead
from ctx_tf.models.trunks.classic import VGG_WEIGHTS
from ctx_tf.ops.matching import uniform
from ctx_tf.ops.tensors import shape_list
from ctx_tf.settings import Count, Share, configurable

_LAYER_NAMES = (
    ("pre_logits.fc1", "pre_logits.fc2"),  # timm's VGG
    ("classifier.0", "classifier.3"),  # torchvision's VGG
    ("classifier.1", "classifier.4"),  # torchvision's AlexNet
)
_SEED_STEP = 1 << 28
"""Keeps each layer's draws apart from the other's, and from those that sample the boxes."""


@configurable
class ClassicHead(BoxHead):
    """A box head that starts from an ImageNet classifier's fc6 and fc7.

    Args:
        pool_size: 7 for VGG-16 and 6 for AlexNet.
        pretrained: A hub model or a `.safetensors` file. None starts from random weights.
        dropout: The share of each layer's outputs that a training step drops.
    """

    def __init__(
        self,
        width: Count = 4096,
        pool_size: Count = 7,
        pretrained: str | None = VGG_WEIGHTS,
        dropout: Share = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(width, pool_size, **kwargs)
        if not 0 <= dropout < 1:
            raise UserError(f"ClassicHead.dropout must be at least 0 and below 1, not {dropout}.")
        self.pretrained, self.dropout = pretrained, dropout

    def call(self, pooled: tf.Tensor, seeds: tf.Tensor | None = None) -> tf.Tensor:
        batch, count, *_, channels = shape_list(pooled)
        x = tf.reshape(pooled, [batch * count, self.pool_size**2 * channels])
        for depth, layer in enumerate((self.fc6, self.fc7), 1):
            x = layer(x)
            if seeds is not None and self.dropout:
                noise = uniform(seeds + tf.constant([0, depth * _SEED_STEP]), [count, self.width])
                kept = tf.reshape(noise, [batch * count, self.width]) >= self.dropout
                x *= tf.cast(kept, x.dtype) / (1 - self.dropout)
        return tf.cast(tf.reshape(x, [batch, count, self.width]), tf.float32)

    def load_pretrained(self) -> None:
        if self.pretrained is None:
            return
        tensors = hub.read_weights(self.pretrained)
        try:
            names = next(names for names in _LAYER_NAMES if f"{names[0]}.weight" in tensors)
            for layer, name, side in zip(
                (self.fc6, self.fc7), names, (self.pool_size, 1), strict=True
            ):
                # The checkpoint flattens a map channel by channel, and we do so cell by cell.
                weight = tensors[f"{name}.weight"]
                by_cell = weight.reshape(len(weight), -1, side, side).transpose(2, 3, 1, 0)
                layer.kernel.assign(by_cell.reshape(-1, len(weight)))
                layer.bias.assign(tensors[f"{name}.bias"])
        except (StopIteration, KeyError, ValueError) as error:
            raise UserError(
                f"{self.pretrained} has no fc6 and fc7 of width {self.width} that fit this trunk"
                f" pooled to {self.pool_size} x {self.pool_size}. Set ClassicHead.pretrained to the"
                " trunk's weights, and ClassicHead.pool_size to 7 for VGG-16 or 6 for AlexNet."
            ) from error

"""The default trunk."""

from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers.frozen_norm_conv import FrozenNormConv
from ctx_tf.models import hub
from ctx_tf.models.trunks.base import Trunk
from ctx_tf.ops.images import normalise
from ctx_tf.settings import configurable

_RESNET_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_NORM_EPSILON = 1e-5


class _Block(keras.layers.Layer):
    """A residual block. Layers are named as in torchvision's and timm's checkpoints."""

    def __init__(self, width: int, stride: int, bottleneck: bool, project: bool, name: str) -> None:
        super().__init__(name=name)
        plan: list[tuple[Any, ...]] = [(width, 3, stride), (width, 3, 1, 0.2)]
        if bottleneck:
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1, 0.2)]
        self.convs = [FrozenNormConv(*spec, name=f"conv{i}") for i, spec in enumerate(plan, 1)]
        self.shortcut = None
        if project:
            self.shortcut = FrozenNormConv(self.convs[-1].filters, 1, stride, name="downsample")

    def build(self, shape: Any) -> None:
        """Sublayers make their weights when they are first called."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = inputs
        for conv in self.convs[:-1]:
            x = tf.nn.relu(conv(x))
        shortcut = inputs if self.shortcut is None else self.shortcut(inputs)
        return tf.nn.relu(self.convs[-1](x) + shortcut)


@configurable
class ResNet(Trunk):
    """ResNet v1.5 with frozen batch norm. Its stem and first stage never learn.

    Args:
        depth: 18, 34, 50 or 101.
        pretrained: A hub model or a `.safetensors` file that holds this ResNet under torchvision's
            names, with any prefix. None starts from random weights.
        strides: The maps to return, out of 4, 8, 16 and 32.
    """

    def __init__(
        self,
        depth: Literal[18, 34, 50, 101] = 50,
        pretrained: str | None = "facebook/detr-resnet-50",
        strides: Sequence[Literal[4, 8, 16, 32]] = (8, 16, 32),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.depth, self.pretrained, self.strides = depth, pretrained, tuple(strides)
        self.stem = FrozenNormConv(64, 7, 2, name="conv1", trainable=False)
        bottleneck = depth >= 50
        self.stages = [
            [
                _Block(
                    64 * 2**stage,
                    stride=2 if stage and not block else 1,
                    bottleneck=bottleneck,
                    project=not block and (bottleneck or stage > 0),
                    name=f"layer{stage + 1}.{block}",
                )
                for block in range(blocks)
            ]
            for stage, blocks in enumerate(_RESNET_BLOCKS[depth])
            if 4 * 2**stage <= self.strides[-1]
        ]
        for first in self.stages[0]:
            first.trainable = False

    def call(self, images: tf.Tensor) -> list[tf.Tensor]:
        x = tf.nn.relu(self.stem(normalise(images)))
        x = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID")
        maps = {}
        for stage, blocks in enumerate(self.stages):
            for block in blocks:
                x = block(x)
            maps[4 * 2**stage] = x
        return [maps[stride] for stride in self.strides]

    def _convs(self) -> list[tuple[FrozenNormConv, str, str]]:
        """Each convolution with the checkpoint's names for it and for its norm."""
        found = [(self.stem, "conv1", "bn1")]
        for block in keras.tree.flatten(self.stages):
            for i, conv in enumerate(block.convs, 1):
                found.append((conv, f"{block.name}.conv{i}", f"{block.name}.bn{i}"))
            if block.shortcut is not None:
                name = f"{block.name}.downsample"
                found.append((block.shortcut, f"{name}.0", f"{name}.1"))
        return found

    def load_pretrained(self) -> None:
        if self.pretrained is None:
            return
        tensors = hub.read_weights(self.pretrained)
        landmark = "layer1.0.conv1.weight"
        prefix = next((key.removesuffix(landmark) for key in tensors if key.endswith(landmark)), "")
        try:
            for conv, conv_name, norm_name in self._convs():
                gain, shift, mean, variance = (
                    tensors.pop(f"{prefix}{norm_name}.{field}")
                    for field in ("weight", "bias", "running_mean", "running_var")
                )
                scale = gain / np.sqrt(variance + _NORM_EPSILON)
                conv.kernel.assign(tensors[f"{prefix}{conv_name}.weight"].transpose(2, 3, 1, 0))
                conv.scale.assign(scale)
                conv.bias.assign(shift - mean * scale)
            for stage, blocks in enumerate(self.stages, 1):
                if f"{prefix}layer{stage}.{len(blocks)}.conv1.weight" in tensors:
                    raise ValueError("it is deeper")
        except (KeyError, ValueError) as error:
            raise UserError(
                f"{self.pretrained} does not hold a ResNet-{self.depth} ({error}). Set ResNet.depth"
                " and ResNet.pretrained to match."
            ) from error

    def fold(self) -> None:
        for conv, _, _ in self._convs():
            conv.fold()

"""The paper's two trunks as Fast R-CNN cuts them: one map, conv5, at stride 16."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.models import hub
from ctx_tf.models.trunks.base import Trunk
from ctx_tf.ops.images import normalise
from ctx_tf.settings import Count, configurable

VGG_WEIGHTS = "timm/vgg16.tv_in1k"


class _Window(NamedTuple):
    size: int
    stride: int
    padding: tuple[int, int] = (0, 0)
    """Before and after, on both axes."""

    def pad(self, maps: tf.Tensor) -> tf.Tensor:
        return tf.pad(maps, [(0, 0), self.padding, self.padding, (0, 0)])


class _Conv(NamedTuple):
    """A convolution and its ReLU, then perhaps a max pool."""

    number: int
    """Its place in the checkpoint's `features`."""
    filters: int
    pool: _Window | None = None
    window: _Window | None = None
    """None is 3 x 3, keeping the size."""


class _ClassicTrunk(Trunk):
    strides = (16,)
    _plan: tuple[_Conv, ...]
    _frozen: int
    """How many of the first convolutions never learn."""

    def __init__(self, pretrained: str | None, thinning: Count, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pretrained, self.thinning = pretrained, thinning
        self.convs = [
            keras.layers.Conv2D(
                max(filters // thinning, 1),
                *(window[:2] if window else (3, 1, "same")),
                activation="relu",
                kernel_initializer="he_normal",
                trainable=place >= self._frozen,
                name=f"features.{number}",
            )
            for place, (number, filters, _, window) in enumerate(self._plan)
        ]

    def call(self, images: tf.Tensor) -> list[tf.Tensor]:
        x = normalise(images)
        for conv, (_, _, pool, window) in zip(self.convs, self._plan, strict=True):
            x = conv(window.pad(x) if window else x)
            if pool:
                x = pool.pad(x) if any(pool.padding) else x
                x = tf.nn.max_pool2d(x, pool.size, pool.stride, "VALID")
        return [x]

    def load_pretrained(self) -> None:
        if self.pretrained is None:
            return
        tensors = hub.read_weights(self.pretrained)
        try:
            for conv in self.convs:
                conv.kernel.assign(tensors[f"{conv.name}.weight"].transpose(2, 3, 1, 0))
                conv.bias.assign(tensors[f"{conv.name}.bias"])
        except (KeyError, ValueError) as error:
            name = type(self).__name__
            raise UserError(
                f"{self.pretrained} does not hold the convolutions of {name} under torchvision's"
                f" names: {conv.name} is missing or has another shape. Check {name}.pretrained and"
                f" {name}.thinning."
            ) from error


@configurable
class Vgg16(_ClassicTrunk):
    """VGG-16 up to conv5_3. As in Fast R-CNN, it learns from conv3_1 on.

    Args:
        pretrained: A hub model or a `.safetensors` file. None starts from random weights.
        thinning: Divides every layer's channels, for quick trials from random weights.
    """

    _halve = _Window(2, 2)
    _plan = (
        *(_Conv(0, 64), _Conv(2, 64, _halve)),
        *(_Conv(5, 128), _Conv(7, 128, _halve)),
        *(_Conv(10, 256), _Conv(12, 256), _Conv(14, 256, _halve)),
        *(_Conv(17, 512), _Conv(19, 512), _Conv(21, 512, _halve)),
        *(_Conv(24, 512), _Conv(26, 512), _Conv(28, 512)),
    )
    _frozen = 4

    def __init__(
        self, pretrained: str | None = VGG_WEIGHTS, thinning: Count = 1, **kwargs: Any
    ) -> None:
        super().__init__(pretrained, thinning, **kwargs)


@configurable
class AlexNet(_ClassicTrunk):
    """torchvision's AlexNet up to conv5. It learns from conv2 on.

    It is padded more than for classification, so that the map has one cell for every 16 pixels and
    each cell is centred on them, as ROI pooling assumes.

    Args:
        pretrained: A `.safetensors` file, which must be named. None starts from random weights.
        thinning: Divides every layer's channels, for quick trials from random weights.
    """

    _plan = (
        _Conv(0, 64, _Window(3, 2, (0, 1)), _Window(11, 4, (2, 5))),
        _Conv(3, 192, _Window(3, 2, (1, 0)), _Window(5, 1, (2, 2))),
        *(_Conv(6, 384), _Conv(8, 256), _Conv(10, 256)),
    )
    _frozen = 1

    def __init__(self, pretrained: str | None = "", thinning: Count = 1, **kwargs: Any) -> None:
        super().__init__(pretrained, thinning, **kwargs)

    def load_pretrained(self) -> None:
        if self.pretrained == "":
            raise UserError(
                "AlexNet has no weights to download. Save torchvision's as a .safetensors file, and"
                " pass --gin_params=\"WEIGHTS='alexnet.safetensors'\" with gin/paper/alexnet.gin."
                " In a config of your own, set AlexNet.pretrained and ClassicHead.pretrained."
            )
        super().load_pretrained()

"""DINOv2 (Oquab et al., 2023), frozen, for crops of one size. N crops, W channels."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.errors import UserError
from ctx_tf.layers.transformer import PreNormLayer, layer_norm
from ctx_tf.models import hub
from ctx_tf.models.trunks.base import Trunk
from ctx_tf.ops.images import normalise
from ctx_tf.ops.tensors import shape_list
from ctx_tf.settings import Count, configurable

PATCH = 14
_NORM_EPSILON = 1e-6


@configurable
class Dinov2(Trunk):
    """Gives the layer-normed patch tokens of some layers, side by side, as one map.

    Args:
        pretrained: A hub model or a `.safetensors` file under `transformers`' names. None gives
            random weights.
        layers: The layers to read, from 1. Those after the last are never run.
    """

    strides = (PATCH,)

    def __init__(
        self,
        pretrained: str | None = "facebook/dinov2-small",
        layers: Sequence[Count] = (6, 9),
        width: Count = 384,
        heads: Count = 6,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pretrained, self.layers, self.width = pretrained, tuple(layers), width
        self.patches = keras.layers.Conv2D(width, PATCH, PATCH, name="patches")
        self.blocks = [
            PreNormLayer(width, heads, 4 * width, _NORM_EPSILON, name=f"layer{i}")
            for i in range(max(layers))
        ]
        self.norm = layer_norm("norm", _NORM_EPSILON)
        self.trainable = False

    def build(self, shape: Any) -> None:  # type: ignore[override]
        self._grid = shape[1] // PATCH, shape[2] // PATCH
        tokens = 1 + self._grid[0] * self._grid[1]
        self.embeddings = self.add_weight((tokens, self.width), "random_normal", name="embeddings")
        """The class token, then each patch's position."""

    def call(self, crops: tf.Tensor) -> list[tf.Tensor]:
        """[N, height, width, 3] from 0 to 255 gives [N, rows, columns, W * len(layers)]."""
        x = self.patches(normalise(crops))
        count, rows, columns, _ = shape_list(x)
        x = tf.pad(tf.reshape(x, [count, rows * columns, self.width]), [[0, 0], [1, 0], [0, 0]])
        x, read = x + tf.cast(self.embeddings, x.dtype), []
        for number, block in enumerate(self.blocks, 1):
            x = block(x)
            if number in self.layers:
                read.append(self.norm(x[:, 1:]))
        return [tf.reshape(tf.concat(read, -1), [count, rows, columns, self.width * len(read)])]

    def load_pretrained(self) -> None:
        if self.pretrained is None:
            return
        tensors = hub.read_weights(self.pretrained)

        def load(layer: keras.Layer, name: str, scale: str | None = None) -> None:
            weight, factor = tensors[f"{name}.weight"], tensors[scale] if scale else 1
            weight = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
            layer.set_weights([weight * factor, tensors[f"{name}.bias"] * factor])

        try:
            load(self.patches, "embeddings.patch_embeddings.projection")
            load(self.norm, "layernorm")
            for i, block in enumerate(self.blocks):
                name, attention = f"encoder.layer.{i}", block.attention
                for layer, role in zip(
                    attention.projections, ("query", "key", "value"), strict=True
                ):
                    load(layer, f"{name}.attention.attention.{role}")
                load(
                    attention.out, f"{name}.attention.output.dense", f"{name}.layer_scale1.lambda1"
                )
                load(block.fc1, f"{name}.mlp.fc1")
                load(block.fc2, f"{name}.mlp.fc2", f"{name}.layer_scale2.lambda1")
                for number, norm in enumerate(block.norms, 1):
                    load(norm, f"{name}.norm{number}")
            self.embeddings.assign(self._resized(tensors))
        except (KeyError, ValueError) as error:
            raise UserError(f"{self.pretrained} does not hold this DINOv2 ({error}).") from error

    def _resized(self, tensors: dict[str, NDArray]) -> NDArray:
        first, positions = np.split(tensors["embeddings.position_embeddings"][0], [1])
        side = round(len(positions) ** 0.5)
        down, across = (_bicubic(side, cells) for cells in self._grid)
        grid = np.einsum(
            "yi,xj,ijc->yxc", down, across, positions.reshape(side, side, -1), optimize=True
        )
        return np.vstack([first + tensors["embeddings.cls_token"][0], *grid])


def _bicubic(old: int, new: int) -> NDArray:
    """[new, old] weights of PyTorch's bicubic resize. TensorFlow's kernel is 2% off it."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    t = np.abs(centres - taps)
    weights = np.where(t <= 1, (1.25 * t - 2.25) * t * t + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1).astype(int)])

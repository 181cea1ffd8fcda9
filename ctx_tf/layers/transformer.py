"""The transformer layers of DETR and DINOv2. B images, Q queries, S source tokens, W channels."""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part
from ctx_tf.ops.tensors import shape_list

_MASKED = -1e9
_NORM_EPSILON = 1e-5
_TEMPERATURE = 10_000.0


class Tokens(NamedTuple):
    values: tf.Tensor
    """[B, S, W]."""
    positions: tf.Tensor | None = None
    """Added to the queries and keys of attention, and not to its values."""
    valid: tf.Tensor | None = None
    """[B, S]."""

    def placed(self) -> tf.Tensor:
        return self.values if self.positions is None else self.values + self.positions


def layer_norm(name: str, epsilon: float = _NORM_EPSILON) -> keras.Layer:
    return keras.layers.LayerNormalization(epsilon=epsilon, name=name)


def sine_positions(extent: tf.Tensor, rows: Any, columns: Any, width: int) -> tf.Tensor:
    """[B, rows * columns, W] for a grid of which each image covers `extent` [B, 2] cells."""
    periods = _TEMPERATURE ** (tf.range(width // 4, dtype=tf.float32) / (width // 4))

    def waves(count: Any, axis: int) -> tf.Tensor:
        turns = tf.range(1, count + 1, dtype=tf.float32) / extent[:, axis, None]
        angles = 2 * math.pi * turns[..., None] / periods
        return tf.reshape(tf.stack([tf.sin(angles), tf.cos(angles)], -1), [-1, count, width // 2])

    y, x = waves(rows, 0)[:, :, None], waves(columns, 1)[:, None]
    grid = tf.concat([y + tf.zeros_like(x), x + tf.zeros_like(y)], axis=-1)
    return tf.reshape(grid, [shape_list(extent)[0], rows * columns, width])


class Attention(Part):
    """Multi-head attention. Layers are named as in `transformers`' checkpoints."""

    def __init__(self, width: int, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.heads = width, heads
        self.projections = [keras.layers.Dense(width, name=f"{n}_proj") for n in "qkv"]
        self.out = keras.layers.Dense(width, name="out_proj")

    def call(self, queries: Tokens, source: Tokens) -> tf.Tensor:
        depth = self.width // self.heads
        inputs = queries.placed(), source.placed(), source.values
        q, k, v = (
            tf.transpose(
                tf.reshape(layer(x), [*shape_list(x)[:2], self.heads, depth]), [0, 2, 1, 3]
            )
            for layer, x in zip(self.projections, inputs, strict=True)
        )
        logits = tf.matmul(q * depth**-0.5, k, transpose_b=True)
        if source.valid is not None:
            logits += tf.cast(tf.where(source.valid, 0.0, _MASKED), q.dtype)[:, None, None]
        mixed = tf.transpose(tf.matmul(tf.nn.softmax(logits), v), [0, 2, 1, 3])
        return self.out(tf.reshape(mixed, [*shape_list(mixed)[:2], self.width]))


class TransformerLayer(Part):
    """Self-attention, attention to the encoder's output if `decodes`, then two fc layers."""

    def __init__(self, width: int, heads: int, hidden: int, decodes: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.heads, self.hidden, self.decodes = width, heads, hidden, decodes
        names = ["self_attn", "encoder_attn"] if decodes else ["self_attn"]
        self.attentions = [Attention(width, heads, name=name) for name in names]
        self.norms = [layer_norm(f"{name}_layer_norm") for name in [*names, "final"]]
        self.fc1 = keras.layers.Dense(hidden, "relu", name="fc1")
        self.fc2 = keras.layers.Dense(width, name="fc2")

    def call(self, tokens: Tokens, memory: Tokens | None = None) -> tf.Tensor:
        x = tokens.values
        for attend, norm, source in zip(self.attentions, self.norms, (None, memory), strict=False):
            queries = tokens._replace(values=x)
            x = norm(x + attend(queries, source or queries))
        return self.norms[-1](x + self.fc2(self.fc1(x)))


class PreNormLayer(Part):
    """A Vision Transformer's layer: self-attention, then two fc layers, each after a norm."""

    def __init__(
        self, width: int, heads: int, hidden: int, epsilon: float = _NORM_EPSILON, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.attention = Attention(width, heads)
        self.norms = [layer_norm(f"norm{number}", epsilon) for number in (1, 2)]
        self.fc1 = keras.layers.Dense(hidden, "gelu", name="fc1")
        self.fc2 = keras.layers.Dense(width, name="fc2")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        tokens = Tokens(self.norms[0](x))
        x += self.attention(tokens, tokens)
        return x + self.fc2(self.fc1(self.norms[1](x)))

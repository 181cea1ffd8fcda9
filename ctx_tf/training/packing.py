"""A step's value as the flat, compact tensors that the feature cache holds, and back."""

from typing import Any

import tensorflow as tf

_SCALE = ".scale"


def pack(step: str, value: Any, bits: int) -> dict[str, tf.Tensor]:
    """Keeps features in so many bits, and boxes and scores as they are.

    8 bits are for maps [B, H, W, C]. Each channel of each image then has its own scale.
    """
    packed = leaves(value)
    for key in [key for key in packed if step.endswith("features") or key.endswith("features")]:
        features = tf.cast(packed[key], tf.float32)
        if bits == 8:
            scale = tf.reduce_max(tf.abs(features), axis=[1, 2], keepdims=True) / tf.int8.max
            packed[key] = tf.cast(tf.round(features * tf.math.reciprocal_no_nan(scale)), tf.int8)
            packed[key + _SCALE] = scale
        else:
            packed[key] = tf.saturate_cast(features, tf.float16) if bits == 16 else features
    return packed


def unpack(packed: dict[str, tf.Tensor], like: Any) -> Any:
    """The value in the structure and types of another."""

    def restored(key: str, dtype: tf.DType) -> tf.Tensor:
        tensor, scale = tf.cast(packed[key], dtype), packed.get(key + _SCALE)
        return tensor if scale is None else tensor * tf.cast(scale, dtype)

    tensors = (restored(key, x.dtype) for key, x in leaves(like).items())
    return tf.nest.map_structure(lambda x: None if x is None else next(tensors), like)


def leaves(value: Any) -> dict[str, tf.Tensor]:
    """The tensors of a nested value, in their order and under their paths."""
    paths = tf.__internal__.nest.yield_flat_paths(value)
    pairs = zip(paths, tf.nest.flatten(value), strict=True)
    return {".".join(map(str, path)) or "value": x for path, x in pairs if x is not None}

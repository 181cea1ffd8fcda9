"""Frozen trunks in int8 under LiteRT, which on a CPU runs them several times as fast."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.export.litert import convert
from ctx_tf.inference.litert import Interpreters
from ctx_tf.layers.base import building
from ctx_tf.models import Dinov2, Trunk


class Int8Trunks:
    """Stands in for some trunks in the graphs that are traced within `in_use`."""

    def __init__(self, trunks: Sequence[Trunk] = ()) -> None:
        self.trunks, self._calls = trunks, list(map(_in_int8, trunks))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        for trunk, call in zip(self.trunks, self._calls, strict=True):
            vars(trunk)["call"] = call
        try:
            yield
        finally:
            for trunk in self.trunks:
                del vars(trunk)["call"]


def _in_int8(trunk: Trunk) -> Callable[[tf.Tensor], list[tf.Tensor]]:
    """What `trunk.call` does with its present weights."""
    size = trunk.get_build_config()["input_shape"][1:3] if isinstance(trunk, Dinov2) else [None] * 2
    spec = tf.TensorSpec([1, *size, 3])
    with building("float32"):
        plain = type(trunk).from_config(trunk.get_config())
        channels = [x.shape[-1] for x in plain(tf.zeros([1, *(n or 32 for n in size), 3]))]
    plain.set_weights(trunk.get_weights())
    names = list(map(str, trunk.strides))

    def maps_of(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return dict(zip(names, plain(inputs["image"]), strict=True))

    interpreters = Interpreters(convert(maps_of, {"image": spec}, int8=True))

    def run(images: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        results = [interpreters.shared({"image": image[None]}) for image in images]
        return [np.concatenate([result[name] for result in results]) for name in names]

    def call(images: tf.Tensor) -> list[tf.Tensor]:
        types = [tf.float32] * len(names)
        maps = tf.numpy_function(run, [tf.cast(images, tf.float32)], types, stateful=False)
        return [
            tf.ensure_shape(tf.cast(x, trunk.compute_dtype), [images.shape[0], None, None, width])
            for x, width in zip(tf.nest.flatten(maps), channels, strict=True)
        ]

    return call

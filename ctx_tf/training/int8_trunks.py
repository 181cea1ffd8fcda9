"""Frozen trunks in int8 under LiteRT, which on a CPU runs them several times as fast."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.export.litert import convert
from ctx_tf.inference.litert import Interpreters
from ctx_tf.layers.base import building, describe
from ctx_tf.models import Dinov2, Trunk
from ctx_tf.precision.cache import Entry, cached


class Int8Trunks:
    """Stands in for some trunks in the graphs that are traced within `in_use`."""

    def __init__(self, trunks: Sequence[Trunk] = ()) -> None:
        self.trunks, self._calls = trunks, list(map(_in_int8, trunks))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        for trunk, call in zip(self.trunks, self._calls, strict=True):
            trunk.__dict__["call"] = call
        try:
            yield
        finally:
            for trunk in self.trunks:
                del trunk.__dict__["call"]


def _in_int8(trunk: Trunk) -> Callable[[tf.Tensor], list[tf.Tensor]]:
    """What `trunk.call` does with its present weights."""
    size = trunk.get_build_config()["input_shape"][1:3] if isinstance(trunk, Dinov2) else [None] * 2
    spec = tf.TensorSpec([1, *size, 3])
    names, weights = list(map(str, trunk.strides)), trunk.get_weights()

    def converted() -> Entry:
        with building("float32"):
            plain = type(trunk).from_config(trunk.get_config())
            maps = plain(tf.zeros([1, *(side or 32 for side in size), 3]))
        plain.set_weights(weights)
        content = convert(
            lambda x: dict(zip(names, plain(x["image"]), strict=True)), {"image": spec}, int8=True
        )
        return {"file": np.frombuffer(content, np.uint8)}, {"widths": [x.shape[-1] for x in maps]}

    arrays, description = cached([describe(trunk), size, weights], converted)
    interpreters = Interpreters(arrays["file"].tobytes())

    def run(images: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        results = [interpreters.shared({"image": image[None]}) for image in images]
        return [np.concatenate([result[name] for result in results]) for name in names]

    def call(images: tf.Tensor) -> list[tf.Tensor]:
        types = [tf.float32] * len(names)
        maps = tf.numpy_function(run, [tf.cast(images, tf.float32)], types, stateful=False)
        return [
            tf.ensure_shape(tf.cast(x, trunk.compute_dtype), [images.shape[0], None, None, width])
            for x, width in zip(tf.nest.flatten(maps), description["widths"], strict=True)
        ]

    return call

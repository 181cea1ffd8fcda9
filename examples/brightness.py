"""A context of your own: it scores each box by how bright the image is around it.

ctx-tf train --gin_file=gin/lsc.gin --imports=examples/brightness.py \\
    --gin_params='Detector.contexts=[@Brightness()]' --model_dir=runs/bright
ctx-tf predict --model_dir=runs/bright --imports=examples/brightness.py --images=runs/bright/scenes
"""

from typing import Any

import keras
import tensorflow as tf

from ctx_tf.layers import RoiPool
from ctx_tf.models import Context, ContextOutput, ForwardPass, configurable
from ctx_tf.ops.boxes import enlarge


@configurable
class Brightness(Context):
    def __init__(self, zoom: float = 3.0, width: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.zoom = zoom
        self.pool = RoiPool(strides=[1], size=3)
        self.hidden = keras.layers.Dense(width, "relu", dtype="float32")

    def call(self, forward: ForwardPass) -> ContextOutput:
        grey = tf.reduce_mean(tf.cast(forward.image, tf.float32), -1, keepdims=True) / 255
        cells = self.pool([grey], enlarge(forward.regions.boxes, self.zoom))  # [B, N, 3, 3, 1]
        around = tf.concat(tf.unstack(cells[..., 0], axis=2), -1)  # [B, N, 9]
        return ContextOutput(features=self.hidden(around))

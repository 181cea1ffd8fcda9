"""The network that reads one person's crop. N crops, A add-on classes, I items, C cells.

Boxes are in units of the crop.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part, output_layer, per_class
from ctx_tf.layers.transformer import PreNormLayer, layer_norm
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import shape_list

WORN, MARKED, UNLABELLED, HIDDEN = range(4)
"""An item's outcomes: it is there, its absence class is, neither is, or it is out of the frame."""

_IMPOSSIBLE = -30.0
_USUAL_SIDE = 0.25


class Look(NamedTuple):
    outcomes: tf.Tensor
    """[N, I, 4] log probabilities."""
    places: tf.Tensor
    """[N, A, C] the log probability of each cell, if the person has such an add-on."""
    boxes: tf.Tensor
    """[N, A, C, 4] its box, as seen from each cell."""
    person_logit: tf.Tensor
    """[N] whether the box is a labelled person."""
    person_box: tf.Tensor
    """[N, 4] that box corrected."""


def cell_centres(grid: Sequence[int]) -> tf.Tensor:
    """[C, 2] as (x, y), row by row."""
    x, y = tf.meshgrid(*((tf.range(n, dtype=tf.float32) + 0.5) / n for n in grid[::-1]))
    return tf.reshape(tf.stack([x, y], axis=-1), [-1, 2])


class CloseLookHead(Part):
    """Two depthwise-separable convolutions and a transformer layer over a crop's cells.

    Args:
        absences: For each item, the add-on that marks its absence, or None.
    """

    def __init__(
        self,
        add_ons: Sequence[str],
        items: Sequence[str],
        absences: Sequence[str | None],
        width: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._columns = [
            [len(add_ons) if name is None else add_ons.index(name) for name in pair]
            for pair in zip(items, absences, strict=True)
        ]
        self.tokens = keras.layers.Dense(width, kernel_initializer="lecun_uniform", name="tokens")
        self.layout = keras.layers.Dense(width, name="layout")
        self.mixers = [
            keras.layers.SeparableConv2D(
                width, 3, padding="same", activation="gelu", name=f"mix{i}"
            )
            for i in range(2)
        ]
        self.norms = [layer_norm(f"norm{i}") for i in range(3)]
        self.attention = PreNormLayer(width, 4, 2 * width, name="attention")
        self.cells = output_layer(per_class(add_ons, 5), "cells", 0.005)
        self.missing = output_layer(per_class(items, 2), "missing", 0.005)
        self.person = output_layer(5, "person", 0.005)

    def call(self, features: tf.Tensor, people: tf.Tensor) -> Look:
        """Takes maps [N, rows, columns, F], and each person's box [N, 4]."""
        count, *grid, _ = shape_list(features)
        centres, cells = cell_centres(grid), math.prod(grid)
        place = 2 * (centres - box_ops.centres(people)[:, None]) / box_ops.sides(people)[:, None]
        place = tf.clip_by_value(tf.reshape(place, [count, *grid, 2]), -4, 4)
        waves = [place, place**2, tf.sin(math.pi * place), tf.cos(math.pi * place)]
        x = self.tokens(features) + self.layout(tf.concat(waves, axis=-1))
        for mix, norm in zip(self.mixers, self.norms, strict=False):
            x += mix(norm(x))
        x = self.norms[-1](self.attention(tf.reshape(x, [count, cells, x.shape[-1]])))

        by_cell = tf.reshape(self.cells(x), [count, cells, self.cells.units // 5, 5])
        logits, shifts, growths = tf.split(tf.transpose(by_cell, [0, 2, 1, 3]), [1, 2, 2], axis=-1)
        sides = _USUAL_SIDE * tf.exp(tf.clip_by_value(growths, -4, 3))
        boxes = box_ops.from_centres(centres + shifts / grid[::-1], sides)
        total = tf.reduce_logsumexp(logits[..., 0], axis=-1)
        found = tf.pad(total - math.log(cells), [[0, 0], [0, 1]], constant_values=_IMPOSSIBLE)
        whole = tf.reduce_mean(x, axis=1)
        missing = tf.reshape(self.missing(whole), [count, len(self._columns), 2])
        outcomes = tf.concat([tf.gather(found, tf.constant(self._columns), axis=1), missing], -1)
        person = self.person(whole)
        person_box = people + 0.1 * person[:, 1:] * tf.tile(box_ops.sides(people), [1, 2])
        places = logits[..., 0] - total[..., None]
        return Look(tf.nn.log_softmax(outcomes), places, boxes, person[:, 0], person_box)

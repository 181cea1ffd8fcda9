"""The add-on heatmaps of section 4.2. B images, P people, A add-on classes, N boxes."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from ctx_tf.layers.base import Part
from ctx_tf.ops.boxes import MIN_SIDE
from ctx_tf.ops.tensors import shape_list
from ctx_tf.settings import Count, Positive, Share

PAPER_SIGMA = 0.001**0.5
_NEVER = -1e9
"""The logarithm of a bump that is not there."""


class Bumps(NamedTuple):
    centres: tf.Tensor
    """[B, P, A, 2] c_id as (x, y) in pixels."""
    confidences: tf.Tensor
    """[B, P, A] p_id, and 0 for padding."""
    heights: tf.Tensor
    """[B, P] h_d in pixels."""


class Heatmaps(Part):
    """One map an add-on class (eq. 3-4), max-pooled for each box. The defaults are the paper's.

    A Gaussian's maximum over a cell lies at the cell's nearest point to its centre, so pooling is
    exact and needs no rendered map.

    Args:
        sigma: The width of a bump, in heights of its person.
        threshold: theta. None scales each bump by its confidence instead.
        floor: A.
        gain: B.
        size: Cells on each side of a box.
    """

    def __init__(
        self,
        sigma: Positive = PAPER_SIGMA,
        threshold: Share | None = 0.1,
        floor: float = -50.0,
        gain: float = 100.0,
        size: Count = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.sigma, self.threshold, self.floor, self.gain = sigma, threshold, floor, gain
        self.size = size

    def call(
        self, boxes: tf.Tensor, centres: tf.Tensor, confidences: tf.Tensor, heights: tf.Tensor
    ) -> tf.Tensor:
        """Pools boxes [B, N, 4] to [B, N, size, size, A]. See `Bumps` for the other inputs."""
        low, high = boxes[..., :2, None], boxes[..., 2:, None]
        edges = low + (high - low) * tf.linspace(0.0, 1.0, self.size + 1)
        x, y = edges[:, :, 0], edges[:, :, 1]
        spans = (x[..., :-1], x[..., 1:]), (y[..., :-1], y[..., 1:])
        return self._maxima(Bumps(centres, confidences, heights), *spans)

    def render(self, bumps: Bumps, height: int, width: int) -> tf.Tensor:
        """The maps [B, height, width, A] at the centres of the pixels."""
        x, y = (tf.range(n, dtype=tf.float32)[None, None] + 0.5 for n in (width, height))
        return self._maxima(bumps, (x, x), (y, y))[:, 0]

    def log_bump(
        self, squared_distance: tf.Tensor, confidences: tf.Tensor, heights: tf.Tensor
    ) -> tf.Tensor:
        """log((s_id - A) / B), which tells places apart where eq. 3 has long since reached A."""
        if self.threshold is None:
            strength = tf.maximum(tf.math.log(tf.maximum(confidences, 0.0)), _NEVER)
        else:
            strength = tf.where(confidences > self.threshold, 0.0, _NEVER)
        return strength - squared_distance / (2 * (self.sigma * tf.maximum(heights, MIN_SIDE)) ** 2)

    def _maxima(
        self, bumps: Bumps, columns: tuple[tf.Tensor, tf.Tensor], rows: tuple[tf.Tensor, tf.Tensor]
    ) -> tf.Tensor:
        """[B, N, Y, X, A] over cells with the (low, high) spans [B, N, X] and [B, N, Y]."""
        batch, people, classes = shape_list(bumps.confidences)
        # LiteRT's ops take few axes, so people and classes share one.
        shape = [batch, 1, 1, people * classes]
        heights = tf.reshape(bumps.heights[..., None] + tf.zeros_like(bumps.confidences), shape)

        def along(axis: int, low: tf.Tensor, high: tf.Tensor, confidences: tf.Tensor) -> tf.Tensor:
            centre = tf.reshape(bumps.centres[..., axis], shape)
            gap = tf.nn.relu(tf.maximum(low[..., None] - centre, centre - high[..., None]))
            return self.log_bump(gap**2, confidences, heights)

        down = along(1, *rows, tf.reshape(bumps.confidences, shape))
        across = along(0, *columns, tf.ones_like(heights))
        logs = tf.expand_dims(down, 3) + tf.expand_dims(across, 2)
        cells = shape_list(logs)[1:4]
        highest = tf.reduce_max(tf.reshape(logs, [batch, math.prod(cells), people, classes]), 2)
        highest = tf.reshape(highest, [batch, *cells, classes])
        return self.floor + self.gain * tf.exp(highest)  # Eq. 4.

"""The built-in proposer. B images, A anchors, N proposals."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers.base import output_layer
from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.models.proposals.base import Proposer
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.nms import gather_kept, nms
from ctx_tf.ops.pooling import pack, read_cells
from ctx_tf.ops.tensors import batch_gather, masked_top_k, shape_list
from ctx_tf.settings import Count, Positive, Share, configurable
from ctx_tf.structures.tensors import (
    Proposals,
)

_MIN_PROPOSAL_SIDE = 1.0


@configurable
class Rpn(Proposer):
    """A region proposal network, shared by all levels.

    Args:
        anchor_sizes: For each level, the same number of sizes in pixels. Levels past the pyramid's
            last are made by subsampling it.
        ratios: The anchors' heights over their widths.
        candidates: The best anchors of each level that enter NMS.
        count: N.
    """

    def __init__(
        self,
        anchor_sizes: Sequence[Sequence[Positive]] = ((16, 28), (48, 80), (128, 192), (288, 448)),
        ratios: Sequence[Positive] = (0.5, 1.0, 2.0),
        width: Count = 128,
        candidates: Count = 500,
        nms_iou: Share = 0.7,
        count: Count = 300,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if len({len(sizes) for sizes in anchor_sizes}) != 1:
            raise UserError("Rpn.anchor_sizes needs the same number of sizes for every level.")
        self.anchor_sizes, self.ratios, self.width = anchor_sizes, ratios, width
        self.candidates, self.nms_iou, self.count = candidates, nms_iou, count
        self._shapes = len(anchor_sizes[0]) * len(ratios)
        self.conv = keras.layers.Conv2D(
            width, 3, activation="relu", kernel_initializer="lecun_uniform", name="conv"
        )
        self.outputs = output_layer(self._shapes * 5, "outputs", deviation=0.01)

    def propose(self, forward: ForwardPass) -> Proposals:
        pyramid, strides, image_size = (
            forward.pyramid,
            forward.base.trunk.strides,
            forward.image_size,
        )
        found = []
        for level, anchors in zip(
            self._levels(pyramid), self.anchors(pyramid, strides), strict=True
        ):
            padded = tf.pad(tf.stop_gradient(level), [[0, 0], [1, 1], [1, 1], [0, 0]])
            outputs = tf.stop_gradient(self.outputs(self.conv(padded)))
            outputs = tf.reshape(outputs, [shape_list(padded)[0], -1, 5])
            on_image = box_ops.coverage(anchors, box_ops.whole(image_size))[..., 0] > 0
            top, real = masked_top_k(outputs[..., 0], on_image, self.candidates)
            outputs = batch_gather(outputs, top)
            found.append(
                (box_ops.decode(outputs[..., 1:], tf.gather(anchors, top)), outputs[..., 0], real)
            )
        boxes, logits, real = (tf.concat(values, axis=1) for values in zip(*found, strict=True))
        boxes = box_ops.clip(boxes, image_size)
        real &= tf.reduce_min(box_ops.sides(boxes), axis=-1) >= _MIN_PROPOSAL_SIDE
        kept, valid = nms(boxes, logits, real, self.nms_iou, self.count)
        return Proposals(gather_kept(boxes, kept, valid), valid)

    def anchors(self, pyramid: Sequence[tf.Tensor], strides: Sequence[int]) -> list[tf.Tensor]:
        """The anchors [A, 4] of each level, by row, column and shape."""
        anchors = []
        for index, level in enumerate(self._levels(pyramid)):
            x, y = tf.meshgrid(*(tf.range(n, dtype=tf.float32) for n in shape_list(level)[2:0:-1]))
            spacing = strides[0] * 2**index
            centre = tf.reshape(tf.stack([x, y], -1), [-1, 1, 2]) * spacing
            centre += min(spacing, strides[-1]) / 2
            side = [[s / r**0.5, s * r**0.5] for s in self.anchor_sizes[index] for r in self.ratios]
            anchors.append(tf.reshape(box_ops.from_centres(centre, tf.constant(side)), [-1, 4]))
        return anchors

    def predict_at(self, pyramid: Sequence[tf.Tensor], anchors: tf.Tensor) -> tf.Tensor:
        """The logit and four deltas [B, S, 5] at indices [B, S] into all levels' anchors.

        Training needs only a sample, so it runs the head on their 3 x 3 patches alone.
        """
        levels = self._levels(pyramid)
        maps, tops = pack(levels)
        heights, widths = tf.unstack(tf.stack([tf.shape(x)[1:3] for x in levels]), axis=1)
        starts = tf.cumsum(heights * widths, exclusive=True)
        cell = anchors // self._shapes
        level = tf.reduce_sum(tf.cast(cell[..., None] >= starts[1:], tf.int32), axis=-1)
        cell, width = cell - tf.gather(starts, level), tf.gather(widths, level)
        rows, columns = tf.gather(tops, level) + cell // width, 1 + cell % width
        patches = read_cells(maps, rows[..., None] + [-1, 0, 1], columns[..., None] + [-1, 0, 1])
        # As a product, since on a CPU the gradient of so small a convolution is far slower.
        kernel, bias = (tf.cast(x, patches.dtype) for x in (self.conv.kernel, self.conv.bias))
        kernel = tf.reshape(kernel, [-1, self.width])
        hidden = self.conv.activation(tf.reshape(patches, [-1, kernel.shape[0]]) @ kernel + bias)
        outputs = tf.reshape(self.outputs(hidden), [*shape_list(anchors), self._shapes, 5])
        return tf.reduce_sum(
            outputs * tf.one_hot(anchors % self._shapes, self._shapes)[..., None], 2
        )

    def _levels(self, pyramid: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if len(self.anchor_sizes) < len(pyramid):
            raise UserError(f"Rpn.anchor_sizes needs sizes for each of {len(pyramid)} levels.")
        levels = list(pyramid)
        while len(levels) < len(self.anchor_sizes):
            levels.append(levels[-1][:, ::2, ::2])
        return levels

"""What the first pass's surest detections say about each box. B images, N regions, K classes."""

from typing import Any

import keras
import tensorflow as tf

from ctx_tf.layers.base import Part, output_layer
from ctx_tf.models.forward_pass import ForwardPass
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import relations
from ctx_tf.ops.nms import gather_kept, nms
from ctx_tf.ops.tensors import batch_gather, shape_list
from ctx_tf.settings import Count, configurable

_SAME_OBJECT_IOU = 0.5


@configurable
class Peers(Part):
    """Each peer votes for or against its own class, by how the box lies to it.

    So a box inside a sure zebra can lose as a zebra, and one of like size beside it can gain. All
    classes share the small network that weighs the votes, which is why few images are enough.

    Args:
        count: The number of peers.
    """

    def __init__(self, count: Count = 24, width: Count = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count, self.width = count, width

    def attach(self) -> None:
        options = {"kernel_initializer": "he_normal", "dtype": "float32"}
        self.hidden = [
            keras.layers.Dense(self.width, "relu", name=f"hidden{i}", **options) for i in range(2)
        ]
        self.votes = output_layer(2, "votes")

    def offsets(self, forward: ForwardPass) -> tf.Tensor:
        """[B, N, 1 + K] to add to the logits."""
        logits, deltas = map(tf.stop_gradient, forward.first_pass)
        chances, coder = tf.nn.softmax(logits)[..., 1:], forward.base.coder
        sureness = tf.reduce_max(chances, axis=-1)
        boxes = coder.decode(coder.select(deltas, tf.argmax(chances, -1)), forward.regions.boxes)
        kept, real = nms(boxes, sureness, forward.regions.proposed, _SAME_OBJECT_IOU, self.count)
        peers, their_chances = batch_gather(boxes, kept), gather_kept(chances, kept, real)
        their_sureness = tf.reduce_max(their_chances, axis=-1)[:, None]

        layout = relations.layout(boxes, peers)
        inside = box_ops.coverage(boxes, peers)
        shares = [
            box_ops.iou(boxes, peers),
            inside,
            tf.linalg.matrix_transpose(box_ops.coverage(peers, boxes)),
            their_sureness + tf.zeros_like(inside),
            sureness[..., None] + tf.zeros_like(inside),
        ]
        x = tf.concat([layout, tf.abs(layout[..., :2]), 2 * tf.stack(shares, -1)], axis=-1)
        x = tf.reshape(x, [-1, x.shape[-1]])
        for layer in self.hidden:
            x = layer(x)
        own, every = tf.unstack(tf.reshape(self.votes(x), [*shape_list(inside), 2]), axis=-1)
        offsets = own @ their_chances + tf.reduce_sum(every * their_sureness, -1, True) / 4
        return tf.pad(offsets, [[0, 0], [0, 0], [1, 0]])

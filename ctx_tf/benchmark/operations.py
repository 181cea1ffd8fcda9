"""Our cases that run one layer. N boxes, T context regions, K relations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ctx_tf.benchmark import worker
from ctx_tf.benchmark.worker import Case
from ctx_tf.layers import RelationContext, RoiPool
from ctx_tf.ops import relations

_BOXES, _REGIONS, _FEATURES = 2000, 16, 1024


def pool(xla: bool) -> Case:
    maps = tf.random.stateless_normal([1, *worker.POOL_MAP], [0, 0])
    boxes = tf.constant([worker.seeded_boxes(worker.POOL_BOXES)])
    return _compiled(RoiPool([worker.POOL_STRIDE]), xla, [maps], boxes)


def relation_head(xla: bool, by_table: bool) -> Case:
    """The paper's form and sizes. The two ways must agree before either is timed."""
    layer = RelationContext()
    boxes, regions = (tf.constant([worker.seeded_boxes(n)]) for n in (_BOXES, _REGIONS))
    features = tf.random.stateless_normal([1, _REGIONS, _FEATURES], [0, 0])
    inputs = boxes, regions, features, tf.ones([1, _REGIONS], tf.bool)
    layer(*inputs)
    layouts = tf.reshape(relations.layout(boxes, regions), [-1, 4])
    layer.centres.assign(layouts[: layer.clusters])
    np.testing.assert_allclose(as_written(layer, *inputs), layer(*inputs), atol=1e-3)
    return _compiled(layer if by_table else functools.partial(as_written, layer), xla, *inputs)


def as_written(
    layer: RelationContext,
    boxes: tf.Tensor,
    regions: tf.Tensor,
    features: tf.Tensor,
    valid: tf.Tensor,
) -> tf.Tensor:
    """Eq. 6-9 for every pair of a box and a region, as dense products."""
    cluster = relations.nearest_cluster(relations.layout(boxes, regions), layer.centres)
    level = relations.overlap_level(boxes, regions, layer.overlaps)
    overlaps = tf.sequence_mask(level, len(layer.overlaps), tf.float32)
    holds = tf.concat([tf.one_hot(cluster, layer.clusters), overlaps], axis=-1)  # [B, N, T, K]
    by_relation = tf.reshape(
        tf.tensordot(features * tf.cast(valid[..., None], tf.float32), layer.kernels, 1),
        [*features.shape[:2], -1, layer.relation_width],
    )
    phi = tf.einsum("bntk,btkd->bntd", holds, by_relation)
    return tf.tanh(tf.reduce_sum(tf.tanh(tf.tensordot(phi, layer.projection, 1)), axis=2))


def _compiled(function: Callable[..., tf.Tensor], xla: bool, *inputs: Any) -> Case:
    compiled = tf.function(function, jit_compile=xla, autograph=False)

    def call(_: int) -> None:
        compiled(*inputs)
        tf.test.experimental.sync_devices()

    return Case(call)

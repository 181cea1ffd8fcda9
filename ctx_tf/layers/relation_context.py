"""The relation head of section 5.2. B images, N boxes, T context regions, F features."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import scipy.cluster.vq
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers.base import Part
from ctx_tf.ops import relations
from ctx_tf.ops.tensors import count_true, needs_static_shapes, shape_list
from ctx_tf.settings import Count

PAPER_OVERLAPS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class RelationContext(Part):
    """What the context regions say about each box (eq. 6-9). The defaults are the paper's form.

    A pair has one cluster and one overlap level, so phi(c, b) takes few distinct values. Those are
    computed once as a table, then gathered and added: the result is exact.

    Args:
        clusters: The number of layout relations. Their centres start spread over the usual layouts,
            and `adapt` fits them to your boxes.
        overlaps: The rising IoU thresholds of the overlap relations.
        relation_width: d1.
        width: d2. None gives the Linear ablation, which adds the phi(c, b) and stops there.
        activation: h1 and h2.
        mean: Average over the regions instead of adding them.
        shared_term: Add W_0 f(c) to every relation, and start each W_k at zero.
    """

    default_name = "relations"

    def __init__(
        self,
        clusters: Count = 48,
        overlaps: Sequence[float] = PAPER_OVERLAPS,
        relation_width: Count = 40,
        width: Count | None = 2048,
        activation: str = "tanh",
        mean: bool = False,
        shared_term: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        if clusters < 1 or list(overlaps) != sorted(overlaps):
            raise UserError("RelationContext needs at least one cluster, and rising overlaps.")
        self.clusters, self.overlaps = clusters, tuple(overlaps)
        self.relation_width, self.width, self.activation = relation_width, width, activation
        self.mean, self.shared_term = mean, shared_term
        spread = keras.initializers.RandomNormal(stddev=1.0, seed=0)
        self.centres = self.add_weight(
            (clusters, 4), spread, name="centres", trainable=False, autocast=False
        )

    def adapt(self, boxes: Any, regions: Any, seed: int = 0) -> None:
        """Fits the centres by k-means to each box [B, N, 4] as seen from each region [B, T, 4]."""
        layouts = relations.layout(tf.cast(boxes, tf.float32), tf.cast(regions, tf.float32))
        layouts = layouts.numpy().reshape(-1, 4)
        if len(layouts) < self.clusters:
            raise UserError(f"{self.clusters} clusters need as many pairs, not {len(layouts)}.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A cluster that ends up empty does no harm.
            centres, _ = scipy.cluster.vq.kmeans2(
                layouts, self.clusters, 20, minit="points", rng=seed
            )
        self.centres.assign(centres)

    def build(self, boxes_shape: Any, regions_shape: Any, features_shape: Any) -> None:  # type: ignore[override]
        def weight(name: str, shape: tuple[int, ...], start: Any) -> keras.Variable:
            return self.add_weight(shape, start, name=name, autocast=False)

        def random(inputs: int) -> keras.Initializer:
            return keras.initializers.RandomNormal(stddev=inputs**-0.5)

        features, d1 = features_shape[-1], self.relation_width
        count = self.clusters + len(self.overlaps)
        start = "zeros" if self.shared_term else random(features)
        self.kernels = weight("kernels", (features, count * d1), start)
        if self.shared_term:
            self.shared = weight("shared", (features, d1), random(features))
        if self.width is not None:
            self.projection = weight("projection", (d1, self.width), random(d1))

    def call(
        self, boxes: tf.Tensor, regions: tf.Tensor, features: tf.Tensor, valid: tf.Tensor
    ) -> tf.Tensor:
        """Gives [B, N, d2] for boxes [B, N, 4].

        The context regions [B, T, 4] have features [B, T, F], and `valid` [B, T] marks real ones.
        """
        table = self._phi_table(tf.cast(features, tf.float32))
        batch, count, clusters, levels, d1 = shape_list(table)
        table *= tf.cast(valid, tf.float32)[..., None, None, None]
        cluster = relations.nearest_cluster(relations.layout(boxes, regions), self.centres)
        level = relations.overlap_level(boxes, regions, self.overlaps)
        region = tf.reshape(tf.range(batch * count), [batch, 1, count])
        rows = (region * clusters + cluster) * levels + level
        total = self._add_rows(tf.reshape(table, [-1, d1]), rows)
        if self.mean:
            total /= count_true(valid)[:, None, None]
        return total if self.width is None else keras.activations.get(self.activation)(total)

    def _phi_table(self, features: tf.Tensor) -> tf.Tensor:
        """Eq. 6 for every cluster and overlap level: [B, T, clusters, levels, d1]."""
        batch, count, _ = shape_list(features)
        shape = [batch, count, self.clusters + len(self.overlaps), self.relation_width]
        phi = tf.reshape(tf.tensordot(features, self.kernels, 1), shape)  # Eq. 7.
        by_overlap = tf.pad(phi[:, :, self.clusters :], [[0, 0], [0, 0], [1, 0], [0, 0]])
        table = phi[:, :, : self.clusters, None] + tf.cumsum(by_overlap, axis=2)[:, :, None]
        if self.shared_term:
            table += tf.tensordot(features, self.shared, 1)[:, :, None, None]
        return table

    def _add_rows(self, table: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Eq. 8 and the inner sum of eq. 9, over each box's rows [B, N, T] of the table."""

        def evidence(phi: tf.Tensor) -> tf.Tensor:
            if self.width is None:
                return phi
            return keras.activations.get(self.activation)(tf.matmul(phi, self.projection))

        if needs_static_shapes():
            values = evidence(table)
            return sum(tf.gather(values, column) for column in tf.unstack(rows, axis=-1))
        # In a plain graph shapes may vary, so only the rows in use are computed.
        batch, boxes, count = shape_list(rows)
        used, index = tf.unique(tf.reshape(rows, [-1]))
        values = evidence(tf.gather_nd(table, used[:, None]))
        box = tf.repeat(tf.range(batch * boxes), count)
        total = tf.sparse.segment_sum(values, index, box, num_segments=batch * boxes)
        return tf.reshape(total, [batch, boxes, self.width or self.relation_width])

"""The add-on predictor of section 4.1. B images, P people, A add-on classes, K pairs of the two."""

import math
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers.base import output_layer, per_class
from ctx_tf.models.contexts.own_network import OwnNetwork
from ctx_tf.models.contexts.people import first_pass_people
from ctx_tf.models.contexts.predictor import Predictor
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.models.heads.box_head import BoxHead, Head
from ctx_tf.models.heads.selection import Selection
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.crops import on_valid
from ctx_tf.ops.pooling import crop_and_resize_max
from ctx_tf.ops.tensors import batch_gather, masked_top_k, shape_list
from ctx_tf.settings import Count, Positive, Share, configurable
from ctx_tf.structures.tensors import Tensors

Pool = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""Pools boxes [B, K, 4] as seen in the views of the people [B, K]."""

_PRESENCE_BIAS = -3.0


class Guesses(NamedTuple):
    """Locations are `box_ops.encode` deltas, relative to the person's box."""

    logits: tf.Tensor
    """[B, P, A] of p_id."""
    first: tf.Tensor
    """[B, P, A, 4] the first step's location."""
    final: tf.Tensor
    """[B, P, A, 4] l_id. It equals `first` where the second step did not run."""


@configurable
class AddOnPredictor(Predictor):
    """The paper's predictor: presence and two steps of box regression, from pooled features.

    Args:
        crop_size: Run the trunk on a crop of each person at this size, as the paper does at 224.
            None pools from the detector's own maps, which costs far less.
        crop_width: Channels that a crop's last map is reduced to. None keeps them all.
        steps: 2, or 1 for the ablation that predicts the box at once.
        enlargement: The view of a person, in sizes of their box.
        zoom: The first step's box, in sizes of the person's.
        width: Of the two fc layers, which both steps share.
        max_people: The most first-pass people to look at, best first.
        person_threshold: Their least score.
        max_refined: The most (person, class) pairs an image that take the second step, likeliest
            first. None refines all.
        network: Its own trunk and fc layers for the crops, in place of the detector's trunk,
            `crop_width` and `width`.
    """

    def __init__(
        self,
        crop_size: Count | None = None,
        crop_width: Count | None = 128,
        steps: Literal[1, 2] = 2,
        enlargement: Positive = 1.2,
        zoom: Positive = 0.6,
        width: Count = 256,
        max_people: Count = 16,
        person_threshold: Share = 0.3,
        max_refined: Count | None = 32,
        network: OwnNetwork | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.crop_size, self.crop_width, self.steps = crop_size, crop_width, steps
        self.enlargement, self.zoom, self.width = enlargement, zoom, width
        self.max_people, self.person_threshold = max_people, person_threshold
        self.max_refined, self.network = max_refined, network
        if network is not None and not crop_size:
            raise UserError("AddOnPredictor.network needs a crop_size.")

    def attach(self, base: BaseDetector) -> None:
        self.people = Selection(self.max_people, self.person_threshold)
        self._classes, boxes = len(base.add_ons), per_class(base.add_ons, 4)
        self.head = BoxHead(self.width, base.head.pool_size) if self.network is None else None
        self.presence = output_layer(per_class(base.add_ons), "presence", 0.01, _PRESENCE_BIAS)
        self.first = output_layer(boxes, "first", 0.001)
        self.second = output_layer(boxes, "second", 0.001) if self.steps == 2 else None
        self.reduce = None
        if self.crop_size and self.crop_width and self.network is None:
            self.reduce = keras.layers.Dense(self.crop_width, name="reduce")

    @property
    def _fc(self) -> Head:
        head = self.head if self.network is None else self.network.head
        assert head is not None
        return head

    def begin_stage(self, base: BaseDetector, learns: Collection[str]) -> None:
        if self.network is not None and self.name in learns:
            self.network.copy(base)

    def expect(self, forward: ForwardPass) -> Tensors:
        people = first_pass_people(forward, self.people)
        return self.expect_of(forward, tf.stop_gradient(people.boxes), people.valid)

    def expect_of(self, forward: ForwardPass, people: tf.Tensor, valid: tf.Tensor) -> Tensors:
        """`expect` for any people [B, P, 4]."""
        guesses = self.guess(forward, people, valid)
        return {
            "people": people,
            "confidences": tf.where(valid[..., None], tf.sigmoid(guesses.logits), 0.0),
            "first": box_ops.decode(guesses.first, people[:, :, None]),
            "final": box_ops.decode(guesses.final, people[:, :, None]),
        }

    def guess(
        self,
        forward: ForwardPass,
        people: tf.Tensor,
        valid: tf.Tensor,
        refine: tf.Tensor | None = None,
    ) -> Guesses:
        """Looks at people [B, P, 4].

        Args:
            refine: [B, P, A] marks the pairs for the second step. By default, the likeliest.
        """
        batch, count, _ = shape_list(people)
        views = box_ops.clip(box_ops.enlarge(people, self.enlargement), forward.image_size)
        pool: Pool = lambda boxes, _: forward.pool(boxes)  # noqa: E731
        if self.crop_size:
            pool = self._crop_pool(forward, views, valid)
        everyone = tf.broadcast_to(tf.range(count), [batch, count])
        features = self._fc(pool(views, everyone), forward.seeds)
        logits = self.presence(features)
        first = tf.reshape(self.first(features), [batch, count, self._classes, 4])
        first += tf.constant([0, 0, math.log(self.zoom), math.log(self.zoom)])
        if self.second is None:
            return Guesses(logits, first, first)

        every = count * self._classes
        wanted = valid[..., None] & (tf.ones_like(logits, tf.bool) if refine is None else refine)
        likelihood, wanted = (tf.reshape(x, [batch, every]) for x in (logits, wanted))
        pairs, real = masked_top_k(likelihood, wanted, min(self.max_refined or every, every))
        person, label = pairs // self._classes, pairs % self._classes
        flat_first = tf.stop_gradient(tf.reshape(first, [batch, every, 4]))
        windows = box_ops.decode(batch_gather(flat_first, pairs), batch_gather(people, person))
        deltas = self.second(self._fc(pool(windows, person), forward.seeds))
        deltas = tf.reshape(deltas, [*shape_list(pairs), self._classes, 4])
        boxes = box_ops.decode(tf.gather(deltas, label, batch_dims=2), windows)
        refined = box_ops.encode(boxes, batch_gather(people, person))
        placement = tf.one_hot(tf.where(real, pairs, -1), every)
        change = tf.matmul(placement, refined - batch_gather(flat_first, pairs), transpose_a=True)
        return Guesses(logits, first, tf.reshape(flat_first + change, shape_list(first)))

    def _crop_pool(self, forward: ForwardPass, views: tf.Tensor, valid: tf.Tensor) -> Pool:
        """Runs the trunk on each person's crop, and pools from its last map."""
        size, trunk = self.crop_size, (self.network or forward.base).trunk
        assert size is not None
        crops = crop_and_resize_max([tf.cast(forward.image, tf.float32)], [1], views, size, 1)
        reduce = self.reduce or tf.identity
        maps = on_valid(lambda pixels: reduce(trunk(pixels)[-1]), valid, crops)

        def pool(boxes: tf.Tensor, person: tf.Tensor) -> tf.Tensor:
            view = batch_gather(views, person)
            origin, side = (tf.tile(x, [1, 1, 2]) for x in (view[..., :2], box_ops.sides(view)))
            in_crop = tf.reshape((boxes - origin) / side * size, [-1, 1, 4])
            own = tf.reshape(batch_gather(maps, person), [-1, *maps.shape[2:]])
            pooled = crop_and_resize_max([own], trunk.strides[-1:], in_crop, self._fc.pool_size, 2)
            return tf.reshape(pooled, [*shape_list(person), *pooled.shape[2:]])

        return pool

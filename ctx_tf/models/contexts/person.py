"""Person Context (section 4). B images, P people, A add-on classes, D detections."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers import Heatmaps
from ctx_tf.layers.base import configurable
from ctx_tf.layers.heatmaps import Bumps
from ctx_tf.models.contexts.add_ons import AddOnPredictor
from ctx_tf.models.contexts.base import Advice, Context, Links, Tensors
from ctx_tf.models.contexts.linker import EXCLUDED, Linker, Pairs
from ctx_tf.models.heads.selection import Found, Selection
from ctx_tf.models.proposals.base import Proposals
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import batch_gather, shape_list

if TYPE_CHECKING:
    from ctx_tf.models.detector import Detector
    from ctx_tf.models.scene import Scene

configurable(Heatmaps)

_SAME_PERSON_IOU = 0.5


@configurable
class PersonContext(Context):
    """Joins heatmaps of where each person's add-ons should be to fc7, and links objects to people.

    Args:
        linker: None links by the paper's rule, the highest heatmap at the object's centre.
    """

    links_objects = True

    def __init__(
        self, predictor: AddOnPredictor, heatmaps: Heatmaps, linker: Linker | None, **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "person", **kwargs})
        self.predictor, self.heatmaps, self.linker = predictor, heatmaps, linker
        self.observes = ("regions", predictor.reads)
        shares_trunk = predictor.crop_size and predictor.network is None
        self.observers = ("add_ons", "trunk") if shares_trunk else ("add_ons",)

    def attach(self, detector: "Detector") -> None:
        if detector.person is None:
            raise UserError("PersonContext needs `train.roles = @choose_roles`.")
        self.person_label = detector.classes.index(detector.person)
        self.add_on_labels = tuple(detector.classes.index(name) for name in detector.add_ons)
        self.predictor.attach(len(detector.add_ons), detector.head.pool_size)
        if self.linker is not None:
            self.linker.attach()

    def parts(self) -> dict[str, keras.Layer]:
        return {part.name: part for part in (self.predictor, self.linker) if part is not None}

    def begin_stage(self, detector: "Detector", learns: Collection[str]) -> None:
        if self.predictor.network is not None and "add_ons" in learns:
            self.predictor.network.copy(detector)

    def kinds(self, labels: tf.Tensor) -> tf.Tensor:
        """[..., A] marks the add-on class of each class index."""
        return labels[..., None] == tf.constant(self.add_on_labels)

    def observe(self, scene: "Scene") -> Tensors:
        """Runs the add-on predictor on the people whom the first pass finds among the proposals."""
        selection = Selection(self.predictor.max_people, self.predictor.person_threshold)
        proposals = Proposals(scene.regions.boxes, scene.regions.proposed)
        people = selection.select(
            proposals, scene.first_pass, scene.detector.coder, scene.image_size, self.person_label
        )
        return self.expect(scene, tf.stop_gradient(people.boxes), people.valid)

    def expect(self, scene: "Scene", people: tf.Tensor, valid: tf.Tensor) -> Tensors:
        """The people [B, P, 4], with p_id [B, P, A] and both steps' boxes [B, P, A, 4]."""
        guesses = self.predictor.guess(scene, people, valid)
        return {
            "people": people,
            "confidences": tf.where(valid[..., None], tf.sigmoid(guesses.logits), 0.0),
            "first": box_ops.decode(guesses.first, people[:, :, None]),
            "final": box_ops.decode(guesses.final, people[:, :, None]),
        }

    def bumps(self, scene: "Scene") -> Bumps:
        seen = scene.observed(self)
        heights = box_ops.sides(seen["people"])[..., 1]
        return Bumps(box_ops.centres(seen["final"]), seen["confidences"], heights)

    def advise(self, scene: "Scene") -> Advice:
        pooled = self.heatmaps(scene.regions.boxes, *self.bumps(scene))
        width = self.heatmaps.size**2 * len(self.add_on_labels)
        features = tf.reshape(tf.stop_gradient(pooled), [*shape_list(pooled)[:2], width])
        return Advice(features=features, named=scene.observed(self))

    def pairs(self, scene: "Scene", found: Found, threshold: tf.Tensor) -> Pairs:
        """Every detection against every other, with what the predictor expects of each person."""
        kinds = self.kinds(found.labels) & found.valid[..., None]
        owns = found.valid & (found.labels == self.person_label) & (found.scores >= threshold)
        allowed = tf.reduce_any(kinds, axis=-1)[:, :, None] & owns[:, None]
        kinds = tf.cast(kinds, tf.float32)
        bumps = self.bumps(scene)
        overlaps = box_ops.iou(found.boxes, scene.observed(self)["people"])
        same, seen = tf.argmax(overlaps, axis=-1), tf.reduce_max(overlaps, -1) >= _SAME_PERSON_IOU
        confidences = tf.where(seen[..., None], batch_gather(bumps.confidences, same), 0.0)
        kind = tf.argmax(kinds, axis=-1)

        def for_objects(values: tf.Tensor) -> tf.Tensor:
            """From [B, person, A] to [B, object, person]."""
            return batch_gather(tf.linalg.matrix_transpose(values), kind)

        expected = tf.stack(
            [for_objects(x) for x in tf.unstack(batch_gather(bumps.centres, same), axis=-1)], -1
        )
        miss = tf.reduce_sum((box_ops.centres(found.boxes)[:, :, None] - expected) ** 2, axis=-1)
        return Pairs(found.boxes, found.scores, kinds, allowed, miss, for_objects(confidences))

    def link(self, scene: "Scene", found: Found, threshold: tf.Tensor) -> Links:
        pairs = self.pairs(scene, found, threshold)
        if self.linker is None:
            heights = box_ops.sides(found.boxes)[:, None, :, 1]
            logs = self.heatmaps.log_bump(pairs.squared_miss, pairs.confidences, heights)
            logs = tf.where(pairs.allowed, logs, EXCLUDED)
            owned, strengths = tf.reduce_max(logs, axis=-1) > EXCLUDED, tf.exp(logs)
        else:
            logits = self.linker.logits(pairs)
            logs, chances = logits[..., :-1], tf.nn.softmax(logits)
            owned = tf.reduce_any(pairs.allowed, -1) & (
                chances[..., -1] <= self.linker.unowned_above
            )
            strengths = chances[..., :-1]
        owners = tf.argmax(logs, axis=-1, output_type=tf.int32)
        return Links(
            tf.where(owned, owners, -1), tf.where(owned, tf.reduce_max(strengths, -1), 0.0)
        )

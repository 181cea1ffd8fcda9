"""Person Context (section 4). B images, P people, A add-on classes, D detections."""

from collections.abc import Collection, Sequence
from typing import Any

import keras
import tensorflow as tf

from ctx_tf.data.item_names import people_classes
from ctx_tf.data.names import find_class
from ctx_tf.errors import UserError
from ctx_tf.layers import Heatmaps
from ctx_tf.layers.base import Label
from ctx_tf.layers.heatmaps import Bumps
from ctx_tf.models.contexts.base import Context
from ctx_tf.models.contexts.box_linker import link_by_boxes
from ctx_tf.models.contexts.linker import EXCLUDED, Linker, Pairs, nearest_people
from ctx_tf.models.contexts.predictor import Predictor
from ctx_tf.models.contexts.verdicts import judge_by_links
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import batch_gather, shape_list
from ctx_tf.settings import configurable
from ctx_tf.structures.tensors import ContextOutput, PaddedDetections, Tensors

configurable(Heatmaps)

_SAME_PERSON_IOU = 0.5


@configurable
class PersonContext(Context):
    """Joins heatmaps of where each person's add-ons should be to fc7, and links objects to people.

    Args:
        linker: None links by the paper's rule, the highest heatmap at the object's centre.
        other_add_ons: Classes that it has not learned to link. The package's class-agnostic linker
            gives them owners.
    """

    default_name = "person"
    part_names = ("add_ons", "person_trunk", "person_detector", "links")

    def __init__(
        self,
        predictor: Predictor,
        heatmaps: Heatmaps,
        linker: Linker | None,
        other_add_ons: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.predictor, self.heatmaps, self.linker = predictor, heatmaps, linker
        self.other_add_ons = tuple(other_add_ons)

    def attach(self, base: BaseDetector) -> None:
        if base.person is None:
            raise UserError("PersonContext needs `train.roles = @choose_roles`.")
        self.person_label, self.add_ons = base.classes.index(base.person), base.add_ons
        self.add_on_labels = tuple(map(base.classes.index, base.add_ons))
        self.items = base.items
        self.other_classes(base)
        self.predictor.attach(base)
        self.predictor_parts = list(self.predictor.parts().values())  # For Keras to save.
        if self.linker is not None:
            self.linker.attach(base)

    def other_classes(self, base: BaseDetector) -> list[str]:
        """`other_add_ons` in the detector's spelling, less those that it has learned."""
        if unknown := [name for name in self.other_add_ons if not find_class(name, base.classes)]:
            raise UserError(
                f"other_add_ons names classes that the data lacks: {', '.join(unknown)}."
            )
        others = (name for name in base.classes if find_class(name, self.other_add_ons))
        return [name for name in others if name not in (base.person, *base.add_ons)]

    def parts(self) -> dict[str, keras.Layer]:
        return self.predictor.parts() | ({} if self.linker is None else {"links": self.linker})

    def extractor_parts(self) -> Collection[str]:
        return self.predictor.parts()

    def begin_stage(self, base: BaseDetector, learns: Collection[str]) -> None:
        self.predictor.begin_stage(base, learns)

    def feature_labels(self, width: int) -> list[Label]:
        return [(name, cell) for cell in range(self.heatmaps.size**2) for name in self.add_ons]

    def kinds(self, labels: tf.Tensor) -> tf.Tensor:
        """[..., A] marks the add-on class of each class index."""
        return labels[..., None] == tf.constant(list(self.add_on_labels))

    def state_steps(self, x: ForwardPass) -> None:
        self.predictor.state_steps(x)
        super().state_steps(x)

    def extract_features(self, forward: ForwardPass) -> Tensors:
        return self.predictor.expect(forward)

    def refine(self, forward: ForwardPass, detections: PaddedDetections) -> PaddedDetections:
        return self.predictor.refine(forward, forward[self.name], detections)

    def judge(self, forward: ForwardPass, detections: PaddedDetections) -> PaddedDetections:
        return self.predictor.judge(forward, forward[self.name], detections)

    def bumps(self, forward: ForwardPass) -> Bumps:
        expected = forward[self.name]
        heights = box_ops.sides(expected["people"])[..., 1]
        return Bumps(box_ops.centres(expected["final"]), expected["confidences"], heights)

    def call(self, forward: ForwardPass) -> ContextOutput:
        pooled = self.heatmaps(forward.regions.boxes, *self.bumps(forward))
        width = self.heatmaps.size**2 * len(self.add_ons)
        features = tf.reshape(tf.stop_gradient(pooled), [*shape_list(pooled)[:2], width])
        return ContextOutput(features, intermediates=forward[self.name])

    def pairs(self, forward: ForwardPass, found: PaddedDetections, threshold: Any) -> Pairs:
        """Each detection against its possible owners, with what the predictor expects of them."""
        kinds = self.kinds(found.labels) & found.valid[..., None]
        owns = self._owns(found, threshold)
        people, allowed = nearest_people(found.boxes, owns, limited=self.linker is not None)
        allowed &= tf.reduce_any(kinds, axis=-1, keepdims=True)

        bumps, kinds = self.bumps(forward), tf.cast(kinds, tf.float32)
        overlaps = box_ops.iou(found.boxes, forward[self.name]["people"])
        seen = batch_gather(tf.reduce_max(overlaps, -1) >= _SAME_PERSON_IOU, people)
        same = batch_gather(tf.argmax(overlaps, -1, tf.int32), people)
        guess = same * len(self.add_ons) + tf.argmax(kinds, -1, tf.int32)[..., None]
        batch = shape_list(people)[0]
        expected = batch_gather(tf.reshape(bumps.centres, [batch, -1, 2]), guess)
        confidences = batch_gather(tf.reshape(bumps.confidences, [batch, -1]), guess)
        miss = tf.reduce_sum((box_ops.centres(found.boxes)[:, :, None] - expected) ** 2, axis=-1)
        confidences = tf.where(seen, confidences, 0.0)
        return Pairs(found.boxes, found.scores, kinds, people, allowed, miss, confidences)

    def link(self, forward: ForwardPass, detections: PaddedDetections) -> PaddedDetections:
        threshold = forward.threshold[:, None]
        pairs = self.pairs(forward, detections, threshold)
        choose = self._by_heatmap if self.linker is None else self.linker.choose
        chosen, scores, owned = choose(pairs)
        owners = tf.gather(pairs.people, chosen, batch_dims=2)
        linked = detections._replace(
            owners=tf.where(owned, owners, -1), owner_scores=tf.where(owned, scores, 0.0)
        )
        if others := list(map(forward.base.classes.index, self.other_classes(forward.base))):
            is_item = linked.valid & tf.reduce_any(linked.labels[..., None] == others, axis=-1)
            owns, are_people = (
                self._owns(linked, threshold),
                people_classes([str(forward.base.person)]),
            )
            linked = link_by_boxes(linked, owns, is_item, are_people=bool(are_people))
        return judge_by_links(linked, forward.base, self.items, threshold)

    def _owns(self, found: PaddedDetections, threshold: Any) -> tf.Tensor:
        return found.valid & (found.labels == self.person_label) & (found.scores >= threshold)

    def _by_heatmap(self, pairs: Pairs) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The paper's rule, in the form of `Linker.choose`."""
        heights = batch_gather(box_ops.sides(pairs.boxes)[..., 1], pairs.people)
        logs = self.heatmaps.log_bump(pairs.squared_miss, pairs.confidences, heights)
        logs = tf.where(pairs.allowed, logs, EXCLUDED)
        highest = tf.reduce_max(logs, axis=-1)
        return tf.argmax(logs, -1, tf.int32), tf.exp(highest), highest > EXCLUDED

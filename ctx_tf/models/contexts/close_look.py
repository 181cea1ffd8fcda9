"""A close look at each person: section 4.1's predictor, strong enough to find items by itself.

B images, P people, A add-on classes, I items, D detections.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from ctx_tf.models.contexts.close_look_head import MARKED, UNLABELLED, WORN, CloseLookHead, Look
from ctx_tf.models.contexts.crop_views import from_crop, to_crop, true_views, windows_of
from ctx_tf.models.contexts.joining import join
from ctx_tf.models.contexts.people import distinct_people, first_pass_people
from ctx_tf.models.contexts.predictor import Predictor
from ctx_tf.models.contexts.verdicts import with_verdicts
from ctx_tf.models.forward_pass import BASE_PARTS, BaseDetector, ForwardPass
from ctx_tf.models.heads.selection import Selection
from ctx_tf.models.proposals.detr import Detr
from ctx_tf.models.trunks.base import Trunk
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.crops import crop, map_in_chunks, on_valid, trim
from ctx_tf.ops.matching import uniform
from ctx_tf.ops.tensors import batch_gather, in_litert, in_xla, shape_list
from ctx_tf.settings import Count, NonNegative, Positive, Share, configurable
from ctx_tf.structures.detections import Verdict
from ctx_tf.structures.tensors import PaddedDetections, Tensors

_SAME_PERSON_IOU = 0.5
_MARKED_ODDS, _UNMARKED_ODDS = 2.0, 2 / 3
"""Factors on the odds of `lacks`. The head fits its few violators so closely that it doubts new
ones. Where no class marks absence it suspects too many, since labels also skip items."""
_PERSON_WEIGHT = 0.7
"""The close look's share of a person's score. A second box, which it skips, keeps the rest."""


@dataclass
class _Frozen:
    """Keeps these networks out of the weights that learn. `PersonContext` holds them."""

    trunk: Trunk
    detr: Detr | None


@dataclass
class _Specs:
    """Of what is computed for one person."""

    features: tf.TensorSpec
    summary: Tensors


@configurable
class CloseLook(Predictor):
    """Runs a frozen trunk on a crop of each person, and a small head on its map.

    The head says for each item whether it is there, and where. Its boxes join the detector's, and
    it gives the verdicts.

    Args:
        trunk: The frozen network for the crops. Its last map is read.
        detr: Finds the people, if the owner is one of COCO's classes and the detector's trunk is
            its own. Otherwise, and for those whom it misses, the first pass does.
        grid: The (rows, columns) of cells in a crop.
        max_people: The most people an image, which bounds memory. Any others are told `unsure`.
        person_threshold: Their least score.
        trained_people: The most detected people an image, and as many true ones, to train on.
        dropout: The share of the map's channels that a training step drops.
        weight: Its share of a joined add-on's score.
        temperature: Divides the logit of `p_lacks`. Training refines it on the calibration slice.
        has_below: The verdict is `has` below this `p_lacks`, and `lacks` from `lacks_from`.
        smallest_item: The verdict is `unsure` where the item would have fewer pixels a side.
    """

    part_names = ("add_ons", "person_trunk", "person_detector")

    def __init__(
        self,
        trunk: Trunk,
        detr: Detr | None = None,
        grid: Sequence[Count] = (16, 12),
        width: Count = 96,
        max_people: Count = 100,
        person_threshold: Share = 0.5,
        trained_people: Count = 8,
        dropout: Share = 0.15,
        weight: Share = 0.5,
        temperature: Positive = 1.1,
        has_below: Share = 0.15,
        lacks_from: Share = 0.5,
        smallest_item: NonNegative = 7,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._frozen, self.grid, self.width = _Frozen(trunk, detr), tuple(grid), width
        self.people = Selection(max_people, person_threshold)
        self.trained_people, self.dropout, self.weight = trained_people, dropout, weight
        self.temperature, self.has_below, self.lacks_from = temperature, has_below, lacks_from
        self.smallest_item = smallest_item

    def attach(self, base: BaseDetector) -> None:
        absences = [base.absence_classes.get(item) for item in base.items]
        self.head = CloseLookHead(base.add_ons, base.items, absences, self.width, name="head")
        detr, person = self._frozen.detr, replace(base, classes=(str(base.person),))
        if detr is not None and detr.suits(person):
            detr.attach(person)
        else:
            self._frozen.detr = None
        # The loops over people need the specs of what they give.
        maps = self._frozen.trunk(tf.zeros([1, *self._crop_size, 3]))[-1]
        specs = maps, _summary(self.head(maps, tf.zeros([1, 4])))
        self._specs = _Specs(
            *tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), specs)
        )

    def parts(self) -> dict[str, keras.Layer]:
        layers = zip(self.part_names, (self, self._frozen.trunk, self._frozen.detr), strict=True)
        return {name: layer for name, layer in layers if layer is not None}

    def state_steps(self, x: ForwardPass) -> None:
        x.step("people", partial(self._people, x), [*BASE_PARTS, "person_detector"], cached=True)
        x.step("people_crops", lambda: self._crops(x, x["people"]), ["person_trunk"], cached=True)
        views = partial(true_views, x, self.trained_people)
        x.step("true_crops", lambda: self._crops(x, views()), ["person_trunk"], cached=True)

    def look(self, crops: Tensors, seeds: tf.Tensor | None = None) -> Look:
        """The head's outputs as [B, P, ...], in units of each person's window."""
        features, people = crops["features"], to_crop(crops["boxes"], windows_of(crops["boxes"]))
        kept = tf.ones([shape_list(people)[0], features.shape[-1]])
        if seeds is not None:
            noise = uniform(seeds, [features.shape[-1]])
            kept = tf.cast(noise >= self.dropout, tf.float32) / (1 - self.dropout)
        kept = kept[:, None] + tf.zeros_like(people[..., :1])

        def read(maps: tf.Tensor, boxes: tf.Tensor, kept: tf.Tensor) -> Look:
            return self.head(maps * tf.cast(kept[:, None, None], maps.dtype), boxes)

        return on_valid(read, crops["valid"], features, people, kept)

    def expect(self, forward: ForwardPass) -> Tensors:
        base, people = forward.base, forward["people"]
        look, windows = self._look_at_people(forward), windows_of(people["boxes"])
        boxes = from_crop(look["boxes"], windows[:, :, None])
        absent = {name: item for item, name in base.absence_classes.items()}
        columns = [
            4 * base.items.index(absent.get(name, name)) + (MARKED if name in absent else WORN)
            for name in base.add_ons
        ]
        shape = [*shape_list(windows)[:2], 4 * len(base.items)]
        chances = tf.exp(tf.reshape(look["outcomes"], shape))
        scores = people["scores"] * tf.sigmoid(look["person_logit"])
        return {
            "people": people["boxes"],
            "confidences": tf.where(
                people["valid"][..., None], tf.gather(chances, columns, axis=-1), 0.0
            ),
            "first": boxes,
            "final": boxes,
            "outcomes": look["outcomes"],
            "person_boxes": from_crop(look["person_box"], windows),
            "person_scores": tf.where(people["valid"], scores, 0.0),
        }

    def refine(
        self, forward: ForwardPass, expected: Tensors, found: PaddedDetections
    ) -> PaddedDetections:
        base, people = forward.base, expected["person_scores"][..., None]
        boxes = tf.concat([expected["person_boxes"][:, :, None], expected["final"]], axis=2)
        scores = tf.concat([people, people * expected["confidences"]], axis=2)
        labels = tf.zeros_like(scores, tf.int32) + [
            base.classes.index(name) for name in (base.person, *base.add_ons)
        ]
        # Another detector's people are already one to a box.
        weights = {base.person: _PERSON_WEIGHT if forward.regions.logits is None else 0.0}
        weights |= dict.fromkeys(base.add_ons, float(self.weight))
        # In a larger crowd, what it has not looked at must not lose by that.
        looked_at = tf.math.count_nonzero(people, [1, 2], dtype=tf.int32)
        has_seen_all = tf.cast(looked_at < self.people.max_detections, tf.float32)
        batch = shape_list(scores)[0]
        return join(
            found,
            box_ops.clip(tf.reshape(boxes, [batch, -1, 4]), forward.image_size),
            tf.reshape(scores, [batch, -1]),
            tf.reshape(labels, [batch, -1]),
            has_seen_all[:, None] * [weights.get(name, 0.0) for name in base.classes],
        )

    def judge(
        self, forward: ForwardPass, expected: Tensors, found: PaddedDetections
    ) -> PaddedDetections:
        base, outcomes = forward.base, expected["outcomes"]
        is_marked = tf.constant([item in base.absence_classes for item in base.items])
        worn = outcomes[..., WORN]
        lacks = tf.where(is_marked, outcomes[..., MARKED], outcomes[..., UNLABELLED])
        shift = tf.where(is_marked, math.log(_MARKED_ODDS), math.log(_UNMARKED_ODDS))
        p_lacks = tf.sigmoid((lacks - worn) / self.temperature + shift)
        boxes = tf.gather(expected["final"], list(map(base.add_ons.index, base.items)), axis=2)
        zooms = tf.cast(forward.original_size, tf.float32) / tf.cast(forward.image_size, tf.float32)
        zoom = tf.minimum(tf.reduce_min(zooms, axis=-1), 1)
        pixels = tf.sqrt(box_ops.area(boxes)) * zoom[:, None, None]
        visible = (tf.exp(worn) + tf.exp(lacks) >= 0.5) & (pixels >= self.smallest_item)

        overlaps = box_ops.iou(found.boxes, expected["person_boxes"])
        overlaps = tf.where(expected["person_scores"][:, None] > 0, overlaps, 0.0)
        same = tf.argmax(overlaps, axis=-1)
        is_seen = tf.reduce_max(overlaps, axis=-1, keepdims=True) >= _SAME_PERSON_IOU
        # What cannot be seen is as likely to be missing as not.
        p_lacks = tf.where(is_seen & batch_gather(visible, same), batch_gather(p_lacks, same), 0.5)
        verdicts = tf.where(p_lacks < self.has_below, int(Verdict.HAS), int(Verdict.UNSURE))
        verdicts = tf.where(p_lacks > self.lacks_from, int(Verdict.LACKS), verdicts)
        verdicts = tf.where(p_lacks == 0.5, int(Verdict.UNSURE), verdicts)
        return with_verdicts(found, base, p_lacks, verdicts)

    @property
    def _crop_size(self) -> list[int]:
        return [cells * self._frozen.trunk.strides[-1] for cells in self.grid]

    def _people(self, forward: ForwardPass) -> Tensors:
        detr = self._frozen.detr
        proposed = (
            None if detr is None or forward.regions.logits is not None else detr.propose(forward)
        )
        own = first_pass_people(forward, self.people)
        people = distinct_people(own, proposed, self.people.score_floor)
        valid, boxes, scores = trim(people["valid"], people["boxes"], people["scores"])
        return {"boxes": boxes, "scores": scores, "valid": valid}

    def _look_at_people(self, forward: ForwardPass) -> Tensors:
        """Training shares the crops' maps. Inference drops each once read, to bound memory."""
        if forward.seeds is not None or "people_crops" in forward:
            return _summary(self.look(forward["people_crops"]))
        people = forward["people"]
        describe, _ = self._describer(forward, people)
        boxes = to_crop(people["boxes"], windows_of(people["boxes"]))

        def look(indices: tf.Tensor) -> Tensors:
            return _summary(self.head(describe(indices), tf.gather_nd(boxes, indices)))

        return map_in_chunks(look, people["valid"], self._specs.summary, _chunk())

    def _crops(self, forward: ForwardPass, people: Tensors) -> Tensors:
        """The people with their "features" [B, P, rows, columns, F] and their "frames"."""
        describe, frames = self._describer(forward, people)
        features = map_in_chunks(describe, people["valid"], self._specs.features, _chunk())
        views = {"boxes": people["boxes"], "valid": people["valid"], "frames": frames}
        return views | {"features": tf.stop_gradient(features)}

    def _describer(
        self, forward: ForwardPass, people: Tensors
    ) -> tuple[Callable[[tf.Tensor], tf.Tensor], tf.Tensor]:
        """What gives the maps of the people at indices [n, 2], and the frames of their crops."""
        images, windows = forward.image, windows_of(people["boxes"])
        frames = people.get("frames", box_ops.whole(forward.image_size) + tf.zeros_like(windows))

        def describe(indices: tf.Tensor) -> tf.Tensor:
            places = (tf.gather_nd(x, indices) for x in (windows, frames))
            maps = self._frozen.trunk(crop(images, indices[:, 0], *places, self._crop_size))[-1]  # type: ignore[call-arg]
            return maps * tf.math.rsqrt(tf.reduce_mean(maps**2, -1, keepdims=True) + 1e-4)

        return describe, frames


def _chunk() -> int:
    """The people whom the trunk takes at once."""
    return 8 if in_xla() else 1 if in_litert() else 4


def _summary(look: Look) -> Tensors:
    """The look with one box for each add-on, in place of one for each cell."""
    sharpened = tf.nn.softmax(2 * look.places)[..., None]
    return {
        "outcomes": look.outcomes,
        "boxes": tf.reduce_sum(sharpened * look.boxes, axis=-2),
        "person_logit": look.person_logit,
        "person_box": look.person_box,
    }

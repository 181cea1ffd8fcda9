"""What the close look minimises. B images, P crops, A add-on classes, I items, G objects."""

from collections.abc import Collection
from dataclasses import dataclass

import tensorflow as tf

from ctx_tf.models import CloseLook, Detector, ForwardPass
from ctx_tf.models.contexts.close_look_head import HIDDEN, MARKED, UNLABELLED, WORN, cell_centres
from ctx_tf.models.contexts.crop_views import to_crop, windows_of, within
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import losses
from ctx_tf.ops.tensors import batch_gather, masked_sum
from ctx_tf.settings import NonNegative, Positive, Share, configurable
from ctx_tf.structures.tensors import Tensors
from ctx_tf.training.objectives import Objective

_CROPS_AN_IMAGE = 4
"""The usual number, which scales the terms."""
_HIDDEN_BELOW, _VISIBLE_FROM = 0.2, 0.5
"""The share of an item that lies in the frame. Between the two it is not trained on."""


@configurable
@dataclass(frozen=True)
class CloseLookLoss(Objective):
    """Each item's outcome, cell and box, on crops of detected and of true people.

    Of a person's objects of one class, the largest is the target.

    Args:
        iou: The least overlap of a crop's box with a true person, for it to show that person.
        spread: The width of the Gaussian target over cells, in sides of the item's box.
    """

    iou: Share = 0.5
    spread: Positive = 0.25
    box_weight: NonNegative = 2.0

    def applies_to(self, detector: Detector) -> bool:
        return isinstance(detector.parts().get("add_ons"), CloseLook)

    def depends_on(self, detector: Detector) -> Collection[str]:
        return CloseLook.part_names

    def __call__(self, detector: Detector, forward: ForwardPass) -> Tensors:
        predictor, truth, base = detector.parts()["add_ons"], forward.truth, forward.base
        detected, true = forward["people_crops"], forward["true_crops"]
        crops = {
            k: tf.concat([detected[k][:, : predictor.trained_people], true[k]], 1) for k in true
        }
        look, windows = predictor.look(crops, forward.seeds), windows_of(crops["boxes"])

        framed = within(truth.boxes[:, None], crops["frames"][:, :, None])  # [B, P, G, 4]
        is_person = truth.labels == base.classes.index(base.person)
        overlaps = box_ops.iou(crops["boxes"][:, :, None], framed)[:, :, 0]
        overlaps = tf.where((is_person & truth.valid)[:, None], overlaps, 0.0)
        person = tf.argmax(overlaps, axis=-1, output_type=tf.int32)
        matched = crops["valid"] & (tf.reduce_max(overlaps, axis=-1) >= self.iou)
        in_crowd = (box_ops.coverage(crops["boxes"], truth.boxes) > 0.5) & truth.crowd[:, None]
        judged = matched | (crops["valid"] & ~tf.reduce_any(in_crowd, axis=-1))

        kinds = truth.labels[..., None] == [base.classes.index(name) for name in base.add_ons]
        owned = (truth.owners[:, None] == person[..., None]) & truth.valid[:, None]
        owned = owned[..., None] & kinds[:, None]  # [B, P, G, A]
        largest = tf.argmax(tf.where(owned, box_ops.area(truth.boxes)[:, None, :, None], -1.0), 2)
        whole = batch_gather(truth.boxes, largest)
        boxes = within(within(whole, crops["frames"][:, :, None]), windows[:, :, None])
        shown = tf.math.divide_no_nan(box_ops.area(boxes), box_ops.area(whole))
        shown = tf.where(tf.reduce_any(owned, axis=2), shown, -1.0)
        is_cut = tf.reduce_any(crops["frames"] != box_ops.whole(forward.image_size), -1, True)
        is_cut |= batch_gather(truth.truncated, person)[..., None]
        outcomes, known = self._outcomes(forward, shown, is_cut)

        targets, centres = (
            to_crop(boxes, windows[:, :, None])[..., None, :],
            cell_centres(predictor.grid),
        )
        sigma = tf.maximum(
            self.spread * box_ops.sides(targets), [0.5 / n for n in predictor.grid[::-1]]
        )
        distances = tf.reduce_sum(((centres - box_ops.centres(targets)) / sigma) ** 2, axis=-1)
        weights, placed = (
            tf.nn.softmax(-distances / 2),
            matched[..., None] & (shown >= _VISIBLE_FROM),
        )
        person_box = to_crop(tf.gather(framed, person, batch_dims=2), windows)
        terms = {
            "outcome": (
                -tf.gather(look.outcomes, outcomes, batch_dims=3),
                known & matched[..., None],
            ),
            "cell": (-tf.reduce_sum(weights * look.places, axis=-1), placed),
            "box": (
                self.box_weight * tf.reduce_sum(weights * losses.giou(look.boxes, targets), -1),
                placed,
            ),
            "person": (losses.binary_nll(matched, look.person_logit), judged),
            "person_box": (self.box_weight * losses.giou(look.person_box, person_box), matched),
        }
        return {f"look_{name}": masked_sum(*term) / _CROPS_AN_IMAGE for name, term in terms.items()}

    @staticmethod
    def _outcomes(
        forward: ForwardPass, shown: tf.Tensor, is_cut: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """[B, P, I] each item's outcome, and whether it is known.

        Args:
            shown: [B, P, A] the share of each add-on that lies in the crop, or -1 without one.
        """
        base, padded = forward.base, tf.pad(shown, [[0, 0], [0, 0], [0, 1]], constant_values=-1)
        places = {name: place for place, name in enumerate((*base.add_ons, None))}
        worn = tf.gather(padded, [places[item] for item in base.items], axis=-1)
        marked = tf.gather(
            padded, [places[base.absence_classes.get(i)] for i in base.items], axis=-1
        )
        most = tf.maximum(worn, marked)
        outcomes = tf.where(most < _HIDDEN_BELOW, HIDDEN, tf.where(worn >= 0, WORN, MARKED))
        known = ((most < _HIDDEN_BELOW) | (most >= _VISIBLE_FROM)) & (tf.minimum(worn, marked) < 0)
        # A cut may have hidden the place of an item that has no label.
        return tf.where(most < 0, UNLABELLED, outcomes), known & ~(is_cut & (most < 0))

"""One pass of the detector over a batch, computed as far as it is asked for.

B images, N regions, F features. All boxes are in canvas pixels.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.models.contexts.base import Advice, Context, Links, Tensors
from ctx_tf.models.heads.box_head import Predictions
from ctx_tf.models.heads.selection import Found
from ctx_tf.models.proposals.base import Proposals
from ctx_tf.ops import boxes as box_ops

if TYPE_CHECKING:
    from ctx_tf.models.detector import Detector


class Regions(NamedTuple):
    boxes: tf.Tensor
    valid: tf.Tensor
    proposed: tf.Tensor
    """[B, N] marks proposals, as against true boxes that training adds. Only these are context."""
    features: tf.Tensor
    """[B, N, F] fc7."""
    image_features: tf.Tensor
    """[B, 1, F] fc7 of the whole image."""
    logits: tf.Tensor | None = None
    """The proposer's own class logits, if it has any."""


class Scene:
    """Each step of the detector as an attribute that is computed once, when first read.

    Args:
        inputs: "image_size" [B, 2], a file proposer's "given" boxes, and any of the pieces "image",
            "features", "proposals", "regions" and each context's observations under its name.
            Missing pieces are computed from earlier ones.
        added: Boxes to score besides the proposals.
        seeds: [B, 2] for each image's random draws in a training step. None everywhere else.
    """

    def __init__(
        self,
        detector: "Detector",
        inputs: Mapping[str, Any],
        added: Proposals | None = None,
        seeds: tf.Tensor | None = None,
    ) -> None:
        self.detector, self.inputs, self.added, self.seeds = detector, inputs, added, seeds
        self.image_size: tf.Tensor = inputs["image_size"]
        self._pieces = dict(inputs)

    def piece(self, name: str) -> Tensors:
        """The tensors that stand for one step, in the form that `inputs` takes."""
        if name not in self._pieces:
            if name == "features":
                maps = self.detector.trunk(self.inputs["image"])
                self._pieces[name] = {str(level): x for level, x in enumerate(maps)}
            elif name == "proposals":
                self._pieces[name] = _tensors(self.detector.proposer.propose(self))
            elif name == "regions":
                self._pieces[name] = _tensors(self._describe_regions())
            else:
                context = next(c for c in self.detector.contexts if c.name == name)
                self._pieces[name] = context.observe(self)
        return self._pieces[name]

    @cached_property
    def features(self) -> list[tf.Tensor]:
        """The trunk's maps."""
        return [x for _, x in sorted(self.piece("features").items())]

    @cached_property
    def pyramid(self) -> list[tf.Tensor]:
        neck = self.detector.neck
        return self.features if neck is None else neck(self.features)

    @cached_property
    def proposals(self) -> Proposals:
        return Proposals(**self.piece("proposals"))

    def pool(self, boxes: tf.Tensor) -> tf.Tensor:
        return self.detector.pool(self.pyramid, boxes)

    def describe(self, boxes: tf.Tensor) -> tf.Tensor:
        """fc7 [B, N, F] of any boxes."""
        return self.detector.head(self.pool(boxes), self.seeds)

    def _describe_regions(self) -> Regions:
        boxes, valid, logits = self.proposals
        proposed = valid
        if self.added is not None:
            boxes = tf.concat([boxes, self.added.boxes], axis=1)
            proposed = tf.concat([valid, tf.zeros_like(self.added.valid)], axis=1)
            valid = tf.concat([valid, self.added.valid], axis=1)
            if logits is not None:
                raise UserError("True boxes cannot be added to another detector's scored boxes.")
        features = self.describe(tf.concat([boxes, box_ops.whole(self.image_size)], axis=1))
        return Regions(boxes, valid, proposed, features[:, :-1], features[:, -1:], logits)

    @cached_property
    def regions(self) -> Regions:
        return Regions(**self.piece("regions"))

    @cached_property
    def first_pass(self) -> Predictions:
        """The predictions without context: the proposer's if it is a detector, or else our own."""
        own = self.detector.first_pass(self.regions.features)
        if self.regions.logits is None:
            return own
        return Predictions(self.regions.logits, tf.zeros_like(own.deltas))

    def observed(self, context: Context) -> Tensors:
        return self.piece(context.name)

    @cached_property
    def advice(self) -> dict[str, Advice]:
        return {context.name: context.advise(self) for context in self.detector.contexts}

    @cached_property
    def predictions(self) -> Predictions:
        return self.predictions_from(self.advice.values())

    def predictions_from(self, advice: Iterable[Advice]) -> Predictions:
        """The first pass plus a linear correction from fc7 and the contexts' features.

        That equals one classifier over the joined features which starts from the first pass.
        """
        advice = list(advice)
        joined = [self.regions.features, *(a.features for a in advice if a.features is not None)]
        correction = self.detector.final(tf.concat(joined, axis=-1))
        moves = 1.0 if self.regions.logits is None else 0.0  # Another detector keeps its boxes.
        offsets = sum(a.logits for a in advice if a.logits is not None)
        return Predictions(
            self.first_pass.logits + correction.logits + offsets,
            self.first_pass.deltas + correction.deltas * moves,
        )

    @cached_property
    def found(self) -> Found:
        proposals = Proposals(self.regions.boxes, self.regions.valid)
        selection, coder = self.detector.selection, self.detector.coder
        return selection.select(proposals, self.predictions, coder, self.image_size)

    def links(self, threshold: tf.Tensor) -> Links:
        for context in self.detector.contexts:
            if context.links_objects:
                return context.link(self, self.found, threshold)
        return Links(tf.zeros_like(self.found.labels) - 1, tf.zeros_like(self.found.scores))


def _tensors(record: Proposals | Regions) -> Tensors:
    return {name: x for name, x in record._asdict().items() if x is not None}

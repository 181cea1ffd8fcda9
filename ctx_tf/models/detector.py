"""The detector: its parts, and its outputs for a batch of canvases. B images, D detections."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf

from ctx_tf.data.canvas import CANVAS_MULTIPLE, Canvases
from ctx_tf.errors import UserError
from ctx_tf.layers import RoiPool
from ctx_tf.layers.base import Configured, Part, configurable
from ctx_tf.models.contexts.base import Context
from ctx_tf.models.heads.box_head import BoxCoder, BoxHead, Classifier
from ctx_tf.models.heads.selection import Selection
from ctx_tf.models.proposals.base import Proposer, nothing_given
from ctx_tf.models.scene import Scene
from ctx_tf.models.trunks.resnet import Trunk
from ctx_tf.ops import boxes as box_ops

DEFAULT_THRESHOLD = 0.5

SomeContext = TypeVar("SomeContext", bound=Context)


class Outputs(NamedTuple):
    """Detections in falling order of score. Padding is zero, and -1 in `owners`."""

    boxes: tf.Tensor
    """[B, D, 4] in the pixels of the original images."""
    scores: tf.Tensor
    labels: tf.Tensor
    """[B, D] class indices from 0."""
    owners: tf.Tensor
    """[B, D] index of the detection that wears or holds each one, or -1."""
    owner_scores: tf.Tensor
    count: tf.Tensor
    """[B] the number of real detections."""


class Piece(NamedTuple):
    """A step of the pass whose result can be cached while its parts are frozen."""

    inputs: tuple[str, ...]
    parts: tuple[str, ...]


@configurable
class Detector(Configured, keras.Model):
    """Faster R-CNN with any set of contexts.

    Args:
        classes: The class names. Training takes them from the data.
        person: The class that owns add-ons, if there is one.
        add_ons: The classes that it can own.
        canvases: The (height, width) shapes that images are fitted to.
    """

    def __init__(
        self,
        classes: Sequence[str],
        trunk: Trunk,
        neck: keras.Layer | None,
        proposer: Proposer,
        head: BoxHead,
        coder: BoxCoder,
        selection: Selection,
        contexts: Sequence[Context] = (),
        person: str | None = None,
        add_ons: Sequence[str] = (),
        canvases: Sequence[Sequence[int]] = Canvases().shapes,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "detector", **kwargs}, autocast=False)
        self.classes, self.person, self.add_ons = tuple(classes), person, tuple(add_ons)
        self.canvases = Canvases(canvases).shapes  # type: ignore[arg-type]
        self.trunk, self.neck, self.proposer, self.head = trunk, neck, proposer, head
        self.coder, self.selection, self.contexts = coder, selection, list(contexts)
        if len({context.name for context in contexts}) < len(contexts):
            raise UserError("Detector.contexts lists the same kind of context twice.")
        self.pool = RoiPool(trunk.strides, head.pool_size)
        self.first_pass = Classifier(len(classes), coder.per_class, 0.01, name="first_pass")
        self.final = Classifier(len(classes), coder.per_class, name="final")
        for part in proposer, *contexts:
            part.attach(self)

    def build(self, *shapes: Any) -> None:
        """The parts make their weights when they are first called."""

    def make_weights(self) -> None:
        """Runs one small pass, which has every part make its weights."""
        side = 2 * CANVAS_MULTIPLE
        size = tf.constant([[side, side]])
        given = nothing_given(self.proposer.count) if self.takes_boxes else None
        self(tf.zeros([1, side, side, 3], tf.uint8), size, size, given=given)

    def load_pretrained(self) -> None:
        for part in self.parts().values():
            if isinstance(part, Part):
                part.load_pretrained()

    def call(
        self,
        images: tf.Tensor,
        image_size: tf.Tensor,
        original_size: tf.Tensor,
        threshold: tf.Tensor | float = DEFAULT_THRESHOLD,
        given: Mapping[str, tf.Tensor] | None = None,
    ) -> Outputs:
        """Detects objects on uint8 canvases [B, H, W, 3].

        Args:
            image_size: [B, 2] the (height, width) of each image on its canvas.
            original_size: [B, 2] the same before resizing.
            threshold: The least score of a person who may be given an object.
            given: The boxes of a `FileProposer`.
        """
        scene = Scene(self, {"image": images, "image_size": image_size, "given": given})
        return self.outputs_of(scene, original_size, threshold)

    def outputs_of(
        self, scene: Scene, original_size: tf.Tensor, threshold: tf.Tensor | float
    ) -> Outputs:
        found, links = scene.found, scene.links(threshold)
        boxes = box_ops.rescale(found.boxes, scene.image_size, original_size)
        count = tf.reduce_sum(tf.cast(found.valid, tf.int32), axis=1)
        return Outputs(boxes, found.scores, found.labels, links.owners, links.scores, count)

    @property
    def takes_boxes(self) -> bool:
        """Whether each image must come with its proposals."""
        return "given" in self.proposer.reads

    @property
    def links_objects(self) -> bool:
        return any(context.links_objects for context in self.contexts)

    def context(self, kind: type[SomeContext]) -> SomeContext:
        return next(context for context in self.contexts if isinstance(context, kind))

    def region_reads(self) -> tuple[str, ...]:
        """The pieces that the regions are computed from."""
        return ("features", "proposals") if self.proposer.reads else ("features",)

    def detection_reads(self) -> list[str]:
        """The pieces that the final detections are computed from."""
        return ["regions", *(context.name for context in self.contexts if context.observes)]

    def parts(self) -> Mapping[str, keras.Layer]:
        """Every layer that has weights, under the name by which stages train it."""
        own = (self.trunk, self.neck, self.proposer, self.head, self.first_pass, self.final)
        parts = {part.name: part for part in own if part is not None}
        for context in self.contexts:
            parts |= context.parts()
        return parts

    def pieces(self) -> Mapping[str, Piece]:
        """The steps that `Scene.piece` computes, each after those that it reads."""
        pieces = {"features": Piece(("image",), ("trunk",))}
        if self.proposer.reads:
            pieces["proposals"] = Piece(self.proposer.reads, ("proposer",))
        pieces["regions"] = Piece(self.region_reads(), ("neck", "proposer", "head"))
        for context in self.contexts:
            if context.observes:
                pieces[context.name] = Piece(context.observes, ("first_pass", *context.observers))
        return pieces

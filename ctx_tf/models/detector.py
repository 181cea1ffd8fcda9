"""The detector: its parts, and the forward pass through them. B images."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from ctx_tf.data.canvas import CANVAS_MULTIPLE, Canvases
from ctx_tf.data.inputs import image_inputs_in_graph
from ctx_tf.errors import UserError
from ctx_tf.layers import RoiPool
from ctx_tf.layers.base import Configured, Part, label, per_class
from ctx_tf.models.contexts.base import Context
from ctx_tf.models.forward_pass import BASE_PARTS, BaseDetector, ForwardPass
from ctx_tf.models.heads.box_head import BoxCoder, Classifier, Head
from ctx_tf.models.heads.selection import Selection
from ctx_tf.models.proposals.base import Proposer
from ctx_tf.models.trunks.base import Trunk
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.matching import Truth
from ctx_tf.ops.tensors import shape_list
from ctx_tf.settings import Count, Share, configurable
from ctx_tf.structures.tensors import ContextOutput, HeadOutputs, PaddedDetections, Regions


@configurable
class Detector(Configured, keras.Model):
    """Faster R-CNN with any set of contexts, as a Keras model.

    Args:
        classes: The class names. Training takes these, the next three and `threshold` from the
            data.
        person: The class that owns add-ons, if there is one.
        add_ons: The classes that it can own.
        absence_classes: Pairs of an item and the add-on that marks its absence.
        canvases: The (height, width) shapes that images are fitted to.
        threshold: The operating score threshold.
        refit: The final classifier reads each box's fc7 again, beside the contexts' features. On
            few images, that undoes some of what augmentation taught the first pass.
    """

    def __init__(
        self,
        classes: Sequence[str],
        trunk: Trunk,
        neck: keras.Layer | None,
        proposer: Proposer,
        head: Head,
        coder: BoxCoder,
        selection: Selection,
        contexts: Sequence[Context] = (),
        person: str | None = None,
        add_ons: Sequence[str] = (),
        canvases: Sequence[Sequence[Count]] = Canvases().shapes,
        absence_classes: Sequence[Sequence[str]] = (),
        threshold: Share = 0.5,
        refit: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "detector", **kwargs}, autocast=False)
        if len({context.name for context in contexts}) < len(contexts):
            raise UserError("Detector.contexts lists the same kind of context twice.")
        self.classes, self.threshold, self.refit = tuple(classes), threshold, refit
        self.canvases = Canvases(canvases).shapes  # type: ignore[arg-type]
        self.trunk, self.neck, self.proposer, self.head = trunk, neck, proposer, head
        self.coder, self.selection, self.contexts = coder, selection, list(contexts)
        self.pool = RoiPool(trunk.strides, head.pool_size)
        self.first_pass = Classifier(classes, coder.per_class, 0.01, name="first_pass")
        self.final = Classifier(classes, coder.per_class, name="final")
        self.base = BaseDetector(
            *(tuple(classes), person, tuple(add_ons), dict(absence_classes)),  # type: ignore[arg-type]
            *(Canvases(canvases).shapes, proposer.count, trunk, self.pool, head, coder),  # type: ignore[arg-type]
        )
        for part in proposer, *contexts:
            part.attach(self.base)
        self.supports_jit = False  # XLA cannot resize with antialiasing, as `call` may.

    def forward(self, inputs: Mapping[str, Any], true_boxes: bool = False) -> ForwardPass:
        """States the pass. `ForwardPass` lists the inputs, and runs each step when it is read.

        Args:
            true_boxes: Score the boxes of the input "truth" besides the proposals.
        """
        x = ForwardPass(self.base, inputs)
        x.step("features", lambda: self.trunk(x.image), ["trunk"], cached=True)
        x.step("last_features", lambda: x.features[-1], cached=True)
        x.step("pyramid", lambda: self.neck(x.features) if self.neck else x.features, ["neck"])
        x.step("proposals", lambda: self.proposer.propose(x), ["proposer"], self.proposer.cached)
        x.step("regions", lambda: self._regions(x, true_boxes), ["head"], cached=True)
        x.step("first_pass", lambda: self._first_pass(x.regions), ["first_pass"])
        for context in self.contexts:
            context.state_steps(x)
        x.step("context_outputs", lambda: {context.name: context(x) for context in self.contexts})
        x.step("head_outputs", lambda: self.correct(x, x.context_outputs))
        x.step("selected", lambda: self._select(x))
        x.step("refined", lambda: self._by_each_context("refine", x, x.selected))
        x.step("linked", lambda: self._by_each_context("link", x, x.refined))
        x.step("judged", lambda: self._by_each_context("judge", x, x.linked))
        x.step("detections", lambda: self._in_original_pixels(x))
        x.step("original_size", lambda: x.image_size)
        x.step("threshold", lambda: tf.fill(tf.shape(x.image_size)[:1], float(self.threshold)))
        return x

    def call(self, inputs: Any, training: bool = False) -> PaddedDetections:
        """Detects objects in images [B, H, W, 3] of any size, with RGB values from 0 to 255.

        Args:
            inputs: The images, or a dict of `ForwardPass`'s inputs.
            training: Switches dropout on.
        """
        if not isinstance(inputs, Mapping):
            images = tf.saturate_cast(inputs, tf.uint8)
            inputs = image_inputs_in_graph(images, Canvases(self.canvases))
        if training:
            seeds = tf.random.uniform(shape_list(inputs["image_size"]), 0, 2**28, tf.int32)
            inputs = {"seeds": seeds, **inputs}
        return self.forward(inputs).detections

    def _regions(self, x: ForwardPass, true_boxes: bool) -> Regions:
        boxes, valid, logits = x.proposals
        proposed = valid
        if true_boxes:
            if logits is not None:
                raise UserError("True boxes cannot be added to another detector's scored boxes.")
            boxes = tf.concat([boxes, x.truth.boxes], axis=1)
            proposed = tf.concat([valid, tf.zeros_like(x.truth.valid)], axis=1)
            valid = tf.concat([valid, x.truth.valid], axis=1)
        features = x.box_features(tf.concat([boxes, box_ops.whole(x.image_size)], axis=1))
        return Regions(boxes, valid, proposed, features[:, :-1], features[:, -1:], logits)

    def _first_pass(self, regions: Regions) -> HeadOutputs:
        """The proposer's scores if it is a detector, or else our own."""
        own = self.first_pass(regions.features)
        if regions.logits is None:
            return own
        return HeadOutputs(regions.logits, tf.zeros_like(own.deltas))

    def correct(self, x: ForwardPass, contexts: Mapping[str, ContextOutput]) -> HeadOutputs:
        """The first pass plus a linear correction from the contexts' features, and fc7 to `refit`.

        That equals one classifier over the joined features which starts from the first pass.
        """
        joined = [c.features for c in contexts.values() if c.features is not None]
        own = x.regions.features if self.refit else tf.zeros_like(x.regions.features)
        correction = self.final(tf.concat([own, *joined], axis=-1))
        moves = 1.0 if x.regions.logits is None else 0.0  # Another detector keeps its boxes.
        offsets = sum(c.logits for c in contexts.values() if c.logits is not None)
        return HeadOutputs(
            x.first_pass.logits + correction.logits + offsets,
            x.first_pass.deltas + correction.deltas * moves,
        )

    def _select(self, x: ForwardPass) -> PaddedDetections:
        return self.selection.select(x.regions, x.head_outputs, self.coder, x.image_size)

    def _by_each_context(
        self, method: str, x: ForwardPass, detections: PaddedDetections
    ) -> PaddedDetections:
        for context in self.contexts:
            detections = getattr(context, method)(x, detections)
        return detections

    @staticmethod
    def _in_original_pixels(x: ForwardPass) -> PaddedDetections:
        boxes = box_ops.rescale(x.judged.boxes, x.image_size, x.original_size)
        return x.judged._replace(boxes=boxes)

    def build(self, *shapes: Any) -> None:
        """Runs one small pass, which has every part make its weights."""
        with tf.init_scope():
            x = self.forward(self.sample_inputs())
            _ = x.first_pass, x.detections
        joined = per_class([None], x.regions.features.shape[-1])
        for context in self.contexts:
            if (features := x.context_outputs[context.name].features) is not None:
                labels = context.feature_labels(features.shape[-1])
                joined += [(name, (context.name, role)) for name, role in labels]
        for layer in self.final.scores, self.final.boxes:
            label(layer, inputs=joined)

    def get_build_config(self) -> dict[str, Any]:
        return {"input_shape": None}

    def build_from_config(self, config: Mapping[str, Any]) -> None:
        self.build()

    def sample_inputs(self) -> dict[str, Any]:
        """One small image of noise, with two boxes wherever an input has any."""
        side, count = 2 * CANVAS_MULTIPLE, self.proposer.count if self.takes_boxes else 2
        noise = tf.random.stateless_uniform([1, side, side, 3], [0, 0], 0, 256, tf.int32)
        boxes = tf.constant([[[6.0, 12, 38, 58], [14, 13, 26, 22]]])
        boxes, valid = tf.tile(boxes, [1, count, 1])[:, :count], tf.range(count)[None] < 2
        labels, scores = tf.zeros([1, count], tf.int32), tf.fill([1, count], 0.9)
        truth = Truth(boxes, labels, valid, valid & False, labels - 1, valid & False)
        return {
            "image": tf.cast(noise, tf.uint8),
            "image_size": tf.constant([[side, side]]),
            "original_size": tf.constant([[side, side]]),
            "external_boxes": {"boxes": boxes, "valid": valid, "labels": labels, "scores": scores},
            "truth": tf.nest.map_structure(lambda x: x[:, :2], truth),
        }

    def fit(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UserError('A Detector learns in stages, so train it with ctx_tf.train("DATASET").')

    def parts(self) -> Mapping[str, keras.Layer]:
        """Every layer that has weights, under the name by which stages train it."""
        own = {name: getattr(self, name) for name in (*BASE_PARTS, "final")}
        parts = {name: part for name, part in own.items() if part is not None}
        for context in self.contexts:
            parts |= context.parts()
        return parts

    def load_pretrained(self) -> None:
        for part in self.parts().values():
            if isinstance(part, Part):
                part.load_pretrained()

    def context[SomeContext: Context](self, kind: type[SomeContext]) -> SomeContext:
        return next(context for context in self.contexts if isinstance(context, kind))

    @property
    def takes_boxes(self) -> bool:
        """Whether each image must come with its proposals."""
        return self.proposer.takes_boxes

    @property
    def items(self) -> tuple[str, ...]:
        """The add-ons on which each person gets a verdict."""
        return tuple(item for context in self.contexts for item in context.items)

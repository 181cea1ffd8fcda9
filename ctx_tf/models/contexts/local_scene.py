"""Local Scene Context (section 5). B images, N regions, T context regions."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.layers import NoisyOr, RelationContext
from ctx_tf.layers.base import configurable, output_layer
from ctx_tf.layers.noisy_or import Presence
from ctx_tf.models.contexts.base import Advice, Context, Tensors
from ctx_tf.models.contexts.own_network import OwnNetwork
from ctx_tf.models.contexts.peers import Peers
from ctx_tf.models.contexts.scene_prior import ScenePrior
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.nms import nms
from ctx_tf.ops.tensors import batch_gather, masked_top_k

if TYPE_CHECKING:
    from ctx_tf.models.detector import Detector
    from ctx_tf.models.scene import Scene

configurable(RelationContext)

_NMS_CANDIDATES_A_REGION = 20


class ContextRegions(NamedTuple):
    boxes: tf.Tensor
    features: tf.Tensor
    valid: tf.Tensor


@configurable
class LocalSceneContext(Context):
    """Scores each box by its relations to a few telling regions. The defaults are the paper's.

    Args:
        regions: T, besides the whole image. 0 gives the global context baseline.
        nms_iou: Keep the context regions apart by NMS at this IoU. None takes the plain top T.
        scores_only: Act on the class scores alone, and leave the box regressor out of it.
        network: MIL's own network. None shares the detector's fc7.
        prior, peers: Two further terms on the class scores, which the paper lacks.
    """

    def __init__(
        self,
        relations: RelationContext,
        regions: int = 15,
        nms_iou: float | None = None,
        scores_only: bool = False,
        network: OwnNetwork | None = None,
        prior: ScenePrior | None = None,
        peers: Peers | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "local_scene", **kwargs})
        self.relations, self.regions = relations, regions
        self.nms_iou, self.scores_only, self.network = nms_iou, scores_only, network
        self.prior, self.peers = prior, peers
        self.has_network = bool(regions) and network is not None
        if self.has_network:
            self.observes, self.observers = ("image", "regions"), ("mil", "mil_network")
        if prior is not None:
            self.observes, self.observers = (*self.observes, "features"), (*self.observers, "prior")

    def attach(self, detector: "Detector") -> None:
        classes = len(detector.classes)
        self.mil = NoisyOr(classes, detector.proposer.count, name="mil") if self.regions else None
        self.scores = output_layer(1 + classes, "scene_scores") if self.scores_only else None
        if self.prior is not None:
            self.prior.attach(detector)
        if self.peers is not None:
            self.peers.attach()

    def parts(self) -> dict[str, keras.Layer]:
        network = self.network if self.has_network else None
        layers = self.mil, network, self.relations, self.scores, self.prior, self.peers
        return {layer.name: layer for layer in layers if layer is not None}

    def begin_stage(self, detector: "Detector", learns: Collection[str]) -> None:
        if self.network is not None and self.has_network and "mil_network" in learns:
            self.network.copy(detector)

    def observe(self, scene: "Scene") -> Tensors:
        seen = Tensors()
        if self.mil is not None and self.network is not None:
            regions = scene.regions
            features = self.network.describe(scene.inputs["image"], regions.boxes, scene.seeds)
            seen |= self.mil(features, regions.proposed)._asdict()
        if self.prior is not None:
            seen["prior"] = self.prior.presence(scene).log_present
        return seen

    def presence(self, scene: "Scene") -> Presence:
        if self.has_network:
            return Presence(*(scene.observed(self)[name] for name in Presence._fields))
        assert self.mil is not None
        return self.mil(scene.regions.features, scene.regions.proposed)

    def context_regions(self, scene: "Scene") -> ContextRegions:
        """The whole image, then the proposals that most surely show some class (section 5.1)."""
        regions, whole = scene.regions, box_ops.whole(scene.image_size)
        image = ContextRegions(whole, regions.image_features, tf.ones_like(whole[..., 0], tf.bool))
        if not self.regions:
            return image
        sureness = tf.stop_gradient(tf.reduce_max(self.presence(scene).region_logits, axis=-1))
        if self.nms_iou is None:
            top, real = masked_top_k(sureness, regions.proposed, self.regions)
        else:
            top, real = masked_top_k(
                sureness, regions.proposed, self.regions * _NMS_CANDIDATES_A_REGION
            )
            candidates = batch_gather(regions.boxes, top), batch_gather(sureness, top), real
            kept, real = nms(*candidates, self.nms_iou, self.regions)
            top = batch_gather(top, kept)
        chosen = batch_gather(regions.boxes, top), batch_gather(regions.features, top), real
        return ContextRegions(*(tf.concat(pair, 1) for pair in zip(image, chosen, strict=True)))

    def advise(self, scene: "Scene") -> Advice:
        return self.advise_from(scene, self.context_regions(scene))

    def advise_from(self, scene: "Scene", context: ContextRegions) -> Advice:
        features = self.relations(scene.regions.boxes, *context)
        named = {"boxes": context.boxes, "valid": context.valid}
        offsets = [] if self.scores is None else [self.scores(features)]
        if self.prior is not None:
            offsets.append(self.prior.offsets(scene.observed(self)["prior"]))
        if self.peers is not None:
            offsets.append(self.peers.offsets(scene))
        logits = sum(offsets) if offsets else None
        return Advice(None if self.scores_only else features, logits, named)

"""Local Scene Context (section 5). B images, N regions, T context regions."""

from collections.abc import Collection
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ctx_tf.layers import NoisyOr, RelationContext
from ctx_tf.layers.base import label, output_layer, per_class
from ctx_tf.layers.noisy_or import Presence
from ctx_tf.models.contexts.base import Context
from ctx_tf.models.contexts.own_network import OwnNetwork
from ctx_tf.models.contexts.peers import Peers
from ctx_tf.models.contexts.scene_prior import ScenePrior
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.nms import nms
from ctx_tf.ops.tensors import batch_gather, masked_top_k
from ctx_tf.settings import Natural, Share, configurable
from ctx_tf.structures.tensors import (
    ContextOutput,
    Tensors,
)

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

    default_name = "local_scene"
    part_names = ("mil", "mil_network", "prior", "relations", "scene_scores", "peers")

    def __init__(
        self,
        relations: RelationContext,
        regions: Natural = 15,
        nms_iou: Share | None = None,
        scores_only: bool = False,
        network: OwnNetwork | None = None,
        prior: ScenePrior | None = None,
        peers: Peers | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.relations, self.regions = relations, regions
        self.nms_iou, self.scores_only, self.network = nms_iou, scores_only, network
        self.prior, self.peers = prior, peers
        self.has_network = bool(regions) and network is not None

    def attach(self, base: BaseDetector) -> None:
        self.mil = self.scores = None
        if self.regions:
            self.mil = NoisyOr(len(base.classes), base.proposals, name="mil")
            label(self.mil.classifier, outputs=per_class(base.classes))
        if self.scores_only:
            self.scores = output_layer(per_class([None, *base.classes]), "scene_scores")
        if self.prior is not None:
            self.prior.attach(base)
        if self.peers is not None:
            self.peers.attach()

    def extractor_parts(self) -> Collection[str]:
        return ("prior", "mil", "mil_network") if self.has_network else ("prior",)

    def parts(self) -> dict[str, keras.Layer]:
        network = self.network if self.has_network else None
        layers = self.mil, network, self.relations, self.scores, self.prior, self.peers
        return {layer.name: layer for layer in layers if layer is not None}

    def begin_stage(self, base: BaseDetector, learns: Collection[str]) -> None:
        if self.network is not None and self.has_network and "mil_network" in learns:
            self.network.copy(base)

    def extract_features(self, forward: ForwardPass) -> Tensors:
        extracted = Tensors()
        if self.mil is not None and self.network is not None:
            regions = forward.regions
            features = self.network.box_features(forward.image, regions.boxes, forward.seeds)
            extracted |= self.mil(features, regions.proposed)._asdict()
        if self.prior is not None:
            extracted["prior"] = self.prior.presence(forward).log_present
        return extracted

    def presence(self, forward: ForwardPass) -> Presence:
        if self.has_network:
            return Presence(*(forward[self.name][name] for name in Presence._fields))
        assert self.mil is not None
        return self.mil(forward.regions.features, forward.regions.proposed)

    def context_regions(self, forward: ForwardPass) -> ContextRegions:
        """The whole image, then the proposals that most surely show some class (section 5.1)."""
        regions, whole = forward.regions, box_ops.whole(forward.image_size)
        image = ContextRegions(whole, regions.image_features, tf.ones_like(whole[..., 0], tf.bool))
        if not self.regions:
            return image
        sureness = tf.stop_gradient(tf.reduce_max(self.presence(forward).region_logits, axis=-1))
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

    def call(self, forward: ForwardPass) -> ContextOutput:
        return self.from_regions(forward, self.context_regions(forward))

    def from_regions(self, forward: ForwardPass, context: ContextRegions) -> ContextOutput:
        features = self.relations(forward.regions.boxes, *context)
        regions = {"boxes": context.boxes, "valid": context.valid}
        offsets = [] if self.scores is None else [self.scores(features)]
        if self.prior is not None:
            offsets.append(self.prior.offsets(forward[self.name]["prior"]))
        if self.peers is not None:
            offsets.append(self.peers.offsets(forward))
        logits = sum(offsets) if offsets else None
        return ContextOutput(None if self.scores_only else features, logits, regions)

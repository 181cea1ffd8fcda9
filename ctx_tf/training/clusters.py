"""Fitting the relation clusters of section 5.2 to pairs from the training images."""

import warnings
from typing import Any

import numpy as np
import scipy.cluster.vq
import tensorflow as tf

from ctx_tf.models.detector import Detector
from ctx_tf.models.local_scene import LocalSceneContext
from ctx_tf.models.scene import Scene
from ctx_tf.ops import relations
from ctx_tf.training.feed import Feed
from ctx_tf.training.frozen import FrozenPieces

IMAGES = 200
_PAIRS = 50_000


def fit_clusters(detector: Detector, feed: Feed, pieces: FrozenPieces, seed: int) -> None:
    """Sets the centres by k-means on the layouts of (proposal, context region) pairs."""
    context = detector.context(LocalSceneContext)

    def pairs(batch: dict[str, Any]) -> tuple[tf.Tensor, tf.Tensor]:
        scene = Scene(detector, batch)
        regions = context.context_regions(scene)
        valid = scene.regions.proposed[:, :, None] & regions.valid[:, None]
        return relations.layout(scene.regions.boxes, regions.boxes), valid

    layouts = np.concatenate([all_[valid] for all_, valid in feed.map(pieces, pairs, "Clustering")])
    if not len(layouts):
        return
    random = np.random.default_rng(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A cluster that ends up empty does no harm.
        centres, _ = scipy.cluster.vq.kmeans2(
            random.choice(layouts, _PAIRS),
            context.relations.clusters,
            20,
            minit="points",
            rng=random,
        )
    context.relations.centres.assign(centres)

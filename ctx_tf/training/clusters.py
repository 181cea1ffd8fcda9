"""Fitting the relation clusters of section 5.2 to pairs of boxes from the training images."""

import warnings
from collections.abc import Sequence

import numpy as np
import scipy.cluster.vq
from numpy.typing import NDArray

from ctx_tf.data.dataset import Example
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops import relations

_PAIRS = 30_000
_JITTER = (0.15, 0.15, 0.3, 0.3)
"""The spread of the deltas that make a true box stand in for a proposal."""


def fit_clusters(examples: Sequence[Example], clusters: int, flip: bool, seed: int) -> NDArray:
    """k-means centres [clusters, 4] of the layouts of (object, object or whole image) pairs.

    The pairs are jittered true boxes and not proposals, since k-means would magnify any rounding
    in the weights, and a run would then depend on its number of replicas.
    """
    random = np.random.default_rng(seed)
    images = [np.vstack([e.boxes, [0, 0, e.width, e.height]]) for e in examples if len(e.boxes)]
    counts = np.array([len(boxes) for boxes in images])
    image = random.choice(len(images), _PAIRS, p=(counts - 1) / (counts - 1).sum())
    first, boxes = (np.cumsum(counts) - counts)[image], np.vstack(images).astype(np.float32)
    objects = boxes[first + random.integers(counts[image] - 1)]
    regions = boxes[first + random.integers(counts[image])]
    jitter = random.normal(0, _JITTER, objects.shape).astype(np.float32)
    layouts = relations.layout(box_ops.decode(jitter, objects)[:, None], regions[:, None])
    layouts = layouts.numpy().reshape(-1, 4)
    if flip:
        layouts[::2, 0] *= -1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A cluster that ends up empty does no harm.
        return scipy.cluster.vq.kmeans2(layouts, clusters, 20, minit="points", rng=random)[0]

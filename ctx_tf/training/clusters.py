"""The pairs of boxes from which the relation clusters of section 5.2 are fitted."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Example
from ctx_tf.ops import boxes as box_ops

_PAIRS = 30_000
_JITTER = (0.15, 0.15, 0.3, 0.3)
"""The spread of the deltas that make a true box stand in for a proposal."""


def sample_pairs(examples: Sequence[Example], flip: bool, seed: int) -> tuple[NDArray, NDArray]:
    """Objects [N, 1, 4], and for each an object of its image or that whole image.

    They are jittered true boxes and not proposals, since k-means would magnify any rounding in the
    weights, and a run would then depend on its number of replicas.
    """
    random = np.random.default_rng(seed)
    images = [np.vstack([e.boxes, [0, 0, e.width, e.height]]) for e in examples if len(e.boxes)]
    counts = np.array([len(boxes) for boxes in images])
    image = random.choice(len(images), _PAIRS, p=(counts - 1) / (counts - 1).sum())
    first, boxes = (np.cumsum(counts) - counts)[image], np.vstack(images).astype(np.float32)
    objects = boxes[first + random.integers(counts[image] - 1)]
    regions = boxes[first + random.integers(counts[image])]
    jitter = random.normal(0, _JITTER, objects.shape).astype(np.float32)
    pairs = np.stack([box_ops.decode(jitter, objects), regions])[:, :, None]
    if flip:
        pairs[:, ::2] = pairs[:, ::2][..., [2, 1, 0, 3]] * [-1, 1, -1, 1]
    return pairs[0], pairs[1]

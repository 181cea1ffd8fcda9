"""The score above which a detection is shown and reported."""

import logging
from collections.abc import Sequence

import numpy as np

from ctx_tf.data.dataset import Category, Example
from ctx_tf.evaluation.coco import Matches, match
from ctx_tf.structures.detections import Detections

logger = logging.getLogger(__name__)

DEFAULT_THRESHOLD = 0.5
_LEAST_IMAGES, _LEAST_OBJECTS = 3, 20


def too_few_to_calibrate(examples: Sequence[Example]) -> bool:
    """Whether a threshold from these images would rest on a handful of scores."""
    counts = [np.count_nonzero(~example.crowd) for example in examples]
    return bool(np.count_nonzero(counts) < _LEAST_IMAGES or sum(counts) < _LEAST_OBJECTS)


def operating_threshold(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    images: str = "calibration",
) -> float:
    """`choose_threshold`, with a log line on how it was set. `images` says which these are."""
    value, how = choose_threshold(match(categories, examples, detections))
    logger.info("Threshold %.3g, from %d %s image(s): %s.", value, len(examples), images, how)
    return value


def choose_threshold(matches: Matches) -> tuple[float, str]:
    """The threshold with the best F1 over all classes at the first overlap, and how it was set.

    It lies halfway between the last score kept and the first one dropped.
    """
    counted, objects = ~matches.ignored[0], int(matches.objects.sum())
    scores, right = matches.score[counted], matches.right[0, counted]
    if not len(scores):
        return DEFAULT_THRESHOLD, "the default, since nothing was detected"
    if not right.any():
        last = min(objects, len(scores))
        value = np.r_[max(1, scores[0]), scores][last : last + 2].mean()
        return float(value), "no detection is right, so it keeps as many as there are objects"
    f1 = 2 * np.cumsum(right) / (np.arange(1, len(right) + 1) + objects)
    f1[:-1][scores[:-1] == scores[1:]] = 0  # No threshold parts equal scores.
    last = int(np.argmax(f1))
    return float(scores[last : last + 2].mean()), "the best F1"

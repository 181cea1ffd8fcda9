"""The score above which a detection is shown and reported."""

from collections.abc import Sequence

import numpy as np

from ctx_tf.data.dataset import Category, Example
from ctx_tf.evaluation.coco import Matches, match
from ctx_tf.structures.detections import Detections

DEFAULT_THRESHOLD = 0.5


def operating_threshold(
    categories: Sequence[Category], examples: Sequence[Example], detections: Sequence[Detections]
) -> float:
    """The threshold with the best F1 at IoU 0.5 over all classes; 0.5 if no detection is right.

    It lies halfway between the last score kept and the first one dropped.
    """
    return best_f1_threshold(match(categories, examples, detections))


def best_f1_threshold(matches: Matches) -> float:
    """`operating_threshold` from matches whose first overlap threshold is 0.5."""
    counted = ~matches.ignored[0]
    scores, right = matches.score[counted], matches.right[0, counted]
    if not right.any():
        return DEFAULT_THRESHOLD
    f1 = 2 * np.cumsum(right) / (np.arange(1, len(right) + 1) + matches.objects.sum())
    f1[:-1][scores[:-1] == scores[1:]] = 0  # No threshold parts equal scores.
    last = int(np.argmax(f1))
    return float(scores[last : last + 2].mean())

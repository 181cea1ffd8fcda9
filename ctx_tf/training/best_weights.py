"""Going back to a stage's best weights, where its later steps made the scores worse."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from numpy.typing import NDArray
from scipy import stats

from ctx_tf.data.dataset import Category, Example
from ctx_tf.evaluation.coco import IOUS, match
from ctx_tf.evaluation.precision import weighted_average_precision
from ctx_tf.evaluation.statistics import CONFIDENCE, difference, mean_defined, resample
from ctx_tf.models import storage
from ctx_tf.structures.detections import Detections

logger = logging.getLogger(__name__)

_SPREAD = 0.05
"""The least standard deviation that a gain in AP is taken to have from image to image."""
_RESAMPLES = 200


class BestWeights:
    """Remembers the weights with the highest AP on some held-out images.

    Args:
        detect: Gives the detections on `examples` with the weights as they are.

    Attributes:
        state: What a checkpoint must hold of it.
    """

    def __init__(
        self,
        weights: Mapping[str, keras.Variable],
        categories: Sequence[Category],
        examples: Sequence[Example],
        detect: Callable[[], Sequence[Detections]],
    ) -> None:
        self._weights, self._categories, self._examples = weights, categories, examples
        self._detect, self._draws = detect, resample(len(examples), _RESAMPLES)
        self._best = {name: _variable(w.numpy()) for name, w in weights.items()}
        self._scores, self._step = _variable(-np.ones(len(self._draws))), _variable(0)
        self.state = {f"best/{name}": copy for name, copy in self._best.items()}
        self.state |= {"best_scores": self._scores, "best_step": self._step}

    def check(self, step: int, is_last: bool) -> tuple[float, float]:
        """The AP50 and AP now. After the last step, clearly better weights come back."""
        matches = match(self._categories, self._examples, self._detect(), IOUS)
        by_overlap = mean_defined(weighted_average_precision(matches, self._draws))
        scores = by_overlap.mean(axis=1)
        gain = difference(scores, self._scores.numpy())
        if (lead := gain.value or 0.0) <= 0:
            storage.assign(self._best, storage.arrays_of(self._weights))
            self._scores.assign(scores)
            self._step.assign(step)
        elif is_last and gain.is_clear and lead > _least_gain(len(self._examples)):
            storage.assign(self._weights, storage.arrays_of(self._best))
            logger.info("Going back to step %d: its AP was %.3f higher.", self._step.numpy(), lead)
        return float(by_overlap[0, 0]), float(scores[0])


def _least_gain(images: int) -> float:
    """Half of Student's interval, since a bootstrap of a few images is too sure of itself."""
    if images == 1:
        return math.inf
    return stats.t.interval(CONFIDENCE, images - 1, scale=_SPREAD / math.sqrt(images))[1]


def _variable(value: NDArray | int) -> keras.Variable:
    return keras.Variable(np.asarray(value, np.float32), dtype="float32", trainable=False)

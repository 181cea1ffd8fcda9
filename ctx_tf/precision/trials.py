"""Whether a model keeps its accuracy in a lower precision."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.cbook
import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Example
from ctx_tf.errors import UserError
from ctx_tf.evaluation.coco import Matches, match, overlaps
from ctx_tf.evaluation.outputs import IMAGE_PATHS
from ctx_tf.evaluation.precision import weighted_average_precision
from ctx_tf.evaluation.statistics import Statistic, paired_bootstrap
from ctx_tf.inference.padded import unpad
from ctx_tf.inference.predictor import Predictor
from ctx_tf.structures.detections import Detections

Trial = dict[str, Any]
"""Has "kept", and the figures behind it."""

ALLOWED_LOSS, LARGEST_LOSS = 0.005, 0.03
"""Of AP50. A loss between the two passes only where chance may explain all above the first."""
LEAST_AGREEMENT = 0.85
_MOST_LABELLED, _MOST_UNLABELLED = 200, 16
_SAME_OBJECT_IOU = 0.5


def on_labels(
    model: Predictor, examples: Sequence[Example], reference: Sequence[Detections]
) -> Trial:
    """Compares its AP50 with that of the `reference` detections."""
    examples, reference = examples[:_MOST_LABELLED], reference[:_MOST_LABELLED]
    own = [unpad(x["detections"], model.categories) for x in model.detect(examples, "Checking")]
    sides = (ap50_by_objects(match(model.categories, examples, x)) for x in (own, reference))
    lost = paired_bootstrap(next(sides), next(sides), len(examples))
    return {
        "kept": is_small(lost.value, lost.interval),
        "images": len(examples),
        "AP50_lost": lost.value,
        "interval": lost.interval,
    }


def ap50_by_objects(matches: Matches) -> Statistic:
    """Classes count by their objects. In a plain mean, one object of a rare class would decide."""

    def statistic(weights: NDArray[np.float32]) -> NDArray[np.float64]:
        objects = weights @ matches.objects
        total = np.nansum(weighted_average_precision(matches, weights)[:, 0] * objects, axis=1)
        return total / np.where(objects.any(axis=1), objects.sum(axis=1), np.nan)

    return statistic


def is_small(loss: float | None, interval: tuple[float, float] | None) -> bool:
    """Without objects to find there is no loss to go by, which counts against the model."""
    if loss is None or interval is None:
        return False
    return loss <= ALLOWED_LOSS or (loss <= LARGEST_LOSS and interval[0] <= ALLOWED_LOSS)


def without_labels(model: Predictor, reference: Predictor, folder: Path) -> Trial:
    """Compares its detections with those of the `reference`, on what photos are at hand."""
    if model.backend.outline.file_boxes:
        return {"kept": False, "reason": "no boxes from files were at hand to check it on"}
    photos = _photos(folder)
    pairs = zip(model.stream(photos), reference.stream(photos), strict=True)
    readable = [(a, b) for a, b in pairs if not isinstance(a, UserError)]
    value = agreement(readable)  # type: ignore[arg-type]
    return {"kept": value >= LEAST_AGREEMENT, "images": len(readable), "agreement": value}


def agreement(pairs: Sequence[tuple[Detections, Detections]]) -> float:
    """The share of the squared scores that the other side gives the same objects, both ways.

    Squaring leaves little weight to the unsure detections, which any rounding reshuffles.
    """
    shared = total = 0.0
    for own, other in [*pairs, *(pair[::-1] for pair in pairs)]:
        is_same = np.equal.outer(np.array(own.names, str), np.array(other.names, str))
        is_same &= overlaps(own.boxes, other.boxes) >= _SAME_OBJECT_IOU
        best = (is_same * other.scores).max(axis=1, initial=0)
        shared += float(own.scores @ np.minimum(own.scores, best))
        total += float(own.scores @ own.scores)
    return shared / total if total > 0 else 0.0


def _photos(folder: Path) -> list[Any]:
    """Those that training scored, or failing them its sheet of samples. Also a portrait."""
    scored = []
    with contextlib.suppress(OSError, ValueError):
        listed = json.loads((folder / IMAGE_PATHS).read_bytes())[:_MOST_UNLABELLED]
        scored = [path for path in listed if path and Path(path).is_file()]
    portrait = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    return [*(scored or folder.glob("samples.jpg")), portrait]

"""Scores of two early steps: the proposals, and the MIL network. I images, C classes."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Category, Example
from ctx_tf.evaluation.coco import AREAS, IOUS, class_names

_ROUNDING = 1e-6
"""Overlaps come in 32 bits, from resized boxes."""


def proposal_recall(
    examples: Sequence[Example], overlaps: Sequence[NDArray[np.floating]]
) -> dict[str, float | None]:
    """The share of objects that some proposal covers: AR over COCO's ten overlaps, R50 at 0.5.

    Args:
        overlaps: For each image, each object's highest IoU with a proposal. Padding may follow.
    """
    objects = [
        (iou, area)
        for e, own in zip(examples, overlaps, strict=True)
        for iou, area, crowd in zip(own, e.areas, e.crowd, strict=False)
        if not crowd
    ]
    ious, areas = np.reshape(objects, (-1, 2)).T
    scores = {}
    for size, (least, most) in AREAS.items():
        covered = ious[(areas >= least) & (areas <= most), None] + _ROUNDING >= IOUS
        scores[f"R50{size}"], scores[f"AR{size}"] = _mean(covered[:, 0]), _mean(covered)
    return scores


def classification_ap(
    categories: Sequence[Category],
    examples: Sequence[Example],
    scores: NDArray[np.floating],
    scored: Sequence[Category],
    add_ons: Collection[str],
) -> dict[str, Any]:
    """AP at telling which images show each class, crowds included (section 5.1).

    Args:
        scores: [I, len(scored)] in any scale that rises with the probability.
        scored: The classes that have scores. They are matched to `categories` by id.
    """
    columns = {category.id: k for k, category in enumerate(scored)}
    present = np.zeros((len(examples), len(categories)), bool)
    for row, example in zip(present, examples, strict=True):
        row[example.labels] = True
    names = class_names(categories)
    aps = {
        k: _average_precision(scores[:, columns[category.id]], present[:, k])
        for k, category in enumerate(categories)
        if category.id in columns and present[:, k].any()
    }
    return {
        "AP": _mean(list(aps.values())),
        "AP_add_ons": _mean([ap for k, ap in aps.items() if categories[k].name in add_ons]),
        "per_class": {name: aps.get(k) for k, name in enumerate(names)},
    }


def _average_precision(scores: NDArray[np.floating], present: NDArray[np.bool_]) -> float:
    """The mean, over positive images, of the precision among all that score as much or more."""
    hits = np.sort(scores[present])
    right, said = (len(x) - np.searchsorted(x, hits) for x in (hits, np.sort(scores)))
    return float(np.mean(right / said))


def _mean(values: Any) -> float | None:
    return float(np.mean(values)) if np.size(values) else None

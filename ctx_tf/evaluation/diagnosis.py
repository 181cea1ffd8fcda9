"""What kinds of false positive cost a detector its AP50 (Fig. 8, after Hoiem et al.).

N is the number of matched detections.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Category, Example
from ctx_tf.evaluation.coco import UNMATCHED, Matches, overlaps
from ctx_tf.evaluation.precision import average_precision
from ctx_tf.evaluation.statistics import mean_defined, or_none
from ctx_tf.structures.detections import Detections

NEAR_MISS = 0.1
"""The least IoU with an object of its own class that makes a false positive mislocalised."""
CONFUSION = 0.5
"""The least IoU with an object of a similar class that makes a false positive a confusion."""


def diagnose(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    matches: Matches,
) -> dict[str, Any]:
    """AP50, the count of each kind of false positive, and the AP50 gained by mending each.

    `matches` has 0.5 as its first overlap threshold. Duplicates count as mislocalised. Classes are
    similar if they have the same supercategory, or both have none.
    """
    matches = replace(matches, found=matches.found[:1], ignored=matches.ignored[:1])
    nearby, confused = _neighbours(categories, examples, detections, matches)
    mislocalised = matches.wrong[0] & (nearby != UNMATCHED)
    similar = matches.wrong[0] & ~mislocalised & confused
    background = matches.wrong[0] & ~mislocalised & ~confused

    def ap50(matches: Matches) -> NDArray[np.floating]:
        return mean_defined(average_precision(matches)[0])

    def without(errors: NDArray[np.bool_]) -> Matches:
        return replace(matches, ignored=matches.ignored | errors)

    base = ap50(matches)
    mended = {
        "mislocalisation_removed": without(mislocalised),
        "mislocalisation_corrected": _corrected(matches, mislocalised, nearby),
        "similar_removed": without(similar),
        "background_removed": without(background),
    }
    return {
        "AP50": or_none(base),
        "gains": {name: or_none(ap50(better) - base) for name, better in mended.items()},
        "false_positives": {
            "mislocalised": int(mislocalised.sum()),
            "similar": int(similar.sum()),
            "background": int(background.sum()),
        },
    }


def _neighbours(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    matches: Matches,
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """[N] the object of its class that each detection is near; [N] if it lies on a similar one."""
    _, families = np.unique(
        [category.supercategory for category in categories], return_inverse=True
    )
    nearby, confused = np.full(len(matches.image), UNMATCHED), np.zeros(len(matches.image), bool)
    by_image = np.argsort(matches.image, kind="stable")
    starts = np.searchsorted(matches.image[by_image], np.arange(len(examples) + 1))
    for i, (example, found) in enumerate(zip(examples, detections, strict=True)):
        rows = by_image[starts[i] : starts[i + 1]]
        if not len(example.labels):
            continue
        ious = overlaps(found.boxes[matches.index[rows]], example.boxes) * ~example.crowd
        labels = matches.label[rows, None]
        own = ious * (labels == example.labels)
        akin = (labels != example.labels) & (families[labels] == families[example.labels])
        nearby[rows] = np.where(own.max(axis=1) >= NEAR_MISS, own.argmax(axis=1), UNMATCHED)
        confused[rows] = (akin & (ious >= CONFUSION)).any(axis=1)
    return nearby, confused


def _corrected(
    matches: Matches, mislocalised: NDArray[np.bool_], nearby: NDArray[np.int64]
) -> Matches:
    """Moves mislocalised detections onto their objects, and keeps the best for each object."""
    found = np.where(mislocalised, nearby, matches.found[0])
    claims = np.flatnonzero(mislocalised | matches.right[0])
    _, best = np.unique(np.stack([matches.image[claims], found[claims]]), axis=1, return_index=True)
    ignored = matches.ignored.copy()
    ignored[0, np.delete(claims, best)] = True
    return replace(matches, found=found[None], ignored=ignored)

"""COCO's average precision from matches, with each image counted any number of times.

B weightings, I images, C classes, T overlap thresholds, K right detections of a class.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ctx_tf.evaluation.coco import RECALLS, Matches


def average_precision(matches: Matches) -> NDArray[np.float64]:
    """[T, C], NaN for a class with nothing to find."""
    return weighted_average_precision(matches, np.ones((1, len(matches.objects)), np.float32))[0]


def weighted_average_precision(
    matches: Matches, weights: NDArray[np.float32]
) -> NDArray[np.float64]:
    """[B, T, C], as if each image were there `weights` [B, I] times."""
    right, wrong = matches.right, matches.wrong
    by_image = np.ascontiguousarray(weights.T)
    objects = (sparse.csr_array(matches.objects.T) @ by_image).astype(np.float64)  # [C, B]
    result = np.zeros((len(weights), len(right), len(objects)))
    for label in np.flatnonzero(objects.any(axis=1)):
        own = np.flatnonzero(matches.label == label)
        needed = _hits_needed(objects[label])
        for t in np.flatnonzero(right[:, own].any(axis=1)):
            hits, misses = _running_totals(
                matches.image[own], right[t, own], wrong[t, own], by_image
            )
            result[:, t, label] = _area(hits, misses, needed)
    return np.where(objects.T[:, None] > 0, result, np.nan)


def _hits_needed(objects: NDArray[np.float64]) -> NDArray[np.float64]:
    """[B, 101] the fewest hits that reach each recall, with COCO's own rounding."""
    total = np.maximum(objects, 1)[:, None]
    nearest = np.round(RECALLS * total)
    return nearest + (nearest / total < RECALLS)


def _running_totals(
    image: NDArray[np.int64],
    right: NDArray[np.bool_],
    wrong: NDArray[np.bool_],
    by_image: NDArray[np.float32],
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """[B, K] right and wrong detections so far, at each right one, where precision peaks."""
    next_hit, count = np.cumsum(right), right.sum()
    wrong = wrong & (next_hit < count)
    misses_before = sparse.csr_array(
        (np.ones(wrong.sum(), np.float32), (next_hit[wrong], image[wrong])), (count, len(by_image))
    )
    hits, misses = (
        np.ascontiguousarray(x.T) for x in (by_image[image[right]], misses_before @ by_image)
    )
    return hits.cumsum(axis=1), misses.cumsum(axis=1)


def _area(
    hits: NDArray[np.float32], misses: NDArray[np.float32], needed: NDArray[np.float64]
) -> NDArray[np.float64]:
    """[B] the mean over recalls of the best precision at that recall or beyond."""
    rows, count = hits.shape
    precision = hits / np.maximum(hits + misses, 1)
    best_beyond = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    # Shifting each row past the one before lets a single search serve them all.
    row = np.arange(rows)[:, None]
    shift = row * (needed.max() + 1)
    places = np.searchsorted((hits + shift).ravel(), needed + shift) - row * count
    reached = best_beyond[row, places.clip(max=count - 1)] * (places < count)
    return reached.mean(axis=1, dtype=np.float64)

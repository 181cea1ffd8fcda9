"""COCO's average precision from matches, with each image counted any number of times.

B weightings, I images, C classes, T overlap thresholds, K right detections of a class.
"""

from itertools import pairwise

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
    objects = (sparse.csr_array(matches.objects.T) @ by_image).astype(np.int64)  # [C, B]
    result = np.zeros((len(weights), len(right), len(objects)))
    for label in np.flatnonzero(objects.any(axis=1)):
        own = np.flatnonzero(matches.label == label)
        reached, start = _recalls_reached(objects[label])
        for t in np.flatnonzero(right[:, own].any(axis=1)):
            hits, misses = _running_totals(
                matches.image[own], right[t, own], wrong[t, own], by_image
            )
            precision = hits / np.maximum(hits + misses, 1)
            best_beyond = _accumulate(np.maximum, precision[::-1])[::-1]
            new_recalls = np.diff(reached[start + hits.astype(np.intp)], axis=0, prepend=np.int8(0))
            result[:, t, label] = (best_beyond * new_recalls).sum(axis=0, dtype=np.float64)
    return np.where(objects.T[:, None] > 0, result / len(RECALLS), np.nan)


def _recalls_reached(objects: NDArray[np.int64]) -> tuple[NDArray[np.int8], NDArray[np.intp]]:
    """A table and [B] offsets: `table[offset + hits]` of COCO's 101 recalls have been reached."""
    totals, rows = np.unique(np.maximum(objects, 1), return_inverse=True)
    table = np.searchsorted(RECALLS, np.arange(totals[-1] + 1) / totals[:, None], side="right")
    return table.astype(np.int8).ravel(), rows * table.shape[1]


def _running_totals(
    image: NDArray[np.int64],
    right: NDArray[np.bool_],
    wrong: NDArray[np.bool_],
    by_image: NDArray[np.float32],
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """[K, B] right and wrong detections so far, at each right one, where precision peaks."""
    next_hit, count = np.cumsum(right), right.sum()
    wrong = wrong & (next_hit < count)
    misses_before = sparse.csr_array(
        (np.ones(wrong.sum(), np.float32), (next_hit[wrong], image[wrong])), (count, len(by_image))
    )
    return _accumulate(np.add, by_image[image[right]]), _accumulate(
        np.add, misses_before @ by_image
    )


def _accumulate(operation: np.ufunc, rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """`operation.accumulate` in place. NumPy's own goes column by column, which is far slower."""
    for previous, row in pairwise(rows):
        operation(previous, row, out=row)
    return rows

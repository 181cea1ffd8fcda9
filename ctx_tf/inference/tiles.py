"""Finding small objects in a large image, tile by tile. Windows are (x1, y1, x2, y2) in pixels."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.errors import UserError
from ctx_tf.evaluation.coco import overlaps
from ctx_tf.inference.external.detections import MAX_ROWS
from ctx_tf.ops.nms import nms
from ctx_tf.structures.detections import Verdict
from ctx_tf.structures.tensors import PaddedDetections

MAX_TILES = 1000
OVERLAP = 0.25
"""The least share of a tile's side that its neighbour also covers."""
_GROWTH = 4
"""An object that is too large for the overlap is whole, and not yet tiny, in a tile this much
larger."""
_BORDER = 0.02
"""A box that comes this near a cut, in sides of the tile, is taken for part of an object."""
_SAME_OBJECT_IOU = 0.5
_MOST_CANDIDATES = 10 * MAX_ROWS

Window = tuple[int, int, int, int]


class Merged(NamedTuple):
    """The N detections of all windows, best first, with their windows' verdicts [N, items]."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    labels: NDArray[np.int32]
    p_lacks: NDArray[np.float32]
    verdicts: NDArray[np.int32]


def windows(height: int, width: int, tile: int) -> Iterator[Window]:
    """Tiles of side `tile`, then ever larger ones, and last the whole image."""
    rows, columns = _starts(height, tile), _starts(width, tile)
    if (count := len(rows) * len(columns)) > MAX_TILES:
        raise UserError(
            f"Tiles of {tile} px cut an image of {width}x{height} into {count} pieces, and the"
            f" limit is {MAX_TILES}. Choose larger tiles."
        )
    yield from (
        (x, y, min(x + tile, width), min(y + tile, height)) for y, x in product(rows, columns)
    )
    if count > 1:
        yield from windows(height, width, tile * _GROWTH)


def _starts(length: int, tile: int) -> list[int]:
    spare = max(length - tile, 0)
    count = 1 + math.ceil(spare / (tile * (1 - OVERLAP)))
    return np.linspace(0, spare, count).round().astype(int).tolist()


def detect_in_tiles(
    pixels: NDArray[np.uint8],
    tile: int,
    detect: Callable[[Iterable[NDArray[np.uint8]]], Iterable[PaddedDetections]],
) -> Merged:
    """The best MAX_ROWS detections of all windows, after class-wise NMS."""
    height, width = pixels.shape[:2]
    cuts, parts = list(windows(height, width, tile)), list[Merged]()
    crops = (pixels[y1:y2, x1:x2] for x1, y1, x2, y2 in cuts)
    for window, found in zip(cuts, detect(crops), strict=True):
        boxes = np.add(found.boxes, np.tile(window[:2], 2), dtype=np.float32)
        new = Merged(boxes, found.scores, found.labels, found.p_lacks, found.verdicts)
        parts.append(_rows(new, found.valid & ~_are_cut(boxes, window, height, width)))
        both = Merged(*map(np.concatenate, zip(*parts, strict=True)))
        parts = [_rows(both, np.argsort(-both.scores, kind="stable")[:_MOST_CANDIDATES])]
    [every] = parts
    boxes, scores, labels = (tf.constant(x[None]) for x in every[:3])
    places, real = nms(
        boxes, scores, tf.ones(scores.shape, tf.bool), _SAME_OBJECT_IOU, MAX_ROWS, labels
    )
    return _surest(_rows(every, places.numpy()[real.numpy()]), every)


def _rows(found: Merged, places: NDArray[Any]) -> Merged:
    return Merged(*(values[places] for values in found))


def _surest(kept: Merged, every: Merged) -> Merged:
    """A person's best box may be from a window too wide to judge them. Then the next one speaks."""
    is_sure = np.isin(every.verdicts, [Verdict.HAS, Verdict.LACKS])
    for person in np.flatnonzero((kept.verdicts == Verdict.UNSURE).any(axis=1)):
        is_same = overlaps(kept.boxes[person, None], every.boxes)[0] >= _SAME_OBJECT_IOU
        for item in np.flatnonzero(kept.verdicts[person] == Verdict.UNSURE):
            for other in np.flatnonzero(is_same & is_sure[:, item])[:1]:
                kept.p_lacks[person, item] = every.p_lacks[other, item]
                kept.verdicts[person, item] = every.verdicts[other, item]
    return kept


def _are_cut(
    boxes: NDArray[np.floating], window: Window, height: int, width: int
) -> NDArray[np.bool_]:
    x1, y1, x2, y2 = window
    is_inner = np.not_equal(window, (0, 0, width, height))
    return np.any(is_inner & (np.abs(boxes - window) < _BORDER * max(x2 - x1, y2 - y1)), axis=1)

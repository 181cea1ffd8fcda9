"""Finding small objects in a large image, tile by tile. Windows are (x1, y1, x2, y2) in pixels."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctx_tf.data.dataset import Proposed
from ctx_tf.errors import UserError
from ctx_tf.inference.external.detections import MAX_ROWS
from ctx_tf.ops.nms import nms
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
) -> Proposed:
    """The best MAX_ROWS detections of all windows, after class-wise NMS."""
    height, width = pixels.shape[:2]
    rows = np.zeros((0, 6), np.float32)  # Box, score and label.
    cuts = list(windows(height, width, tile))
    crops = (pixels[y1:y2, x1:x2] for x1, y1, x2, y2 in cuts)
    for window, found in zip(cuts, detect(crops), strict=True):
        boxes = found.boxes + np.tile(window[:2], 2)
        new = np.column_stack([boxes, found.scores, found.labels])[found.valid]
        rows = np.vstack(
            [rows, new[~_are_cut(new[:, :4], window, height, width)]], dtype=np.float32
        )
        rows = rows[np.argsort(-rows[:, 4], kind="stable")[:_MOST_CANDIDATES]]
    boxes, scores, labels = rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int32)
    valid = tf.ones([1, len(rows)], tf.bool)
    places, real = nms(boxes[None], scores[None], valid, _SAME_OBJECT_IOU, MAX_ROWS, labels[None])
    kept = places.numpy()[real.numpy()]
    return Proposed(boxes[kept], labels[kept], scores[kept])


def _are_cut(
    boxes: NDArray[np.floating], window: Window, height: int, width: int
) -> NDArray[np.bool_]:
    x1, y1, x2, y2 = window
    is_inner = np.not_equal(window, (0, 0, width, height))
    return np.any(is_inner & (np.abs(boxes - window) < _BORDER * max(x2 - x1, y2 - y1)), axis=1)

"""Distances between segmentation masks. Pixels are (x, y) pairs of whole numbers."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy  # Its parts load when they are first used, which predicting never does.
from numpy.typing import NDArray
from pycocotools import mask as rle_api

from ctx_tf.data.dataset import Example


class Mask:
    """A mask that is not empty, decoded when first needed and kept cropped to its box."""

    def __init__(self, rle: dict[str, Any]) -> None:
        self._rle = rle
        x, y, width, height = rle_api.toBbox(rle).astype(int)
        self._start, self._stop = np.array([x, y]), np.array([x + width, y + height])

    def overhang(self, other: Mask) -> float:
        """How far this mask's box sticks out of the other's: a lower bound on `distance_to`."""
        return float(max(0, *(other._start - self._start), *(self._stop - other._stop)))

    def distance_to(self, other: Mask) -> float:
        """Eq. 1: the farthest that any pixel of this mask is from the other."""
        outside = self._pixels[~other._holds(self._pixels)]
        if not len(outside):
            return 0.0
        return scipy.spatial.distance.directed_hausdorff(outside, other._edge)[0]

    def is_within(self, gap: float, other: Mask) -> bool:
        """Whether some pixel of this mask is at most `gap` from the other, or next to it."""
        gap += np.sqrt(2)
        if np.maximum(other._start - self._stop, self._start - other._stop).max() > gap:
            return False
        if np.isinf(gap) or other._holds(self._pixels).any():
            return True
        return bool(
            scipy.spatial.KDTree(other._edge, balanced_tree=False, compact_nodes=False)
            .query(self._edge, distance_upper_bound=gap + 1)[0]
            .min()
            <= gap
        )

    @cached_property
    def _grid(self) -> NDArray[np.bool_]:
        """Indexed [x, y], with a margin of one empty pixel."""
        (x1, y1), (x2, y2) = self._start, self._stop
        return np.pad(rle_api.decode(self._rle).T[x1:x2, y1:y2].astype(bool), 1)

    @cached_property
    def _pixels(self) -> NDArray[np.intp]:
        return self._places(self._grid[1:-1, 1:-1])

    @cached_property
    def _edge(self) -> NDArray[np.intp]:
        grid = self._grid
        inner = grid[:-2, 1:-1] & grid[2:, 1:-1] & grid[1:-1, :-2] & grid[1:-1, 2:]
        return self._places(grid[1:-1, 1:-1] & ~inner)

    def _places(self, marked: NDArray[np.bool_]) -> NDArray[np.intp]:
        return np.column_stack(np.divmod(np.flatnonzero(marked), marked.shape[1])) + self._start

    def _holds(self, pixels: NDArray[np.intp]) -> NDArray[np.bool_]:
        x, y = (pixels - self._start + 1).clip(0, np.array(self._grid.shape) - 1).T
        return self._grid[x, y]


def read_mask(example: Example, index: int) -> Mask | None:
    """An object's mask, or None where it has none that covers a pixel of this image."""
    source, size = example.masks[index], [example.height, example.width]
    if isinstance(source, dict):
        if list(source["size"]) != size:
            return None
        packed = isinstance(source["counts"], str | bytes)
        rle = source if packed else rle_api.frPyObjects(source, *size)
    else:
        # pycocotools takes a polygon of two points for a box.
        polygons = [np.asarray(p, float).tolist() for p in source or () if len(p) >= 6]
        if not polygons:
            return None
        rle = rle_api.merge(rle_api.frPyObjects(polygons, *size))
    return Mask(rle) if rle_api.area(rle) else None

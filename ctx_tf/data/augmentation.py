"""Random scale and crop, mosaic and colour, stated as tiles on a canvas. Sizes are (x, y)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ctx_tf.colours import MEAN
from ctx_tf.settings import Count, Positive, Share, configurable

MOSAIC_TILES = 4
_FEWEST_VIEWS_EACH = 3
_LUMA = np.array([0.299, 0.587, 0.114])


class Tile(NamedTuple):
    """One example's image, resized and moved, of which the part inside `frame` shows."""

    number: int
    size: NDArray[np.integer]
    offset: NDArray[np.integer]
    frame: NDArray[np.integer]
    """(x1, y1, x2, y2) on the canvas."""
    zoom: float = 1.0
    """Its size over the size that fits its canvas."""
    colour: Sequence[float] | None = None
    """A 3 x 4 matrix on RGB, row by row."""


@configurable
@dataclass(frozen=True)
class Augmentation:
    """How a stage varies its images. Hue is left alone, since it often tells classes apart.

    Args:
        zoom: The range of a single image's size, where 1 fits the canvas. The excess is cropped.
        mosaic: The share of the views that show four images.
        mosaic_zoom: The range of their sizes.
        brightness, contrast, saturation: The most that each changes, as a share.
        views: The most that are drawn from few images. A stage goes round them, so they can be
            cached. Each is drawn afresh with None, or where an image would get under three.
    """

    zoom: tuple[Positive, Positive] = (0.7, 1.5)
    mosaic: Share = 0.5
    mosaic_zoom: tuple[Positive, Positive] = (0.45, 1.0)
    brightness: Share = 0.3
    contrast: Share = 0.25
    saturation: Share = 0.35
    views: Count | None = 1000

    def views_each(self, images: int) -> int:
        """How many views each of so many images goes round. 0 where all are fresh."""
        each = (self.views or 0) // images
        return each if each >= _FEWEST_VIEWS_EACH else 0

    def tiles(
        self,
        random: np.random.Generator,
        numbers: Sequence[int],
        canvas: NDArray[np.integer],
        fitted_size: Callable[[int], NDArray[np.integer]],
    ) -> list[Tile]:
        """A view of the first of four examples, or a mosaic of them all."""
        cells, zooms = [np.r_[0, 0, canvas]], self.zoom
        is_mosaic = random.random() < self.mosaic
        if is_mosaic:
            middle = np.round(canvas * random.uniform(0.3, 0.7, 2)).astype(int)
            xs, ys = np.stack([0 * canvas, middle, canvas]).T
            quarters = [[xs[i], ys[j], xs[i + 1], ys[j + 1]] for i in (0, 1) for j in (0, 1)]
            cells, zooms = list(random.permutation(quarters)), self.mosaic_zoom
        tiles = []
        for number, cell in zip(numbers, cells, strict=False):
            zoom = math.exp(random.uniform(*np.log(zooms)))
            size = np.maximum(np.round(fitted_size(number) * zoom), 1).astype(int)
            spare = cell[2:] - cell[:2] - size
            spare = spare if is_mosaic else np.minimum(spare, 0)  # One image starts at the corner.
            offset = cell[:2] + np.round(spare * random.random(2)).astype(int)
            frame = np.r_[np.maximum(cell[:2], offset), np.minimum(cell[2:], offset + size)]
            tiles.append(Tile(number, size, offset, frame, zoom, self._colour(random)))
        return tiles

    def _colour(self, random: np.random.Generator) -> list[float]:
        most = np.array([self.brightness, self.contrast, self.saturation])
        brightness, contrast, saturation = random.uniform(1 - most, 1 + most)
        mix = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
        shift = np.full((3, 1), (1 - contrast) * np.mean(MEAN))
        return (brightness * np.hstack([mix, shift])).ravel().tolist()


def paint(
    tiles: Sequence[Tile], images: Sequence[Image.Image], canvas: Sequence[int], flipped: bool
) -> NDArray[np.uint8]:
    """The canvas with each tile's image on it, and the mean colour elsewhere."""
    result = Image.new("RGB", tuple(canvas), tuple(map(round, MEAN)))  # type: ignore[arg-type]
    for tile, image in zip(tiles, images, strict=True):
        if flipped:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        shown = (tile.frame - np.tile(tile.offset, 2)) / np.tile(tile.size, 2) * (image.size * 2)
        size = tuple(tile.frame[2:] - tile.frame[:2])
        part = image.resize(size, Image.Resampling.BILINEAR, tuple(shown))
        result.paste(part.convert("RGB", tile.colour), tuple(tile.frame[:2]))  # type: ignore[arg-type]
    return np.asarray(result)


def follow(boxes: NDArray[Any], tile: Tile) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Boxes [N, 4] of a tile's resized image as they lie on the canvas, and the share shown."""
    moved = boxes + np.tile(tile.offset, 2)
    cut = np.clip(moved, np.tile(tile.frame[:2], 2), np.tile(tile.frame[2:], 2))
    shown, whole = (np.prod(x[:, 2:] - x[:, :2], axis=1) for x in (cut, moved))
    return cut, np.divide(shown, whole, out=np.ones_like(shown), where=whole > 0)

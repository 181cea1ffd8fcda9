"""Labelled examples as a step sees them: on a canvas, and perhaps flipped or augmented."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ctx_tf.data.augmentation import MOSAIC_TILES, Augmentation, Tile, follow, paint
from ctx_tf.data.canvas import Canvases, Inputs, resized_boxes
from ctx_tf.data.dataset import Example, Proposed
from ctx_tf.data.digests import image_digests
from ctx_tf.data.images import read_image
from ctx_tf.data.inputs import image_inputs
from ctx_tf.data.proposals import external_boxes
from ctx_tf.errors import UserError
from ctx_tf.ops.matching import Truth
from ctx_tf.structures.detections import NO_OWNER

_FEWEST_ROWS = 16
_GONE_BELOW, _OBJECT_FROM, _WHOLE_FROM = 0.1, 0.35, 0.98
"""The share of a box that a crop leaves. Between the first two it is an ignored region."""
_LEAST_SIDE = 4
"""In pixels. What augmentation shrinks below it is ignored too."""
_MOST_REPEATS = 4
_IMAGES_KEPT = 300
"""Decoded, so that a few large photos are not read for every view."""


class View(NamedTuple):
    number: int
    """The example's place in its list."""
    flipped: bool = False
    draw: int = 0
    """The seed of its augmentation. 0 has none."""


@dataclass(frozen=True, eq=False)
class Views:
    """The inputs of each view of some examples.

    Args:
        mirrored: Each class's index in a flipped image, where left and right classes swap. None
            where images must not be flipped.
        same_rows: Pad every image's truth alike, so that XLA compiles once a canvas.
        repeat_rare: Show images with a rare class more often.
    """

    examples: Sequence[Example]
    canvases: Canvases
    mirrored: Sequence[int] | None = None
    same_rows: bool = False
    augmentation: Augmentation | None = None
    repeat_rare: bool = False

    @functools.cached_property
    def digests(self) -> list[str]:
        return image_digests(self.examples)

    @functools.cached_property
    def epoch(self) -> NDArray[np.integer]:
        """The examples' numbers, each as often as an epoch shows it."""
        numbers = np.arange(len(self.examples))
        return numbers.repeat(_repeats(self.examples)) if self.repeat_rare else numbers

    @property
    def are_fresh(self) -> bool:
        """Whether a stage sees each view only once."""
        return bool(self.augmentation and not self.augmentation.views_each(len(self.examples)))

    def rows(self, views: Sequence[View]) -> int:
        """The length to which a batch's truth is padded."""
        if self.augmentation and self.augmentation.mosaic:
            most = MOSAIC_TILES * self._most_objects
        elif self.same_rows:
            most = self._most_objects
        else:
            most = max(len(self.examples[view.number].boxes) for view in views)
        return max(-(-most // _FEWEST_ROWS), 1) * _FEWEST_ROWS

    def canvas(self, number: int) -> tuple[int, int]:
        return self.canvases.fit(self.examples[number].height, self.examples[number].width).canvas

    def identity(self, view: View) -> Any:
        """All that its pixels depend on."""
        tiles = [(self.digests[tile.number], *tile[1:]) for tile in self._tiles(view)]
        return [tiles, view.flipped, self.canvas(view.number)]

    def sizes(self, view: View) -> Inputs:
        example = self.examples[view.number]
        size = np.max([tile.frame[:1:-1] for tile in self._tiles(view)], axis=0).astype(np.int32)
        original = size if view.draw else np.array([example.height, example.width], np.int32)
        return {"image_size": size, "original_size": original}

    def image(self, view: View) -> NDArray[np.uint8]:
        if not view.draw:
            pixels = read_image(self.examples[view.number].source)
            return image_inputs(pixels, self.canvases, view.flipped)["image"]
        tiles = self._tiles(view)
        images = [self._decoded(tile.number) for tile in tiles]
        return paint(tiles, images, self.canvas(view.number)[::-1], view.flipped)

    def truth(self, view: View, rows: int) -> Truth:
        parts: list[Truth] = []
        for tile in self._tiles(view):
            parts.append(self._truth_of(tile, view, sum(len(part.boxes) for part in parts)))

        def padded(values: Sequence[NDArray], dtype: type, fill: int) -> NDArray:
            joined = np.concatenate(values)
            result: NDArray = np.full((rows, *joined.shape[1:]), fill, dtype)
            result[: len(joined)] = joined
            return result

        types = Truth(np.float32, np.int32, np.bool_, np.bool_, np.int32, np.bool_)
        fillers = Truth(0, 0, 0, 0, NO_OWNER, 0)
        return Truth(*map(padded, zip(*parts, strict=True), types, fillers, strict=True))

    def external_boxes(self, view: View, count: int) -> dict[str, NDArray[Any]]:
        """The best `count` proposals from files. A mosaic's tiles take turns."""
        parts = []
        for tile in self._tiles(view):
            example = self.examples[tile.number]
            if (given := example.proposals) is None:
                raise UserError(
                    f"The model takes its boxes from files, and {example.file_name} has none. Add"
                    " them with ctx_tf.data.proposals.with_proposals."
                )
            boxes, shown = self._on_canvas(given.boxes, tile, view)
            kept, zeros = shown >= _OBJECT_FROM, np.zeros(len(boxes), np.int32)
            labels, scores = (zeros if x is None else x for x in (given.labels, given.scores))
            parts.append([np.arange(kept.sum()), boxes[kept], labels[kept], scores[kept]])
        ranks, *fields = map(np.concatenate, zip(*parts, strict=True))
        best = [field[np.argsort(ranks, kind="stable")] for field in fields]
        proposed = Proposed(best[0], self._labels(best[1], view), best[2])
        return external_boxes(proposed, (1, 1), (1, 1), False, count)  # They are already in place.

    @functools.cached_property
    def _most_objects(self) -> int:
        return max(len(example.boxes) for example in self.examples)

    def _fitted_size(self, number: int) -> NDArray[np.integer]:
        example = self.examples[number]
        return np.array(self.canvases.fit(example.height, example.width).size[::-1])

    def _tiles(self, view: View) -> list[Tile]:
        if not (view.draw and self.augmentation):
            size = self._fitted_size(view.number)
            return [Tile(view.number, size, 0 * size, np.r_[0, 0, size])]
        random = np.random.default_rng([view.number, view.draw])
        numbers = [view.number, *random.choice(self.epoch, MOSAIC_TILES - 1).tolist()]
        canvas = np.array(self.canvas(view.number)[::-1])
        return self.augmentation.tiles(random, numbers, canvas, self._fitted_size)

    @functools.cached_property
    def _decoded(self) -> Any:
        @functools.lru_cache(_IMAGES_KEPT)
        def decode(number: int) -> Image.Image:
            assert self.augmentation is not None
            zoom = max(*self.augmentation.zoom, *self.augmentation.mosaic_zoom)
            image = Image.fromarray(read_image(self.examples[number].source))
            size = np.minimum(np.ceil(self._fitted_size(number) * zoom), image.size)
            return image.resize(tuple(size.astype(int)), Image.Resampling.BILINEAR)

        return decode

    def _on_canvas(self, boxes: NDArray[Any], tile: Tile, view: View) -> tuple[NDArray, NDArray]:
        example = self.examples[tile.number]
        original, size = (example.height, example.width), tile.size[::-1].tolist()
        return follow(resized_boxes(boxes, original, size, view.flipped), tile)

    def _truth_of(self, tile: Tile, view: View, first_row: int) -> Truth:
        """A tile's objects, without those that are cropped away."""
        example = self.examples[tile.number]
        boxes, shown = self._on_canvas(example.boxes, tile, view)
        valid = ~example.crowd & (shown >= _OBJECT_FROM)
        if tile.zoom < 1:  # Data whose objects are all tiny keeps them.
            sides = np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))
            valid &= (sides >= _LEAST_SIDE) | (sides < _LEAST_SIDE * tile.zoom)
        kept = np.where(example.crowd, shown > 0, shown >= _GONE_BELOW)
        owners = np.full(len(boxes), NO_OWNER) if example.owners is None else example.owners
        truncated = shown < _WHOLE_FROM
        truncated[owners[(owners != NO_OWNER) & ~valid & ~example.crowd]] = True
        rows = np.where(kept & (valid | example.crowd), first_row + np.cumsum(kept) - 1, NO_OWNER)
        owners = np.where(owners == NO_OWNER, NO_OWNER, rows[owners])
        fields = boxes, self._labels(example.labels, view), valid, ~valid, owners, truncated
        return Truth(*(field[kept] for field in fields))

    def _labels(self, labels: NDArray[np.int32], view: View) -> NDArray[np.int32]:
        if view.flipped and self.mirrored is not None:
            return np.array(self.mirrored, np.int32)[labels]
        return labels


def _repeats(examples: Sequence[Example]) -> list[int]:
    """The root of how much rarer an image's rarest class is than the commonest, as in LVIS."""
    classes = [np.unique(example.labels) for example in examples]
    images = np.bincount(np.concatenate(classes))
    ratios = [images.max() / images[own].min(initial=images.max()) for own in classes]
    return [min(round(ratio**0.5), _MOST_REPEATS) for ratio in ratios]

"""The one record that every reader yields. G is the number of objects in an image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ctx_tf.structures.detections import Id


class ImageSource(Protocol):
    """Where an encoded image lies. A `pathlib.Path` is one."""

    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class Category:
    id: Id
    name: str
    supercategory: str = ""


@dataclass(frozen=True, eq=False)
class Proposed:
    """An image's N candidate boxes from a file, best first."""

    boxes: NDArray[Any]
    """[N, 4] as (x1, y1, x2, y2) in the upright image's pixels. Whole numbers may be uint16."""
    labels: NDArray[np.int32] | None = None
    """[N] class indices, where the boxes are a detector's."""
    scores: NDArray[np.float32] | None = None


@dataclass(frozen=True, eq=False)
class Example:
    """One image and its objects, in the pixels of the upright image."""

    id: Id
    file_name: str
    source: ImageSource
    height: int
    width: int
    boxes: NDArray[np.float64]
    """[G, 4] as (x1, y1, x2, y2), inside the image and not empty."""
    labels: NDArray[np.int32]
    """[G] indices into `Dataset.categories`."""
    crowd: NDArray[np.bool_]
    """[G] marks regions that count as neither object nor background."""
    areas: NDArray[np.float64]
    """[G] in square pixels: the annotation's own area, or else its box's."""
    annotation_ids: tuple[Id, ...]
    masks: tuple[Any, ...]
    """For each object a list of flat polygons, a COCO RLE dict, or None."""
    owners: NDArray[np.int32] | None = None
    """[G] index of the object that each is attached to, or NO_OWNER. None where not labelled."""
    proposals: Proposed | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    categories: tuple[Category, ...]
    splits: Mapping[str, tuple[Example, ...]]
    """Examples under "train", "val" and "test", as far as the source has them."""
    notes: tuple[str, ...] = ()
    """A sentence for each kind of thing that was mended, dropped or assumed in reading."""

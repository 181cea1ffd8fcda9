"""Writes examples as clean COCO JSON, in the user's own ids."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ctx_tf.data.dataset import NO_OWNER, Category, Example


def to_coco(categories: Sequence[Category], examples: Sequence[Example]) -> dict[str, Any]:
    """A JSON-ready COCO dataset that `read_dataset` reads back to the same record."""
    return {
        "info": {},
        "categories": [asdict(category) for category in categories],
        "images": [
            {"id": e.id, "file_name": e.file_name, "height": e.height, "width": e.width}
            for e in examples
        ],
        "annotations": [row for e in examples for row in _annotations(categories, e)],
    }


def _annotations(categories: Sequence[Category], example: Example) -> Iterator[dict[str, Any]]:
    for index, (x1, y1, x2, y2) in enumerate(example.boxes.tolist()):
        row = {
            "id": example.annotation_ids[index],
            "image_id": example.id,
            "category_id": categories[example.labels[index]].id,
            "bbox": [x1, y1, _extent(x1, x2), _extent(y1, y2)],
            "area": float(example.areas[index]),
            "iscrowd": int(example.crowd[index]),
            "segmentation": _segmentation(example.masks[index]),
        }
        if example.owners is not None:
            owner = example.owners[index]
            row["attached_to"] = None if owner == NO_OWNER else example.annotation_ids[owner]
        yield row


def _extent(start: float, end: float) -> float:
    """`end - start`, without the subtraction's rounding noise where that loses nothing."""
    short = round(end - start, 6)
    return short if start + short == end else end - start


def _segmentation(mask: Any) -> Any:
    if isinstance(mask, dict):
        return mask
    return [np.asarray(polygon).tolist() for polygon in mask or ()]

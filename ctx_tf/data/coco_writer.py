"""Writes examples as clean COCO JSON, in the user's own ids."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

import numpy as np

from ctx_tf.data.dataset import Category, Dataset, Example
from ctx_tf.structures.detections import NO_OWNER, Id

WRITER = "Written by ctx-tf"


def to_coco(categories: Sequence[Category], examples: Sequence[Example]) -> dict[str, Any]:
    """A JSON-ready COCO dataset that `read_dataset` reads back to the same record."""
    content = _with_array_polygons(categories, examples)
    for row in content["annotations"]:
        if isinstance(row["segmentation"], list):
            row["segmentation"] = [np.asarray(polygon).tolist() for polygon in row["segmentation"]]
    return content


def _with_array_polygons(
    categories: Sequence[Category], examples: Sequence[Example]
) -> dict[str, Any]:
    return {
        "info": {"description": WRITER},
        "categories": [asdict(category) for category in categories],
        "images": [
            {"id": e.id, "file_name": e.file_name, "height": e.height, "width": e.width}
            for e in examples
        ],
        "annotations": [row for e in examples for row in _annotations(categories, e)],
    }


def encode_dataset(dataset: Dataset) -> bytes:
    """All splits as one COCO file, where each image has a `split` field.

    An id that an earlier split has too is replaced, and kept in a `source_id` field.
    """
    whole = to_coco(dataset.categories, ())
    for split, examples in dataset.splits.items():
        part = _with_array_polygons(dataset.categories, examples)
        image_ids = _renumber(part["images"], whole["images"])
        annotation_ids = _renumber(part["annotations"], whole["annotations"])
        for row in part["annotations"]:
            row["image_id"] = image_ids.get(row["image_id"], row["image_id"])
            if row.get("attached_to") in annotation_ids:
                row["attached_to"] = annotation_ids[row["attached_to"]]
        whole["images"] += [{**image, "split": split} for image in part["images"]]
        whole["annotations"] += part["annotations"]
    return json.dumps(whole, separators=(",", ":"), default=np.ndarray.tolist).encode()


def _renumber(rows: list[dict[str, Any]], earlier: list[dict[str, Any]]) -> dict[Id, int]:
    """Gives new ids to the rows whose ids are taken, and returns them by old id."""
    taken = {str(row["id"]) for row in earlier}
    unused = unused_ids([*taken, *(row["id"] for row in rows)])
    changes = {}
    for row in rows:
        if str(row["id"]) in taken:
            row["source_id"], row["id"] = row["id"], next(unused)
            changes[row["source_id"]] = row["id"]
    return changes


def unused_ids(ids: Iterable[object]) -> Iterator[int]:
    """The numbers from 1 that are not among `ids`, as numbers or as text."""
    taken = set(map(str, ids))
    return (number for number in count(1) if str(number) not in taken)


def _annotations(categories: Sequence[Category], example: Example) -> Iterator[dict[str, Any]]:
    for index, (x1, y1, x2, y2) in enumerate(example.boxes.tolist()):
        row = {
            "id": example.annotation_ids[index],
            "image_id": example.id,
            "category_id": categories[example.labels[index]].id,
            "bbox": [x1, y1, _extent(x1, x2), _extent(y1, y2)],
            "area": float(example.areas[index]),
            "iscrowd": int(example.crowd[index]),
            "segmentation": example.masks[index] or [],
        }
        if example.owners is not None:
            owner = example.owners[index]
            row["attached_to"] = None if owner == NO_OWNER else example.annotation_ids[owner]
        yield row


def _extent(start: float, end: float) -> float:
    """`end - start`, without the subtraction's rounding noise where that loses nothing."""
    short = round(end - start, 6)
    return short if start + short == end else end - start

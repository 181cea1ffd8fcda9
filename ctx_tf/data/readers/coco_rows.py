"""The annotations of a COCO file: their ids, boxes, masks and flags."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.data.readers.draft import Draft, Shape, bounds, turned
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import Id

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)
Row = dict[str, Any]


def compact(row: Row) -> Row:
    """Packs a segmentation as soon as it is parsed: as lists, polygons take four times the room."""
    if "segmentation" in row:
        try:
            mask = _mask(row["segmentation"]) if row["segmentation"] else None
        except MALFORMED:
            mask = None
        row["bad_mask"] = mask is None and row["segmentation"] not in (None, "", [], [[]], {})
        row["segmentation"] = mask
    return row


def _mask(value: Any) -> Any:
    if isinstance(value, dict):
        counts = value["counts"]
        return {
            "size": [int(side) for side in value["size"]],
            "counts": counts if isinstance(counts, str) else [int(run) for run in counts],
        }
    is_one_polygon = not isinstance(value[0], list) or set(map(len, value)) == {2}
    polygons = []
    for points in [value] if is_one_polygon else value:
        flat = np.array(points, np.float64).flatten()
        if flat.size >= 6 and flat.size % 2 == 0 and math.isfinite(flat.dot(flat)):
            polygons.append(flat)
    return polygons or None


def read_id(value: Any) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) not in (int, str):
        raise ValueError(f"the id {json.dumps(value)} is neither a whole number nor a string")
    return value


def read_shape(row: Row) -> Shape:
    id_, owner, area = row.get("id"), row.get("attached_to"), row.get("area")
    box, degrees = _box(row), float(_attributes(row).get("rotation") or 0)
    return Shape(
        category=read_id(row["category_id"]),
        box=turned(box, degrees) if degrees and not row.get("segmentation") else box,
        id=None if id_ is None else read_id(id_),
        crowd=is_set(row.get("iscrowd")) or is_set(row.get("ignore")),
        area=float(area) if area else None,
        mask=row.get("segmentation"),
        owner=None if owner in (None, "") else read_id(owner),
    )


def is_set(flag: object) -> bool:
    return bool(flag) and str(flag).strip().lower() not in ("0", "0.0", "false")


def _attributes(row: Row) -> Row:
    return attributes if isinstance(attributes := row.get("attributes"), dict) else {}


def is_brushed(row: Row) -> bool:
    """Whether this is a mask from CVAT, which sets `iscrowd` on all that it stores as RLE."""
    attributes = _attributes(row)
    is_cvat = "occluded" in attributes and not is_set(attributes.get("is_crowd"))
    return is_cvat and isinstance(row.get("segmentation"), dict)


def _box(row: Row) -> Sequence[float]:
    box, mask = row.get("bbox"), row.get("segmentation")
    if not box and isinstance(mask, list):
        return bounds(mask)
    if not box and mask:
        from pycocotools import mask as rle

        is_packed = isinstance(mask["counts"], str)
        box = rle.toBbox(mask if is_packed else rle.frPyObjects(mask, *mask["size"])).tolist()
    if not box and "bbox" in row:
        box = [None] * 4
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"its bbox must be [x, y, width, height], not {json.dumps(box)}")
    x, y, width, height = (math.nan if value is None else float(value) for value in box)
    return x, y, x + width, y + height


def refuse_other_box_formats(file: Path, drafts: Sequence[Draft]) -> None:
    """Clipping would turn a file of normalised or corner boxes into plausible, wrong labels."""

    def boxes() -> Iterator[tuple[Draft, Sequence[float]]]:
        return ((draft, shape.box) for draft in drafts for shape in draft.shapes)

    total = sum(len(draft.shapes) for draft in drafts)
    problem = None
    if total >= 3 and all(
        0 < max(x2 - x1, y2 - y1, x1, y1) <= 1 for _, (x1, y1, x2, y2) in boxes()
    ):
        problem = "shares of the image"
    elif total >= 10 and all(
        x1 <= x2 - x1 <= d.width + 1 and y1 <= y2 - y1 <= d.height + 1
        for d, (x1, y1, x2, y2) in boxes()
    ):
        outside = sum(x2 > d.width + 1 or y2 > d.height + 1 for d, (_, _, x2, y2) in boxes())
        problem = "corners (x1, y1, x2, y2)" if outside > total / 5 else None
    if problem:
        raise UserError(
            f"The boxes in {file} look like {problem}. COCO needs [x, y, width, height] in pixels."
        )

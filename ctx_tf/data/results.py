"""Detections as a COCO results list, and back."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Category, Example
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import NO_OWNER, Detections, Id

logger = logging.getLogger(__name__)

Row = dict[str, Any]
ImageKey = tuple[str, str]
"""A row's image id and file name, which may be empty."""


def to_xywh(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    """[N, 4] corners as COCO's (x, y, width, height)."""
    corners = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def to_corners(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """The inverse of `to_xywh`."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def first_row_ids(detections: Sequence[Detections]) -> list[int]:
    """The `id` of each image's first row. Ids run on from 1 through the whole list."""
    return list(accumulate(map(len, detections), initial=1))[:-1]


def to_rows(
    image_ids: Sequence[Id], file_names: Sequence[str], detections: Sequence[Detections]
) -> list[Row]:
    """The contents of detections.json."""
    images = zip(image_ids, file_names, detections, first_row_ids(detections), strict=True)
    return [
        {
            "id": first + d,
            "image_id": image_id,
            "file_name": file_name,
            "category_id": found.category_ids[d],
            "category": found.names[d],
            "bbox": box,
            "score": float(found.scores[d]),
            "attached_to": None if owner == NO_OWNER else first + owner,
            "attachment_score": float(found.attachment_scores[d]),
        }
        for image_id, file_name, found, first in images
        for d, (box, owner) in enumerate(
            zip(to_xywh(found.boxes).tolist(), found.attached_to.tolist(), strict=True)
        )
    ]


def read_results(
    path: Path | str,
    categories: Sequence[Category],
    examples: Sequence[Example],
    splits: Mapping[str, Sequence[Example]] | None = None,
) -> list[Detections]:
    """The detections of a COCO results file, for each example.

    A row's `file_name` and `category`, where it has them, outrank its ids, which another tool
    may have counted in its own way.
    """
    asked = examples
    examples = next((own for own in (splits or {}).values() if asked[0] in own), asked)
    rows, numbers = load_rows(Path(path), {})
    images = _image_of_each(rows, examples, path)
    classes = category_of_each(rows, categories, path)
    kept: list[dict[int, Category]] = [{} for _ in examples]
    for r in np.argsort(-numbers[:, 4], kind="stable").tolist():
        if category := classes[r]:
            kept[images[r]][r] = category
    found = dict(zip(examples, kept, strict=True))
    return [
        _detections([rows[r] for r in own], numbers[list(own)], [*own.values()])
        for own in map(found.__getitem__, asked)
    ]


def load_rows(path: Path, defaults: Row) -> tuple[list[Row], NDArray[np.float64]]:
    """The rows, and for each its x, y, width, height, score and attachment score."""
    try:
        rows = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the results file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"The results file {path} is not JSON: {error}.") from None
    wanted = "image_id, category_id, bbox as [x, y, width, height] and score"
    if not isinstance(rows, list):
        raise UserError(f"{path} is not a COCO results file: a list of rows with {wanted}.")
    numbers = np.zeros((len(rows), 6))
    for r, row in enumerate(rows):
        try:
            for field, value in defaults.items():
                row.setdefault(field, value)
            x, y, width, height = row["bbox"]
            numbers[r] = x, y, width, height, row["score"], row.get("attachment_score") or 0
            complete = "image_id" in row and "category_id" in row
        except (AttributeError, KeyError, TypeError, ValueError):
            complete = False
        if not complete:
            raise UserError(f"Row {r + 1} of {path} needs {wanted}, but is {row!r:.200}.")
    for r in np.flatnonzero(~np.isfinite(numbers).all(1) | (numbers[:, 2:4] < 0).any(1)).tolist():
        raise UserError(
            f"Row {r + 1} of {path} has a negative size or a number that is not finite: "
            f"{rows[r]!r:.200}."
        )
    return rows, numbers


def image_key(row: Row) -> ImageKey:
    return id_key(row["image_id"]), str(row.get("file_name") or "")


def images_meant(
    keys: Iterable[ImageKey], examples: Sequence[Example]
) -> Mapping[ImageKey, list[Example]]:
    """For each key the examples that fit it best, if any do."""
    by_id, by_name = defaultdict(list), defaultdict(list)
    for example in examples:
        by_id[id_key(example.id)].append(example)
        by_name[_base_name(example.file_name)].append(example)

    def find(image_id: str, file_name: str) -> list[Example]:
        if not file_name:
            return by_id[image_id]
        alike = by_name[_base_name(file_name)]
        alike = [e for e in alike if e.file_name == file_name] or alike
        return [e for e in alike if id_key(e.id) == image_id] or alike

    return {key: find(*key) for key in dict.fromkeys(keys)}


def _image_of_each(rows: list[Row], examples: Sequence[Example], path: Path | str) -> list[int]:
    keys = [image_key(row) for row in rows]
    images = images_meant(keys, examples)
    if unknown := [name or image_id for (image_id, name), own in images.items() if len(own) != 1]:
        raise UserError(
            f"{path} has detections for {len(unknown)} image(s) that the data lacks: "
            f"{_some(unknown)}. Check that the results are for this dataset and split."
        )
    places = {example: i for i, example in enumerate(examples)}
    return [places[images[key][0]] for key in keys]


def category_of_each(
    rows: list[Row], categories: Sequence[Category], path: Path | str
) -> list[Category | None]:
    """None for a row that names a class which the data lacks."""
    by_id = {id_key(category.id): category for category in categories}

    def find(category_id: str, name: str) -> Category | None:
        if not name:
            return by_id.get(category_id)
        alike = [c for c in categories if c.name.casefold() == name.casefold()]
        return max(alike, key=lambda c: (c.name == name, id_key(c.id) == category_id), default=None)

    keys = [(id_key(row["category_id"]), str(row.get("category") or "")) for row in rows]
    classes = {key: find(*key) for key in dict.fromkeys(keys)}
    if unknown := [key for key, category in classes.items() if category is None]:
        problem = f"{path} has categories that the data lacks: {_some(n or i for i, n in unknown)}."
        if len(unknown) == len(classes) or not all(name for _, name in unknown):
            known = _some(f"{category.id} ({category.name})" for category in categories)
            raise UserError(f"{problem} The data's are {known}.")
        logger.warning("%s Their detections are left out.", problem)
    return [classes[key] for key in keys]


def _detections(
    rows: list[Row], numbers: NDArray[np.float64], categories: list[Category]
) -> Detections:
    """One image's rows. A link to a row that has been filtered out of the file is dropped."""
    places = {id_key(row["id"]): d for d, row in enumerate(rows) if row.get("id") is not None}
    owners = np.array(
        [places.get(id_key(row.get("attached_to")), NO_OWNER) for row in rows], np.int32
    )
    return Detections(
        boxes=to_corners(numbers[:, :4]),
        scores=numbers[:, 4],
        category_ids=[category.id for category in categories],
        names=[category.name for category in categories],
        attached_to=owners,
        attachment_scores=np.where(owners == NO_OWNER, 0.0, numbers[:, 5]),
    )


def id_key(value: Any) -> str:
    """One spelling for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _base_name(file_name: str) -> str:
    return file_name.replace("\\", "/").rpartition("/")[2].casefold()


def _some(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")

"""COCO JSON, in the layouts of COCO itself, Roboflow, CVAT and Label Studio."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.data.dataset import Category
from ctx_tf.data.images import image_size
from ctx_tf.data.readers.draft import Draft, Notes, Part, Shape, bounds, clean_name, listing
from ctx_tf.data.readers.files import Source, split_in
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import Id

_OTHER_TASKS = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info|labels)_")
_USUAL_NAME = re.compile(r"instances|annotations|^(train|val|valid|test)\.json", re.IGNORECASE)
_COCO_KEY = re.compile(rb'"(annotations|images|categories)"\s*:\s*\[')
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)
_Row = dict[str, Any]


def find(source: Source) -> list[Path]:
    """The annotation files in a source."""
    files = source.with_suffix(".json")
    if source.is_lone:
        return files
    # A damaged file that is named like annotations must be reported, not passed over.
    return [
        file
        for file in files
        if not _OTHER_TASKS.match(file.name)
        and (_USUAL_NAME.search(file.name) or _has_coco_key(file))
    ]


def read(source: Source, files: Sequence[Path], notes: Notes) -> dict[str, Part]:
    by_split = defaultdict(list)
    for file in files:
        by_split[source.split_of(file)].append(file)
    unnamed = by_split.pop(None, [])
    if "train" in by_split:
        for file in unnamed:
            notes.add("Annotation files that name no split, left out", file.name)
    elif unnamed:
        by_split["train"] = unnamed
    parts = {}
    for split, (file, *others) in by_split.items():
        if others:
            raise UserError(
                f"Several annotation files could be the {split} split: {listing([file, *others])}. "
                "Pass one as --data, or name them after their splits (train, val, test)."
            )
        part, stated_splits = _read_file(source, file, notes)
        if len(files) == 1 and stated_splits:
            pairs = list(zip(part.drafts, stated_splits, strict=True))
            return {
                name: replace(part, drafts=[draft for draft, own in pairs if own == name])
                for name in set(stated_splits)
            }
        parts[split if split and not source.is_lone else "train"] = part
    _refuse_borrowed_images(source, parts)
    return parts


def _refuse_borrowed_images(source: Source, parts: dict[str, Part]) -> None:
    """Where a split's images are absent, its names may all lead to namesakes in another split."""
    first: dict[object, tuple[str, Draft]] = {}
    for split, part in parts.items():
        for draft in part.drafts:
            other, twin = first.setdefault(draft.source, (split, draft))
            if other == split or [s.box for s in twin.shapes] == [s.box for s in draft.shapes]:
                continue
            path = Path(str(draft.source))
            if source.split_of(path.parent) and path.exists():
                raise UserError(
                    f"{other} and {split} both lead to {path}, with different boxes. "
                    "Restore the images of the split that it does not belong to."
                )


def _has_coco_key(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(_COCO_KEY.search(stream.read(1 << 20)))


def _read_file(source: Source, file: Path, notes: Notes) -> tuple[Part, list[str]]:
    """A file's content, and its images' splits where each image has a `split` field."""
    content = _load(file, source.is_lone)
    with _blaming(file, "a category"):
        categories = [
            Category(_id(c["id"]), clean_name(c["name"]), clean_name(c.get("supercategory")))
            for c in content.get("categories") or ()
        ]
    drafts = _drafts(source, file, content["images"])
    by_id = {str(draft.id): draft for draft in drafts}
    rows, unknown = content["annotations"] or [], []
    for place, row in enumerate(rows, 1):
        try:
            if draft := by_id.get(str(_id(row["image_id"]))):
                if row.get("bad_mask"):
                    notes.add("Unusable segmentations, left out", draft.file_name)
                draft.shapes.append(_shape(row))
            else:
                unknown.append(row["image_id"])
        except _MALFORMED as error:
            raise _blame(file, f"annotation number {place}", error) from error
    # Repeated image ids are the likelier cause where there are both, and are reported later.
    if unknown and len(by_id) == len(drafts):
        raise UserError(
            f"{file} has annotations for unknown images, with ids: {listing(unknown)}. "
            "List those images, or remove their annotations."
        )
    _refuse_other_box_formats(file, drafts)
    splits = [image.get("split") for image in content["images"]]
    part = Part(str(file), categories, drafts, any("attached_to" in row for row in rows))
    return part, splits if all(s in ("train", "val", "test") for s in splits) else []


def _load(file: Path, is_lone: bool) -> _Row:
    try:
        content = json.loads(file.read_bytes(), object_hook=_compact)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from error
    if is_lone and isinstance(content, dict) and "categories" in content:
        content.setdefault("annotations", [])  # COCO's lists of test images have none.
    for key in ("images", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(key, ""), list):
            raise UserError(
                f'{file} is not a COCO annotation file: it has no "{key}" list. '
                "Export the labels as COCO, YOLO or Pascal VOC."
            )
    return content


@contextmanager
def _blaming(file: Path, what: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise _blame(file, what, error) from error


def _blame(file: Path, what: str, error: Exception) -> UserError:
    fault = f"has no {error} field" if isinstance(error, KeyError) else f"is malformed: {error}"
    return UserError(f"{file}: {what} {fault}.")


def _compact(row: _Row) -> _Row:
    """Packs a segmentation as soon as it is parsed: as lists, polygons take four times the room."""
    if "segmentation" in row:
        try:
            mask = _mask(row["segmentation"]) if row["segmentation"] else None
        except _MALFORMED:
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


def _id(value: Any) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) not in (int, str):
        raise ValueError(f"the id {json.dumps(value)} is neither a whole number nor a string")
    return value


def _drafts(source: Source, file: Path, images: Sequence[_Row]) -> list[Draft]:
    with _blaming(file, "an image"):
        names = [str(image["file_name"]).replace("\\", "/") for image in images]
    split = source.split_of(file) or split_in(file.parent.name)
    index = source.find_images(names, file)
    paths: dict[int, Path] = {}
    for own in {str(image.get("split")) for image in images}:
        places = [i for i, image in enumerate(images) if str(image.get("split")) == own]
        found = index.locate_all([names[i] for i in places], file, split_in(own) or split)
        paths.update(zip(places, found, strict=True))
    drafts = []
    for place, (image, name) in enumerate(zip(images, names, strict=True)):
        path = paths[place]
        with _blaming(file, f"the image {name}"):
            height, width = (round(float(image.get(side) or 0)) for side in ("height", "width"))
            if min(height, width) <= 0:
                height, width = image_size(path)
            drafts.append(Draft(_id(image["id"]), name, path, height, width))
    return drafts


def _shape(row: _Row) -> Shape:
    id_, owner, area = row.get("id"), row.get("attached_to"), row.get("area")
    crowd = row.get("iscrowd")
    return Shape(
        category=_id(row["category_id"]),
        box=_box(row),
        id=None if id_ is None else _id(id_),
        crowd=bool(crowd) and str(crowd).strip().lower() not in ("0", "0.0", "false"),
        area=float(area) if area else None,
        mask=row.get("segmentation"),
        owner=None if owner in (None, "") else _id(owner),
    )


def _box(row: _Row) -> Sequence[float]:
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


def _refuse_other_box_formats(file: Path, drafts: Sequence[Draft]) -> None:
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

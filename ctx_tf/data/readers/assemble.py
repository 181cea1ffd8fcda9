"""Turns drafts into the dataset record, mending what can be mended and refusing the rest."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.coco_writer import unused_ids
from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.data.readers.categories import merge_categories
from ctx_tf.data.readers.draft import Draft, Notes, Part, Shape, listing
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import NO_OWNER, Id

_NOISE = 0.011
"""In pixels. Coordinates written with two decimals may cross the border by this much."""


def assemble(name: str, parts: Mapping[str, Part], notes: Notes) -> Dataset:
    """The dataset that `parts`, keyed by split, make up. Changes their shapes in place."""
    parts = {s: parts[s] for s in ("train", "val", "test") if s in parts and parts[s].drafts}
    if not parts:
        raise UserError(f"{name} lists no images.")
    if len(parts) > 1 and "test" in parts and not any(d.shapes for d in parts["test"].drafts):
        notes.add("Splits without labels, left out", "test")
        del parts["test"]
    categories, labels = merge_categories(parts, notes)
    splits = {split: _examples(part, labels[split], notes) for split, part in parts.items()}
    return Dataset(name, categories, splits, notes.sentences())


def _examples(part: Part, labels: Mapping[str, int], notes: Notes) -> tuple[Example, ...]:
    uses = Counter(str(draft.id) for draft in part.drafts)
    if repeated := [f"{d.id} ({d.file_name})" for d in part.drafts if uses[str(d.id)] > 1]:
        raise UserError(f"{part.origin} repeats image ids: {listing(repeated)}. Give each its own.")
    ids = _AnnotationIds(part, notes)
    examples = []
    for draft in part.drafts:
        shapes = [shape for shape in draft.shapes if _mend(shape, draft, notes)]
        if not shapes:
            notes.add("Images with no objects, kept as background", draft.file_name)
        example = Example(
            id=draft.id,
            file_name=draft.file_name,
            source=draft.source,
            height=draft.height,
            width=draft.width,
            boxes=np.array([shape.box for shape in shapes], np.float64).reshape(-1, 4),
            labels=np.array([labels[str(shape.category)] for shape in shapes], np.int32),
            crowd=np.array([shape.crowd for shape in shapes], np.bool_),
            areas=np.array([shape.area for shape in shapes], np.float64),
            annotation_ids=tuple(ids.take(shape.id) for shape in shapes),
            masks=tuple(shape.mask for shape in shapes),
            owners=_owners(shapes, draft, notes) if part.has_owners else None,
        )
        examples.append(example)
    return tuple(examples)


class _AnnotationIds:
    """Hands back the user's annotation ids, and unused ones in place of the missing or repeated."""

    def __init__(self, part: Part, notes: Notes) -> None:
        self._unused = unused_ids(shape.id for draft in part.drafts for shape in draft.shapes)
        self._seen: set[str] = set()
        self._notes = notes

    def take(self, id_: Id | None) -> Id:
        if id_ is None:
            return next(self._unused)
        if str(id_) in self._seen:
            self._notes.add("Repeated annotation ids, renumbered", id_)
            return next(self._unused)
        self._seen.add(str(id_))
        return id_


def _mend(shape: Shape, draft: Draft, notes: Notes) -> bool:
    """Rights and clips a shape's box and fills in its area. False where nothing is left of it."""
    x1, y1, x2, y2 = shape.box
    if not math.isfinite(x1 + y1 + x2 + y2):
        notes.add("Boxes with missing or infinite coordinates, dropped", draft.file_name)
        return False
    inverted = x2 < x1 or y2 < y1
    if inverted:
        x1, y1, x2, y2 = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    clipped = max(-x1, -y1, x2 - draft.width, y2 - draft.height) > _NOISE
    x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, draft.width), min(y2, draft.height)
    if min(x2 - x1, y2 - y1) < 1e-3:
        notes.add("Boxes that are empty or outside their image, dropped", draft.file_name)
        return False
    if inverted:
        notes.add("Inverted boxes, righted", draft.file_name)
    shape.box, box_area = (x1, y1, x2, y2), (x2 - x1) * (y2 - y1)
    if shape.area is None or not 0 < shape.area < math.inf:
        shape.area = box_area
    if clipped:
        notes.add("Boxes past the border, clipped", draft.file_name)
        shape.area = min(shape.area, box_area)
    if isinstance(shape.mask, dict) and shape.mask["size"] != [draft.height, draft.width]:
        notes.add("Masks of another size than their image, left out", draft.file_name)
        shape.mask = None
    return True


def _owners(kept: Sequence[Shape], draft: Draft, notes: Notes) -> NDArray[np.int32]:
    stated = Counter(str(shape.id) for shape in draft.shapes)
    places = {str(shape.id): place for place, shape in enumerate(kept)}
    owners = np.full(len(kept), NO_OWNER, np.int32)
    for place, shape in enumerate(kept):
        if shape.owner is None:
            continue
        owner = str(shape.owner)
        if stated[owner] != 1 or owner == str(shape.id):
            raise UserError(
                f"Annotation {shape.id} of {draft.file_name} has attached_to {owner}, which must "
                "be null or the id of exactly one other annotation in that image."
            )
        if owner in places:
            owners[place] = places[owner]
        else:
            notes.add("Links to a dropped box, removed", draft.file_name)
    return owners

"""Detections as a COCO results list, and any detector's results as detections."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.results.conventions import refuse_other_box_formats
from ctx_tf.data.results.files import ResultRows, Row, id_key, load_rows
from ctx_tf.data.results.matching import images_meant, known_labels, places_of
from ctx_tf.errors import UserError
from ctx_tf.files import PathLike, local_path
from ctx_tf.structures.detections import NO_OWNER, Detections, Id, Verdict


def to_xywh(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    """[N, 4] corners as COCO's (x, y, width, height)."""
    corners = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def to_rows(
    image_ids: Sequence[Id], file_names: Sequence[str], detections: Sequence[Detections]
) -> list[Row]:
    """The contents of detections.json. Ids run on from 1 through the whole list."""
    firsts = list(accumulate(map(len, detections), initial=1))[:-1]
    images = zip(image_ids, file_names, detections, firsts, strict=True)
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
            **(
                {"verdicts": verdicts}
                if (verdicts := verdicts_of(found, d, found.verdicts))
                else {}
            ),
        }
        for image_id, file_name, found, first in images
        for d, (box, owner) in enumerate(
            zip(to_xywh(found.boxes).tolist(), found.attached_to.tolist(), strict=True)
        )
    ]


def verdicts_of(found: Detections, person: int, items: Iterable[str]) -> dict[str, Row]:
    """The field `verdicts` of a row. Empty for what is no person."""
    return {
        item: verdict_row(found.verdicts[item][person], found.p_lacks[item][person])
        for item in items
        if found.verdicts[item][person] != Verdict.NONE
    }


def verdict_row(verdict: int, p_lacks: float) -> Row:
    return {"verdict": Verdict(verdict).name.lower(), "p_lacks": round(float(p_lacks), 4)}


def read_results(
    path: PathLike,
    categories: Sequence[Category],
    examples: Sequence[Example],
    splits: Mapping[str, Sequence[Example]] | None = None,
    *,
    check_boxes: bool = True,
) -> list[Detections]:
    """The detections of a results file or folder for each example, best first.

    Args:
        splits: The whole dataset. Rows for its other images are passed over.
        check_boxes: Refuse boxes that seem to be in another convention than COCO's.
    """
    results, asked = load_rows(local_path(path)), set(examples)
    related = [e for own in (splits or {}).values() if not asked.isdisjoint(own) for e in own]
    everything = [*examples, *(e for own in (splits or {}).values() for e in own if e not in asked)]
    meant = images_meant(results, everything, related or examples)
    if unknown := [name or id_ for (id_, name), own in meant.items() if not own]:
        raise UserError(
            f"{path} has detections for {len(unknown)} image(s) that the data lacks: "
            f"{listing(unknown, 5)}. Check that the results are for this dataset and split."
        )
    for (id_, name), own in meant.items():
        if len(own) > 1:
            raise UserError(
                f"In {path}, the rows for {name or id_ or 'image_id null'} could be for any of"
                f" {listing((e.file_name for e in own), 5)}. Give each row its image's file_name,"
                " with the folders."
            )
    places = places_of(results, meant)
    if places and places.keys().isdisjoint(related or examples):
        raise UserError(f"{path} has rows only for images of another split. Name that as --split.")
    if check_boxes:
        refuse_other_box_formats(results, places)
    labels = known_labels(results, categories, places)
    kept = ([r for r in places.get(example, ()) if labels[r] >= 0] for example in examples)
    return [
        _detections(results, own, example, [categories[labels[r]] for r in own])
        for example, own in zip(examples, kept, strict=True)
    ]


def _detections(
    results: ResultRows, places: list[int], image: Example, classes: list[Category]
) -> Detections:
    """One image's rows. A link to a row that has been filtered out of the file is dropped."""
    rows, numbers = [results.rows[r] for r in places], results.numbers[places]
    by_id = {id_key(row["id"]): d for d, row in enumerate(rows) if row.get("id") is not None}
    owners = [by_id.get(id_key(row.get("attached_to")), NO_OWNER) for row in rows]
    found = Detections(
        results.corners(places, image),
        numbers[:, 4],
        [category.id for category in classes],
        [category.name for category in classes],
        np.array(owners, np.int32),
        numbers[:, 5],
        *_verdicts(rows, results),
    )
    return found.select(np.argsort(-found.scores, kind="stable"))


def _verdicts(rows: list[Row], results: ResultRows) -> tuple[dict[str, Any], dict[str, Any]]:
    p_lacks: dict[str, Any] = {}
    verdicts: dict[str, Any] = {}
    for d, row in enumerate(rows):
        try:
            for item, fields in (row.get("verdicts") or {}).items():
                if item not in verdicts:
                    p_lacks[item] = np.zeros(len(rows))
                    verdicts[item] = np.full(len(rows), Verdict.NONE, np.int32)
                verdicts[item][d] = Verdict[fields["verdict"].upper()]
                p_lacks[item][d] = fields.get("p_lacks") or 0
        except AttributeError, KeyError, TypeError, ValueError:
            raise UserError(
                f"In {results.path}, verdicts must be like {{'helmet': {{'verdict': 'lacks',"
                f" 'p_lacks': 0.9}}}}, with has, lacks or unsure, and not {row['verdicts']!r:.200}."
            ) from None
    return p_lacks, verdicts

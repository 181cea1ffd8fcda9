"""Who has what, and who lacks what: the rows of people.json and people.csv."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ctx_tf.data.attachments import Roles
from ctx_tf.data.results import to_xywh, verdicts_of
from ctx_tf.structures.detections import Detections

Row = dict[str, Any]

BOX_COLUMNS = ("x", "y", "width", "height")


def shown_items(found: Detections, roles: Roles | None) -> Sequence[str]:
    """The required items or, where there are none, all that the model judges."""
    return (roles.required_items or tuple(found.verdicts)) if roles else ()


def people_rows(found: Detections, roles: Roles, threshold: float, first_id: int = 1) -> list[Row]:
    """A row for each person who scores at least `threshold`, with their items that do.

    A detection's `id` is its place, counted from `first_id`.
    """
    boxes, confident = to_xywh(found.boxes).tolist(), found.scores >= threshold

    def describe(d: int) -> Row:
        score = float(found.scores[d])
        return {"id": first_id + d, "category": found.names[d], "bbox": boxes[d], "score": score}

    return [
        {
            **describe(person),
            "items": [
                {**describe(d), "attachment_score": float(found.attachment_scores[d])}
                for d in np.flatnonzero(confident & (found.attached_to == person)).tolist()
            ],
            **with_lacks(verdicts_of(found, person, shown_items(found, roles)), roles),
        }
        for person in np.flatnonzero(confident).tolist()
        if found.names[person] == roles.person
    ]


def with_lacks(verdicts: dict[str, Row], roles: Roles) -> Row:
    """The fields `lacks`, which holds only required items, and `verdicts`."""
    lacked = [item for item, row in verdicts.items() if row["verdict"] == "lacks"]
    return {"lacks": lacked if roles.required_items else [], "verdicts": verdicts}


def flattened(person: Row) -> Row:
    """A row of people.json with a column for each side of the box and each field of a verdict."""
    box = {side: round(x, 1) for side, x in zip(BOX_COLUMNS, person.get("bbox", ()), strict=False)}
    verdicts = {
        f"{item}_{field}": _spans(value) if isinstance(value, list) else value
        for item, fields in person["verdicts"].items()
        for field, value in fields.items()
    }
    return {**person, **box, **verdicts}


def _spans(spans: list[list[float]]) -> str:
    """In words, since a spreadsheet takes "1-5" for a date."""
    return "; ".join(f"{start:.2f} to {end:.2f} s" for start, end in spans)

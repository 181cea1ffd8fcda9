"""Who has what, and who lacks what: the contents of people.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ctx_tf.data.attachments import Roles
from ctx_tf.data.results import first_row_ids, to_xywh
from ctx_tf.structures.detections import Detections, Id


def people_report(
    image_ids: Sequence[Id],
    file_names: Sequence[str],
    detections: Sequence[Detections],
    roles: Roles,
    threshold: float,
) -> list[dict[str, Any]]:
    """A row for each person who scores at least `threshold`, with their items that do.

    Each `id` is that of the row that `to_rows` gives the same detections.
    """
    report = []
    images = zip(image_ids, file_names, detections, first_row_ids(detections), strict=True)
    for image_id, file_name, everything, first in images:
        found = everything.above(threshold)
        report += [
            {
                "image_id": image_id,
                "file_name": file_name,
                **_describe(found, person, first),
                "items": [
                    {
                        **_describe(found, item, first),
                        "attachment_score": float(found.attachment_scores[item]),
                    }
                    for item in items_of(found, person)
                ],
                "lacks": lacks(found, person, roles),
            }
            for person, name in enumerate(found.names)
            if name == roles.person
        ]
    return report


def items_of(found: Detections, person: int) -> list[int]:
    return np.flatnonzero(found.attached_to == person).tolist()


def lacks(found: Detections, person: int, roles: Roles) -> list[str]:
    """The required items of which none is linked to this person."""
    has = {found.names[item] for item in items_of(found, person)}
    return [name for name in roles.required_items if name not in has]


def _describe(found: Detections, index: int, first_id: int) -> dict[str, Any]:
    return {
        "id": first_id + index,
        "category": found.names[index],
        "bbox": to_xywh(found.boxes[index])[0].tolist(),
        "score": float(found.scores[index]),
    }

"""One image's detections as other libraries hold them. None is imported to read them. N boxes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.readers.draft import clean_name
from ctx_tf.data.results.conventions import Writer
from ctx_tf.data.results.files import Kind, Row
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import Detections, Verdict


class Record(NamedTuple):
    boxes: NDArray[np.float64]
    """[N, 4] as (x1, y1, x2, y2) in pixels."""
    scores: NDArray[np.float64]
    kinds: list[Kind]
    rows: list[Row]
    """Fields to give back with each detection. Empty where there are none."""
    writer: Writer
    classes: Sequence[str] = ()
    """All that the detector has, where the record says so."""


def is_record(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "boxes") or hasattr(value, "xyxy")


def read_record(record: Any) -> Record:
    """Takes Ultralytics' Results, supervision's Detections, torchvision's dict, or our own."""
    try:
        fields = _fields(record)
        boxes = checked_boxes(fields["boxes"])
        ids = _listed(fields.get("category_ids", fields.get("labels")))
        ids = [int(id_) if isinstance(id_, float) and id_.is_integer() else id_ for id_ in ids]
        names = fields.get("names")
        classes = list(map(clean_name, names.values())) if isinstance(names, Mapping) else []
        names = [names[id_] for id_ in ids] if isinstance(names, Mapping) else _listed(names)
        if "labels" in fields and not names and all(isinstance(id_, str) for id_ in ids):
            ids, names = [], ids
        scores, tracks = np.array(_listed(fields["scores"]), float), _listed(fields.get("tracks"))
        if scores.shape != (len(boxes),) or {len(ids), len(names), 0} != {len(boxes), 0}:
            raise ValueError
    except AttributeError, KeyError, TypeError, ValueError:
        raise UserError(
            "An image's results need boxes [N, 4], N scores, and N names or category_ids. Those of"
            " Ultralytics, supervision and torchvision are taken as they are."
        ) from None
    kinds = [
        (ids[n] if ids else None, clean_name(names[n]) if names else "") for n in range(len(boxes))
    ]
    rows = [{"track_id": int(track)} for track in tracks]
    writer: Writer = "torchvision" if "labels" in fields else "unknown"
    return Record(boxes, scores, kinds, rows, writer, classes)


def _fields(record: Any) -> Mapping[str, Any]:
    if isinstance(record, Mapping):
        return record
    if hasattr(record, "xyxy"):
        unscored = record.confidence is None
        return {
            "boxes": record.xyxy,
            "scores": np.ones(len(record.xyxy)) if unscored else record.confidence,
            "category_ids": record.class_id,
            "names": record.data.get("class_name"),
            "tracks": record.tracker_id,
        }
    if hasattr(boxes := record.boxes, "xyxy"):
        return {
            "boxes": boxes.xyxy,
            "scores": boxes.conf,
            "category_ids": boxes.cls,
            "names": record.names,
            "tracks": getattr(boxes, "id", None),
        }
    return vars(record)


def _listed(values: Any) -> list[Any]:
    """`tolist` also takes a PyTorch tensor off its GPU and its gradient."""
    return list(values.tolist() if hasattr(values, "tolist") else () if values is None else values)


def checked_boxes(boxes: Any) -> NDArray[np.float64]:
    with suppress(TypeError, ValueError):
        array = np.array(_listed(boxes), np.float64)
        array = array if array.size else array.reshape(0, 4)
        if (
            array.shape[1:] == (4,)
            and np.isfinite(array).all()
            and (array[:, 2:] >= array[:, :2]).all()
        ):
            return array
    raise UserError(
        "An image's boxes must be [N, 4] as corners (x1, y1, x2, y2), in finite pixels."
    )


def to_supervision(found: Detections, rows: Any = ()) -> Any:
    """supervision's `Detections`, in the same order. `rows` may give each a `track_id`.

    Its `data` has `class_name`, `attached_to`, `attachment_score` and, for each item,
    `ITEM_verdict` ("" for what is no person) and `ITEM_p_lacks`.
    """
    try:
        import supervision
    except ImportError:
        raise UserError("This needs supervision: pip install supervision") from None
    data: dict[str, Any] = {
        "class_name": np.array(found.names, str),
        "attached_to": np.array(found.attached_to),
        "attachment_score": np.array(found.attachment_scores),
    }
    for item, verdicts in found.verdicts.items():
        words = ["" if v == Verdict.NONE else Verdict(v).name.lower() for v in verdicts]
        data[f"{item}_verdict"] = np.array(words, str)
        data[f"{item}_p_lacks"] = np.array(found.p_lacks[item])
    ids: Any = found.category_ids
    if not all(isinstance(id_, int | np.integer) for id_ in ids):
        ids = np.unique(data["class_name"], return_inverse=True)[1]
    tracks = [row.get("track_id", -1) for row in rows]
    return supervision.Detections(
        xyxy=np.array(found.boxes),
        confidence=np.array(found.scores),
        class_id=np.array(ids, int),
        tracker_id=np.array(tracks, int) if max(tracks, default=-1) >= 0 else None,
        data=data,
    )

"""How a detector wrote its boxes and numbered its classes. N rows.

Labels settle it where there are any: the right reading is the one that agrees with them.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle_api

from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.names import class_key
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.results.files import ResultRows, id_key, to_corners
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

Places = Mapping[Example, list[int]]
"""Each image's rows."""
Writer = Literal["unknown", "yolo_txt", "ultralytics_json", "torchvision"]

_OWN, _FROM_0, _FROM_1 = "as the classes' own ids", "counted from 0", "counted from 1"
_COCO_CLASSES, _COCO_LAST_ID = 80, "90"
_SURVEYED_IMAGES, _SURVEYED_ROWS = 500, 50
_MOST_OUTSIDE = 0.1
_CORNERS = "corners (x1, y1, x2, y2)"
_AS_XYWH = {
    _CORNERS: lambda b: np.hstack([b[:, :2], b[:, 2:] - b[:, :2]]),
    "corners (y1, x1, y2, x2)": lambda b: np.hstack([b[:, 1::-1], b[:, :1:-1] - b[:, 1::-1]]),
    "a centre and a size": lambda b: np.hstack([b[:, :2] - b[:, 2:] / 2, b[:, 2:]]),
}


def hits(
    results: ResultRows, places: Places, reading: str | None = None
) -> list[tuple[int, int, float]]:
    """On a sample, the row that covers each object best: (row, object's label, IoU from 0.5)."""
    found = []
    labelled = [(e, own) for e, own in places.items() if len(e.labels) and own]
    for example, own in labelled[:: len(labelled) // _SURVEYED_IMAGES + 1]:
        best = [own[n] for n in np.argsort(-results.scores[own], kind="stable")[:_SURVEYED_ROWS]]
        boxes = _AS_XYWH[_CORNERS](results.corners(best, example))
        boxes = _AS_XYWH[reading](boxes) if reading else boxes
        objects = _AS_XYWH[_CORNERS](example.boxes)
        ious = rle_api.iou(boxes, objects, [False] * len(objects))
        found += [
            (best[n], int(example.labels[g]), float(ious[n, g]))
            for g, n in enumerate(ious.argmax(axis=0))
            if ious[n, g] >= 0.5
        ]
    return found


def agreement(results: ResultRows, places: Places, reading: str | None = None) -> float:
    """About how many objects the rows cover. A loose fit counts for little."""
    return sum(iou**2 for *_, iou in hits(results, places, reading))


def refuse_other_box_formats(results: ResultRows, places: Places) -> None:
    """Scoring or clipping would turn boxes in another convention into plausible, wrong ones."""
    if results.is_yolo or not any(places.values()):
        return
    raw = results.numbers[[r for own in places.values() for r in own], :4]
    sizes = np.array([(e.width, e.height) for e, own in places.items() for _ in own])
    own = agreement(results, places)
    others = {reading: agreement(results, places, reading) for reading in _AS_XYWH}
    other = max(others, key=others.__getitem__)
    least = max(0.9, min(len(raw), sum(len(e.labels) for e in places), _SURVEYED_IMAGES) / 5)
    are_corners = (raw[:, 2:] >= raw[:, :2]).all() and (raw[:, 2:] <= sizes * 1.05).mean() > 0.95
    leaving = (to_corners(raw)[:, 2:] > sizes * 1.05).any(axis=1).mean()
    outside = (raw[:, :2] + raw[:, 2:] / 2 > sizes).any(axis=1).sum()
    if are_shares(raw) and not own:
        problem = "look like shares of the image"
    elif others[other] > max(1.5 * own, least):
        problem = f"look like {other}"
    elif are_corners and leaving > _MOST_OUTSIDE and others[_CORNERS] >= own:
        problem = f"look like {_CORNERS}"
    elif outside > max(1, _MOST_OUTSIDE * len(raw)) and own < least:
        problem = f"lie mostly off their images: {outside} of {len(raw)}"
    else:
        return
    raise UserError(
        f"The boxes in {results.path} {problem}. They must be [x, y, width, height] in the"
        " original's pixels, from the top left corner."
    )


def are_shares(boxes: NDArray[np.float64]) -> bool:
    return bool(boxes.size and 0 < boxes.max() <= 1.5 and (boxes % 1).any())


def writer_of(results: ResultRows) -> Writer:
    """Ultralytics' predictions.json has each file's name, and its stem as the image's id."""
    if results.is_yolo:
        return "yolo_txt"
    stems = (name.rpartition(".")[0] == id_ != "" for id_, name in results.by_image)
    return "ultralytics_json" if all(stems) else "unknown"


def number_classes(
    ids: Collection[str],
    categories: Sequence[Category],
    source: object,
    writer: Writer,
    votes: Counter[tuple[str, int]] | None = None,
) -> dict[str, int]:
    """The index in `categories` of each class id that has no name.

    Args:
        votes: How often a row with an id covers an object with a label. None for a model's classes,
            where nothing tells two numberings apart, so that doubt is refused.
    """
    own = [id_key(category.id) for category in categories]
    numberings = {_OWN: own, _FROM_0: range(len(own)), _FROM_1: range(1, len(own) + 1)}
    tables = {how: {str(n): k for k, n in enumerate(table)} for how, table in numberings.items()}
    fitting = {how: {i: t[i] for i in ids} for how, t in tables.items() if t.keys() >= {*ids}}
    usual = _FROM_0 if writer == "yolo_txt" else _OWN
    if writer == "torchvision" and "0" in own:  # Its 0 is the background.
        usual = _FROM_1
    how = _by_votes(fitting, usual, votes, writer) if votes else usual
    whose = "model" if votes is None else "data"
    known = listing(f"{category.id} ({category.name})" for category in categories)
    cure = (
        "YOLO counts classes from 0, Ultralytics' predictions.json from 1, and COCO from 1 with"
        " gaps. Give each row its class's name"
        + (
            ", or pass the detector's data.yaml or annotation file as --data." * (votes is None)
            or "."
        )
    )
    if how not in fitting:
        raise UserError(
            f"{source} has category ids that the {whose} lacks:"
            f" {listing(sorted({*ids} - tables[how].keys()))}. The {whose}'s are {known}. {cure}"
        )
    if votes is None and (rival := _rival(fitting, categories, writer)):
        id_ = next(i for i in sorted(ids) if rival[i] != fitting[how][i])
        names = (categories[table[id_]].name for table in (fitting[how], rival))
        raise UserError(f"In {source}, class {id_} could be {' or '.join(names)}. {cure}")
    if ids and (fitting[how] != fitting.get(_OWN) or (votes is None and writer == "yolo_txt")):
        read = listing(f"{i} as {categories[k].name}" for i, k in sorted(fitting[how].items()))
        logger.warning("The class ids in %s are read %s: %s.", source, how, read)
    return fitting[how]


def _by_votes(
    fitting: Mapping[str, Mapping[str, int]],
    usual: str,
    votes: Counter[tuple[str, int]],
    writer: Writer,
) -> str:
    """Another numbering than the usual one needs most votes, and more than a few mistakes give."""
    support = {how: [votes[pair] for pair in table.items()] for how, table in fitting.items()}
    best = max(support, key=lambda how: sum(support[how]), default=usual)
    count, classes = sum(support.get(best, ())), np.count_nonzero(support.get(best, ()))
    is_clear = count > votes.total() / 3 and count > 2 * sum(support.get(usual, ()))
    is_enough = usual not in fitting or writer == "ultralytics_json" or classes > 1 or count >= 5
    return best if is_clear and is_enough else usual


def _rival(
    fitting: Mapping[str, Mapping[str, int]], categories: Sequence[Category], writer: Writer
) -> Mapping[str, int] | None:
    """A numbering that is as likely as the model's own, and names other classes."""
    is_coco = len(categories) == _COCO_CLASSES and id_key(categories[-1].id) == _COCO_LAST_ID
    own = fitting.get(_OWN, {})
    if writer == "ultralytics_json" and fitting.get(_FROM_1, own) != own:
        return fitting[_FROM_1]
    # With people among them, COCO's ids have a 1, and YOLO's a 0, which COCO lacks.
    has_people = any(class_key(categories[k].name) == "person" for k in own.values())
    return fitting.get(_FROM_0) if writer == "unknown" and is_coco and not has_people else None

"""COCO box scores, and the matches behind them.

hotcoco does the work; a test holds it equal to pycocotools. It is given ids of our own, counted
from 1, so that the user's may be anything.

I images, C classes, N detections in all, T overlap thresholds.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle_api

from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.results import to_xywh
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import Detections

IOUS = tuple(np.linspace(0.5, 0.95, 10))
RECALLS = np.linspace(0.0, 1.0, 101)
AREAS = {"": (0.0, 1e10), "s": (0.0, 32.0**2), "m": (32.0**2, 96.0**2), "l": (96.0**2, 1e10)}
"""COCO's ranges of object area, by the suffix that they give a score's name."""
UNMATCHED = -1
MAX_DETECTIONS = 100


@dataclass(frozen=True, eq=False)
class Matches:
    """Every scored detection, in falling order of score, and the object that it found."""

    image: NDArray[np.int64]
    """[N] index into the examples."""
    index: NDArray[np.int64]
    """[N] index into that image's detections."""
    label: NDArray[np.int64]
    score: NDArray[np.floating]
    found: NDArray[np.int64]
    """[T, N] index into that image's objects, or UNMATCHED."""
    ignored: NDArray[np.bool_]
    """[T, N] marks detections that are neither right nor wrong, such as those on a crowd."""
    objects: NDArray[np.int64]
    """[I, C] how many objects there are to find."""

    @property
    def right(self) -> NDArray[np.bool_]:
        return (self.found != UNMATCHED) & ~self.ignored

    @property
    def wrong(self) -> NDArray[np.bool_]:
        return (self.found == UNMATCHED) & ~self.ignored


def score(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    max_detections: int = MAX_DETECTIONS,
) -> dict[str, Any]:
    """COCO's twelve box scores, AP50s and "per_class": fractions, or None with nothing to find.

    As in pycocotools, `max_detections` counts for each image and class. It also names the third
    recall: AR1, AR10, AR100. Detections of other classes than `categories` are left out.
    """
    limits = sorted({min(1, max_detections), min(10, max_detections), max_detections})
    table = _flatten(categories, examples, detections)
    scorer = _scorer(categories, examples, table, IOUS, list(AREAS), limits)
    scorer.accumulate()
    precision = scorer.eval["precision"][..., -1]  # [T, recall, C, area]
    recall = scorer.eval["recall"]  # [T, C, area, limit]
    sizes = list(enumerate(AREAS))[1:]

    def precisions(table: NDArray[np.float64]) -> dict[str, float | None]:
        return {
            "AP": _mean(table[..., 0]),
            "AP50": _mean(table[0, ..., 0]),
            "AP75": _mean(table[5, ..., 0]),
            **{f"AP{size}": _mean(table[..., a]) for a, size in sizes},
            "AP50s": _mean(table[0, ..., 1]),
        }

    return {
        **precisions(precision),
        **{f"AR{limit}": _mean(recall[:, :, 0, m]) for m, limit in enumerate(limits)},
        **{f"AR{size}": _mean(recall[:, :, a, -1]) for a, size in sizes},
        "per_class": {
            name: precisions(precision[:, :, k]) for k, name in enumerate(class_names(categories))
        },
    }


def class_names(categories: Sequence[Category]) -> list[str]:
    """A distinct name for each class: one that several share is followed by the id."""
    uses = Counter(category.name for category in categories)
    return [c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in categories]


def match(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    ious: Sequence[float] = (0.5,),
    size: str = "",
    max_detections: int | None = None,
    only: Collection[str] | None = None,
) -> Matches:
    """Matches detections to the objects of one size (a key of AREAS), by COCO's rules.

    With `only`, the detections of classes with other names are left out.
    """
    table = _flatten(categories, examples, detections, only)
    limit = max(map(len, detections), default=0) + 1 if max_detections is None else max_detections
    cells = [c for c in _scorer(categories, examples, table, ious, [size], [limit]).evalImgs if c]

    def gather(key: str) -> NDArray[np.int64]:
        values = [[v for cell in cells for v in cell[key][t]] for t in range(len(ious))]
        return np.array(values, np.int64)

    cells = [cell for cell in cells if cell["dtIds"]]
    rows = np.array([i for cell in cells for i in cell["dtIds"]], np.int64) - 1
    order = np.lexsort((rows, _image_ids(examples)[table.image[rows]], -table.score[rows]))
    rows, object_ids = rows[order], gather("dtMatches")[:, order]
    first_object = np.cumsum([1, *(len(example.labels) for example in examples)])
    found = np.where(object_ids > 0, object_ids - first_object[table.image[rows]], UNMATCHED)
    return Matches(
        table.image[rows],
        table.index[rows],
        table.label[rows],
        table.score[rows],
        found,
        gather("dtIgnore")[:, order].astype(bool),
        _count_objects(examples, len(categories), size),
    )


def overlaps(
    first: NDArray[np.floating], second: NDArray[np.floating], of_first: bool = False
) -> NDArray[np.float64]:
    """Each pair of boxes' intersection over their union, or with `of_first` over the first."""
    ious = rle_api.iou(to_xywh(first), to_xywh(second), [of_first] * len(second))
    return np.reshape(ious, (len(first), len(second)))


def ignoring(example: Example, objects: NDArray[np.bool_]) -> Example:
    """The example with the marked objects made neither a hit to find nor a miss to overlook."""
    return replace(example, areas=np.where(objects, 2 * AREAS[""][1], example.areas))


@dataclass(frozen=True, eq=False)
class _Table:
    """The detections of every image, a row each."""

    image: NDArray[np.int64]
    index: NDArray[np.int64]
    label: NDArray[np.int64]
    score: NDArray[np.floating]
    boxes: NDArray[np.floating]


def _flatten(
    categories: Sequence[Category],
    examples: Sequence[Example],
    detections: Sequence[Detections],
    only: Collection[str] | None = None,
) -> _Table:
    labels = {c.id: k for k, c in enumerate(categories) if only is None or c.name in only}
    places = [
        (i, d, labels.get(category_id, -1))
        for i, (_, found) in enumerate(zip(examples, detections, strict=True))
        for d, category_id in enumerate(found.category_ids)
    ]
    image, index, label = np.array(places, np.int64).reshape(-1, 3).T
    scores = np.concatenate([np.empty(0), *(found.scores for found in detections)])
    boxes = np.concatenate([np.empty((0, 4)), *(found.boxes for found in detections)])
    kept = label >= 0
    return _Table(image[kept], index[kept], label[kept], scores[kept], boxes[kept])


def _image_ids(examples: Sequence[Example]) -> NDArray[np.int64]:
    """Ids from 1 that sort as the user's numbers do, because tied scores are ranked by image id."""
    keys = [example.id if isinstance(example.id, int) else 0 for example in examples]
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__)) + 1


def _scorer(
    categories: Sequence[Category],
    examples: Sequence[Example],
    table: _Table,
    ious: Sequence[float],
    sizes: list[str],
    limits: list[int],
) -> Any:
    if limits[0] < 1:
        raise UserError(f"The detection limit must be at least 1, not {limits[0]}.")
    image_ids = _image_ids(examples)
    objects = [
        {"image_id": i, "category_id": label + 1, "bbox": box, "area": area, "iscrowd": int(crowd)}
        for i, e in zip(image_ids.tolist(), examples, strict=True)
        for label, box, area, crowd in zip(
            e.labels.tolist(), to_xywh(e.boxes).tolist(), e.areas.tolist(), e.crowd, strict=True
        )
    ]
    truth = hotcoco.COCO(
        {
            "images": [
                {"id": i, "width": e.width, "height": e.height}
                for i, e in zip(image_ids.tolist(), examples, strict=True)
            ],
            "categories": [{"id": k, "name": str(k)} for k in range(1, len(categories) + 1)],
            "annotations": [{"id": i, **fields} for i, fields in enumerate(objects, 1)],
        }
    )
    columns = [image_ids[table.image], to_xywh(table.boxes), table.score, table.label + 1]
    scorer = hotcoco.COCOeval(truth, truth.load_res(np.column_stack(columns)), "bbox")
    scorer.params.iou_thrs = [float(iou) for iou in ious]
    scorer.params.area_rng = [list(AREAS[size]) for size in sizes]
    scorer.params.area_rng_lbl = [size or "all" for size in sizes]
    scorer.params.max_dets = limits
    scorer.evaluate()
    return scorer


def _count_objects(examples: Sequence[Example], classes: int, size: str) -> NDArray[np.int64]:
    least, most = AREAS[size]
    counts = [
        np.bincount(e.labels[~e.crowd & (e.areas >= least) & (e.areas <= most)], minlength=classes)
        for e in examples
    ]
    return np.array(counts, np.int64).reshape(len(examples), classes)


def _mean(values: NDArray[np.float64]) -> float | None:
    defined = values[values >= 0]
    return float(defined.mean()) if defined.size else None

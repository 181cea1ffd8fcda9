"""Another detector's results, from a COCO results file or from memory. N boxes."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Category, Dataset
from ctx_tf.data.proposals import refuse_strays
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.results import Row, id_key, image_key, load_rows, to_corners
from ctx_tf.errors import UserError
from ctx_tf.inference.external.matching import examples_of, match_images
from ctx_tf.structures.detections import Detections, Id

logger = logging.getLogger(__name__)

MAX_ROWS = 1000
"""The most detections of an image that are linked. Linking compares each with every other."""

Kind = tuple[Any, str]
"""A row's category id and name. It may lack either."""
Finder = Callable[[Kind], tuple[int, Category]]


class Theirs(NamedTuple):
    """Another detector's results for one image, in its own order."""

    boxes: NDArray[np.float64]
    scores: NDArray[np.float64]
    category_ids: list[Id]
    names: list[str]
    labels: NDArray[np.int32]
    """[N] the model's class indices, and -1 for a class that it lacks."""
    rows: Sequence[Row] = ()
    """As their file has them."""

    def revised(self, padded: Any, items: Sequence[str]) -> tuple[Detections, Sequence[Row]]:
        """With the scores, links and verdicts of the model's padded output, in the same order."""
        count = len(self.scores)
        found = Detections(
            self.boxes,
            np.where(self.labels < 0, self.scores, padded.scores[:count]),
            self.category_ids,
            self.names,
            padded.owners[:count],
            padded.owner_scores[:count],
            dict(zip(items, padded.p_lacks[:count].T, strict=False)),
            dict(zip(items, padded.verdicts[:count].T, strict=False)),
        )
        return found, self.rows


def theirs_from_record(record: Any, categories: Sequence[Category]) -> Theirs:
    """Takes a mapping or object with `boxes`, `scores`, and `names` or `category_ids`."""
    fields = record if isinstance(record, Mapping) else getattr(record, "__dict__", {})
    try:
        boxes, scores = checked_boxes(fields["boxes"]), np.asarray(fields["scores"], np.float64)
        ids, names = (np.asarray(fields.get(k, ()), object) for k in ("category_ids", "names"))
        if scores.shape != (len(boxes),) or {len(ids), len(names), 0} != {len(boxes), 0}:
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise UserError(
            "An image's results need boxes [N, 4], N scores, and N names or category_ids."
        ) from None
    kinds = [
        (ids[n] if len(ids) else None, str(names[n]) if len(names) else "")
        for n in range(len(boxes))
    ]
    return _theirs(boxes, scores, kinds, _class_finder(kinds, categories, "results"), "results")


def checked_boxes(boxes: Any) -> NDArray[np.float64]:
    with suppress(TypeError, ValueError):
        array = np.asarray(boxes, np.float64)
        array = array if array.size else array.reshape(0, 4)
        if (
            array.shape[1:] == (4,)
            and np.isfinite(array).all()
            and (array[:, 2:] >= array[:, :2]).all()
        ):
            return array
    raise UserError("An image's boxes must be [N, 4] as (x1, y1, x2, y2), in finite pixels.")


def read_theirs(
    path: Path, images: Sequence[Path], categories: Sequence[Category], dataset: Dataset | None
) -> list[Theirs]:
    """Each image's rows of a COCO results file. `dataset` says what their ids stand for."""
    rows, numbers = load_rows(path, {})
    boxes = to_corners(numbers[:, :4])
    names = {id_key(c.id): c.name for c in dataset.categories} if dataset else {}
    kinds = [
        (row["category_id"], str(row.get("category") or names.get(id_key(row["category_id"]), "")))
        for row in rows
    ]
    if dataset and (unnamed := {id_key(id_) for id_, name in kinds if not name}):
        raise UserError(f"{path} has category ids that --data lacks: {listing(sorted(unnamed))}.")
    by_key = defaultdict(list)
    for r, row in enumerate(rows):
        by_key[image_key(row)].append(r)
    keys = match_images(by_key, images, dataset, path)
    places = [by_key[key] if key else [] for key in keys]
    refuse_strays(path, {e: boxes[places[i]] for i, e in examples_of(images, keys).items()})
    find = _class_finder(kinds, categories, path)
    return [
        _theirs(
            boxes[own], numbers[own, 4], [kinds[r] for r in own], find, f"{path}, {image.name}"
        )._replace(rows=[rows[r] for r in own])
        for image, own in zip(images, places, strict=True)
    ]


def _class_finder(kinds: Sequence[Kind], categories: Sequence[Category], source: object) -> Finder:
    """From a kind to its class index, or -1, and the category to report. A name outranks an id."""
    by_id = {id_key(category.id): k for k, category in enumerate(categories)}
    by_name = {category.name.casefold(): k for k, category in enumerate(categories)}
    by_name |= {category.name: k for k, category in enumerate(categories)}

    def find(kind: Kind) -> tuple[int, Category]:
        id_, name = kind
        k = by_name.get(name, by_name.get(name.casefold(), -1)) if name else by_id[id_key(id_)]
        known = categories[k] if k >= 0 else Category(name, name)
        return k, known if id_ is None else replace(known, id=id_)

    known = listing([f"{category.id} ({category.name})" for category in categories])
    if strange := sorted({id_key(id_) for id_, name in kinds if not name} - by_id.keys()):
        raise UserError(
            f"{source} has category ids that the model lacks: {listing(strange)}. The model's are"
            f" {known}. If your detector numbers its classes in its own way, give each row a"
            ' "category" name, or pass its annotation file as --data.'
        )
    if lacking := sorted(n for n in {name for _, name in kinds if name} if find((None, n))[0] < 0):
        logger.warning("The model lacks %s. Those rows are kept unchanged.", listing(lacking))
    return find


def _theirs(
    boxes: NDArray[np.float64],
    scores: NDArray[np.float64],
    kinds: Sequence[Kind],
    find: Finder,
    source: str,
) -> Theirs:
    if len(scores) > MAX_ROWS:
        raise UserError(
            f"{source}: {len(scores)} detections in one image, and the limit is {MAX_ROWS}. "
            "Keep the best."
        )
    for score in scores[~((scores >= 0) & (scores <= 1))]:
        raise UserError(f"{source}: a detection scores {score:g}. Scores must be from 0 to 1.")
    classes = [find(kind) for kind in kinds]
    ids, names = [c.id for _, c in classes], [c.name for _, c in classes]
    return Theirs(boxes, scores, ids, names, np.array([k for k, _ in classes], np.int32))

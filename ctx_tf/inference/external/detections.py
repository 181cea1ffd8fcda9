"""Another detector's results, from files or from memory, in a model's classes. N boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Category, Dataset
from ctx_tf.data.names import class_key
from ctx_tf.data.results import conventions
from ctx_tf.data.results.files import Kind, Row, id_key, load_rows
from ctx_tf.data.results.matching import label_table, labels_of, places_of
from ctx_tf.errors import UserError
from ctx_tf.inference.external.libraries import Record, read_record
from ctx_tf.inference.external.matching import examples_of, labelled_images, match_images
from ctx_tf.structures.detections import NO_OWNER, Detections

MAX_ROWS = 1000
"""The most detections of an image that are linked. Linking compares each with every other."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ExternalDetections(Detections):
    """Another detector's results for one image, in its own order."""

    labels: NDArray[np.int32]
    """[N] the model's class indices, and -1 for a class that it lacks."""
    rows: Sequence[Row]
    """As their file has them."""
    classes: Sequence[str]
    """All that the detector is known to have, in this image or not."""

    def plain(self) -> Detections:
        return Detections(**{f.name: getattr(self, f.name) for f in fields(Detections)})

    def revised(self, padded: Any) -> Detections:
        """With the scores and links of the model's padded output, in the same order."""
        return replace(
            self.plain(),
            scores=np.where(self.labels < 0, self.scores, padded.scores[: len(self)]),
            attached_to=padded.owners[: len(self)],
            attachment_scores=padded.owner_scores[: len(self)],
        )


def from_memory(
    entries: Sequence[Any], categories: Sequence[Category], dataset: Dataset | None
) -> list[ExternalDetections]:
    """Takes what `read_record` takes, for each image. `dataset` says what class ids stand for."""
    records = [read_record(entry) for entry in entries]
    if conventions.are_shares(np.concatenate([np.zeros((0, 4)), *(r.boxes for r in records)])):
        raise UserError(
            "The boxes in `results` look like shares of the image. They must be corners"
            " (x1, y1, x2, y2) in the original's pixels."
        )
    names = {id_key(c.id): c.name for c in dataset.categories} if dataset else {}
    for record in records:
        record.kinds[:] = [(i, name or names.get(id_key(i), "")) for i, name in record.kinds]
    known = [*names.values(), *(name for record in records for name in record.classes)]
    return _in_classes(records, categories, "`results`", [(None, name) for name in known])


def from_files(
    path: Path, images: Sequence[Path], categories: Sequence[Category], dataset: Dataset | None
) -> list[tuple[ExternalDetections, list[int]]]:
    """Each image's rows and their places in a file or folder. `dataset` says what ids stand for."""
    results = load_rows(path)
    meant = labelled_images(results, dataset)
    if dataset:
        labels = labels_of(results, dataset.categories, places_of(results, meant or {}))
        pairs = zip(results.kinds, labels, strict=True)
        named = [(id_, name or dataset.categories[k].name) for (id_, name), k in pairs]
        results = replace(results, kinds=named)
    keys = match_images(results.by_image, images, meant, path)
    places = [results.by_image[key] if key else [] for key in keys]
    examples = examples_of(images, keys)
    conventions.refuse_other_box_formats(results, {e: places[i] for i, e in examples.items()})
    writer = conventions.writer_of(results)
    records = [
        Record(
            results.corners(own, examples[i]) if i in examples else np.zeros((len(own), 4)),
            results.scores[own],
            [results.kinds[r] for r in own],
            [results.rows[r] for r in own],
            writer,
        )
        for i, own in enumerate(places)
    ]
    known = [(None, category.name) for category in dataset.categories] if dataset else []
    found = _in_classes(records, categories, path, [*results.kinds, *known])
    return list(zip(found, places, strict=True))


def _in_classes(
    records: Sequence[Record],
    categories: Sequence[Category],
    source: object,
    other_kinds: Sequence[Kind],
) -> list[ExternalDetections]:
    """A name outranks an id. All ids count in telling how the classes are numbered."""
    every = [*(kind for record in records for kind in record.kinds), *other_kinds]
    kinds = dict.fromkeys((id_key(id_), name) for id_, name in every)
    bare = {id_ for id_, name in kinds if not name}
    writer: conventions.Writer = next(
        (record.writer for record in records if record.kinds), "unknown"
    )
    numbered = conventions.number_classes(bare, categories, source, writer) if bare else {}
    table = label_table(kinds, categories, numbered)
    spellings: dict[str, str] = {}
    names = {
        kind: categories[k].name if k >= 0 else spellings.setdefault(class_key(kind[1]), kind[1])
        for kind, k in table.items()
    }
    # Bare ids are in the model's numbering, so the detector has the model's classes.
    classes = tuple(dict.fromkeys([*names.values(), *(c.name for c in categories if bare)]))

    def convert(place: int, record: Record) -> ExternalDetections:
        boxes, scores, count = record.boxes, record.scores, len(record.scores)
        if count > MAX_ROWS:
            raise UserError(
                f"{source} has {count} detections for image {place}, and the limit is {MAX_ROWS}."
                " Keep the best."
            )
        for score in scores[~((scores >= 0) & (scores <= 1))]:
            raise UserError(f"{source}: a detection scores {score:g}. Scores must be from 0 to 1.")
        labels = [table[id_key(id_), name] for id_, name in record.kinds]
        own = [names[id_key(id_), name] for id_, name in record.kinds]
        ids = [
            id_ if id_ is not None else categories[k].id if k >= 0 else name
            for (id_, name), k in zip(record.kinds, labels, strict=True)
        ]
        return ExternalDetections(
            boxes,
            scores,
            ids,
            own,
            np.full(count, NO_OWNER, np.int32),
            np.zeros(count),
            labels=np.array(labels, np.int32),
            rows=record.rows,
            classes=classes,
        )

    return [convert(place, record) for place, record in enumerate(records, 1)]

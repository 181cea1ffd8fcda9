"""The boxes that come with the images of a prediction: proposals or another detector's results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ctx_tf.data.dataset import Dataset, Proposed
from ctx_tf.data.proposals import with_proposals
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.results import ImageKey, image_key, load_rows
from ctx_tf.errors import UserError
from ctx_tf.inference.external.detections import (
    Theirs,
    checked_boxes,
    read_theirs,
    theirs_from_record,
)
from ctx_tf.inference.external.matching import example_of, examples_of, match_images
from ctx_tf.models.storage import TrainedDetector
from ctx_tf.structures.detections import Id


class Given(NamedTuple):
    boxes: Proposed | Theirs | None = None
    image_id: Id | None = None
    """The id that the boxes' file gives the image."""


def read_given(
    model: TrainedDetector,
    images: Sequence[Any],
    proposals: Any,
    box_order: str | None,
    results: Any,
    data: str | os.PathLike[str] | None,
) -> list[Given]:
    """Each image's boxes. `Predictor.predict` describes the arguments."""
    takes_boxes = model.detector.takes_boxes
    if results is not None and proposals is not None:
        raise UserError("Pass either --results or --proposals, not both.")
    if proposals is not None and not takes_boxes:
        raise UserError(
            "This model finds its own boxes, so it takes no --proposals. To add links and context"
            " to another detector's results, pass them as --results."
        )
    if proposals is None and results is None and takes_boxes:
        raise UserError("This model was trained on boxes from files. Pass them as --proposals.")
    if proposals is None and (box_order or (data and results is None)):
        raise UserError("--box_order goes with --proposals, and --data with that or --results.")
    source = proposals if results is None else results
    if source is None:
        return [Given()] * len(images)
    entries = [source] if _is_path(source) else list(source)
    if not entries or not all(map(_is_path, entries)):
        if len(entries) != len(images):
            raise UserError(f"There are {len(images)} images, but boxes for {len(entries)}.")
        return [Given(_from_memory(model, entry, results is not None)) for entry in entries]
    if not all(map(_is_path, images)):
        raise UserError("Boxes from a file are matched to images by name, so pass their paths.")
    paths, files = [Path(image) for image in images], [Path(entry) for entry in entries]
    dataset = read_dataset(os.fspath(data), log=False) if data else None
    if results is None:
        return _read_proposals(model, files, paths, dataset, box_order)
    if len(files) > 1:
        raise UserError("Pass one results file for all the images.")
    found = read_theirs(files[0], paths, model.categories, dataset)
    return [Given(own, own.rows[0]["image_id"] if own.rows else None) for own in found]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _from_memory(model: TrainedDetector, entry: Any, are_results: bool) -> Proposed | Theirs:
    proposer: Any = model.detector.proposer
    if not are_results and not proposer.scored:
        return Proposed(checked_boxes(entry))
    theirs = theirs_from_record(entry, model.categories)
    if are_results:
        return theirs
    if (theirs.labels < 0).any():
        raise UserError("These proposals have classes that the model lacks. Pass them as results.")
    order = np.argsort(-theirs.scores, kind="stable")
    return Proposed(theirs.boxes[order], theirs.labels[order], theirs.scores[order].astype("f4"))


def _read_proposals(
    model: TrainedDetector,
    sources: Sequence[Path],
    images: Sequence[Path],
    dataset: Dataset | None,
    box_order: str | None,
) -> list[Given]:
    files = [path for path in sources if path.is_file() and path.suffix.lower() != ".mat"]
    rows = (row for path in files for row in load_rows(path, {"category_id": 0, "score": 0})[0])
    ids = {image_key(row): row["image_id"] for row in rows}
    keys: list[ImageKey | None] = [None] * len(images)
    if files:
        keys = match_images(ids, images, dataset, listing(files))
    examples = {i: e for i, e in examples_of(images, keys).items() if keys[i] or not files}
    # With the other images present, their rows cannot be taken for those of a namesake.
    others = [example_of(key, Path(), 0, 0) for key in ids.keys() - set(keys)]
    proposer: Any = model.detector.proposer
    found = with_proposals(
        list(examples.values()),
        sources,
        model.categories,
        scored=proposer.scored,
        box_order=box_order,
        count=proposer.count,
        splits={"others": others},
    )
    boxes = {i: example.proposals for i, example in zip(examples, found, strict=True)}
    nothing = Proposed(np.zeros((0, 4)))
    return [Given(boxes.get(i, nothing), key and ids[key]) for i, key in enumerate(keys)]


def within(proposed: Proposed, height: int, width: int) -> Proposed:
    """The boxes cut at the image's borders, less those of which nothing is left."""
    boxes = np.clip(proposed.boxes.astype(np.float32), 0, [width, height] * 2)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    others: Any = (None if x is None else x[kept] for x in (proposed.labels, proposed.scores))
    return Proposed(boxes[kept], *others)

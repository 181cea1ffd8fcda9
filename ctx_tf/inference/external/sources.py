"""The boxes that come with the images of a prediction: proposals or another detector's results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ctx_tf.data.dataset import Category, Dataset, Proposed
from ctx_tf.data.proposals import holds_mats, with_proposals
from ctx_tf.data.readers import read_dataset, yolo_config
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.results.files import ImageKey, load_rows
from ctx_tf.errors import UserError
from ctx_tf.files import PathLike, local_path
from ctx_tf.inference.external.detections import ExternalDetections, from_files, from_memory
from ctx_tf.inference.external.libraries import checked_boxes, is_record
from ctx_tf.inference.external.matching import (
    example_of,
    examples_of,
    labelled_images,
    match_images,
)
from ctx_tf.inference.outline import FileBoxes
from ctx_tf.structures.detections import Id


class ExternalBoxes(NamedTuple):
    boxes: Proposed | ExternalDetections | None = None
    image_id: Id | None = None
    """The id that the boxes' file gives the image."""
    places: Sequence[int] = ()
    """Of its rows in that file."""


def read_external_boxes(
    images: Sequence[Any],
    categories: Sequence[Category],
    file_proposer: FileBoxes | None,
    proposals: Any,
    box_order: str | None,
    results: Any,
    data: PathLike | None,
) -> list[ExternalBoxes]:
    """Each image's boxes. `Predictor.stream` describes the last arguments.

    Args:
        file_proposer: None for a model that finds its own boxes.
    """
    if results is not None and proposals is not None:
        raise UserError("Pass either --results or --proposals, not both.")
    if proposals is not None and file_proposer is None:
        raise UserError(
            "This model finds its own boxes, so it takes no --proposals. To add links and context"
            " to another detector's results, pass them as --results."
        )
    if proposals is None and results is None and file_proposer is not None:
        raise UserError("This model was trained on boxes from files. Pass them as --proposals.")
    if proposals is None and (box_order or (data and results is None)):
        raise UserError("--box_order goes with --proposals, and --data with that or --results.")
    source = proposals if results is None else results
    if source is None:
        return [ExternalBoxes()] * len(images)
    dataset = _read_ids(data) if data else None
    entries = [source] if _is_path(source) or is_record(source) else list(source)
    if not entries or not all(map(_is_path, entries)):
        if len(entries) != len(images):
            raise UserError(f"There are {len(images)} images, but boxes for {len(entries)}.")
        if results is None and file_proposer and not file_proposer.scored:
            return [ExternalBoxes(Proposed(checked_boxes(entry))) for entry in entries]
        found = from_memory(entries, categories, dataset)
        return [ExternalBoxes(_as_proposed(own) if results is None else own) for own in found]
    if not all(map(_is_path, images)):
        raise UserError("Boxes from a file are matched to images by name, so pass their paths.")
    paths, files = list(map(local_path, images)), list(map(local_path, entries))
    if results is None and file_proposer:
        return _read_proposals(files, paths, categories, file_proposer, dataset, box_order)
    if len(files) > 1:
        raise UserError("Pass one results file for all the images.")
    return [
        ExternalBoxes(own, own.rows[0].get("image_id") if own.rows else None, places)
        for own, places in from_files(files[0], paths, categories, dataset)
    ]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _read_ids(data: PathLike) -> Dataset:
    """A dataset, or only the classes of a data.yaml or classes.txt whose images are not here."""
    try:
        return read_dataset(os.fspath(data), log=False)
    except UserError:
        file = local_path(data)
        if not (file.is_file() and (yolo_config.is_yaml(file) or yolo_config.is_names_file(file))):
            raise
        names = sorted(yolo_config.read_names(file).items())
        return Dataset(file.stem, tuple(Category(*item) for item in names), {})


def _as_proposed(found: ExternalDetections) -> Proposed:
    if (found.labels < 0).any():
        raise UserError("These proposals have classes that the model lacks. Pass them as results.")
    order = np.argsort(-found.scores, kind="stable")
    return Proposed(found.boxes[order], found.labels[order], found.scores[order].astype("f4"))


def _read_proposals(
    sources: Sequence[Path],
    images: Sequence[Path],
    categories: Sequence[Category],
    proposer: FileBoxes,
    dataset: Dataset | None,
    box_order: str | None,
) -> list[ExternalBoxes]:
    files = [load_rows(p, scored=False) for p in sources if p.exists() and not holds_mats(p)]
    ids = {key: f.rows[own[0]].get("image_id") for f in files for key, own in f.by_image.items()}
    keys: list[ImageKey | None] = [None] * len(images)
    if files:
        each = (labelled_images(file, dataset) or {} for file in files)
        labelled = {key: own for meant in each for key, own in meant.items()} or None
        keys = match_images(ids, images, labelled, listing(file.path for file in files))
    examples = {i: e for i, e in examples_of(images, keys).items() if keys[i] or not files}
    # With the other images present, their rows cannot be taken for those of a namesake.
    others = [example_of(key, Path(), 0, 0) for key in ids.keys() - set(keys)]
    found = with_proposals(
        list(examples.values()),
        sources,
        categories,
        scored=proposer.scored,
        box_order=box_order,
        count=proposer.most,
        splits={"others": others},
    )
    boxes = {i: example.proposals for i, example in zip(examples, found, strict=True)}
    nothing = Proposed(np.zeros((0, 4)))
    return [ExternalBoxes(boxes.get(i, nothing), key and ids[key]) for i, key in enumerate(keys)]

"""Scoring any detector's results."""

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ctx_tf.data.attachments import Roles, choose_roles, likely_add_ons
from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.data.names import find_class
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.results import read_results
from ctx_tf.data.scored_images import scored_examples
from ctx_tf.errors import UserError
from ctx_tf.evaluation import outputs
from ctx_tf.evaluation.alarms import has_verdicts
from ctx_tf.evaluation.coco import MAX_DETECTIONS, match
from ctx_tf.evaluation.threshold import choose_threshold
from ctx_tf.files import PathLike, local_path
from ctx_tf.structures.detections import NO_OWNER, Detections

logger = logging.getLogger(__name__)


def evaluate_results(
    results: PathLike,
    data: PathLike | Dataset,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    subset: int | None = None,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    required_items: Sequence[str] | None = None,
    output_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Scores a results file or folder, and returns metrics.json. See `ctx-tf evaluate --help`."""
    path, inputs = local_path(results), dataset_files(data)
    output = None if output_dir is None else outputs.evaluation_folder(output_dir, [path, *inputs])
    dataset = as_dataset(data, images)
    categories = dataset.categories
    folder = path.parent if path.name == outputs.DETECTIONS else None
    examples = scored_examples(dataset, split, subset, None, folder)
    found = read_results(path, categories, examples, dataset.splits)
    how = "as given"
    if score_threshold is None:
        score_threshold, how = choose_threshold(match(categories, examples, found))
        how = f"from these results on these images: {how}"
    has_labels = outputs.has_labels(examples)
    metrics = outputs.evaluate(
        categories,
        examples,
        found,
        roles=_roles(dataset, examples, found, required_items or ()) if has_labels else None,
        threshold=score_threshold,
        max_detections=max_detections or _limit(examples),
    )
    metrics |= {"threshold_from": how, "results": str(path)}
    if output:
        outputs.write_evaluation(output, categories, examples, found, metrics)
    return metrics


def as_dataset(data: PathLike | Dataset, images: PathLike | None) -> Dataset:
    if isinstance(data, Dataset):
        return data
    return read_dataset(os.fspath(data), None if images is None else os.fspath(images))


def dataset_files(data: PathLike | Dataset) -> list[PathLike]:
    """What writing an evaluation must not replace, even if an earlier one wrote it."""
    return [] if isinstance(data, Dataset) or os.fspath(data).startswith("tfds:") else [data]


def _limit(examples: Sequence[Example]) -> int:
    """COCO's, unless an image has more objects of one class."""
    most = max((np.bincount(e.labels).max(initial=0) for e in examples), default=0)
    return MAX_DETECTIONS * (math.ceil(2 * most / MAX_DETECTIONS) if most > MAX_DETECTIONS else 1)


def _roles(
    dataset: Dataset,
    examples: Sequence[Example],
    detections: Sequence[Detections],
    required_items: Sequence[str],
) -> Roles | None:
    """The class that owns most in the results, the classes that it owns, and their judged items."""
    if not (required_items or has_verdicts(detections)):
        return None
    names = [category.name for category in dataset.categories]
    links = [
        (found.names[owner], name)
        for found in detections
        for name, owner in zip(found.names, found.attached_to.tolist(), strict=True)
        if owner != NO_OWNER
    ]
    owners = Counter(owner for owner, _ in links)
    default = next((names[k] for k in find_class("person", names)), "person")
    person = max(owners, key=owners.__getitem__, default=default)
    judged = dict.fromkeys(item for found in detections for item in found.verdicts)
    required = required_items or [item for item in judged if find_class(item, names)]
    linked = {name for owner, name in links if owner == person != name}
    try:
        usual = likely_add_ons(dataset.categories, examples, person)
        add_ons = [name for name in names if name in linked or name in usual]
        return choose_roles(dataset.categories, examples, person, add_ons, required)
    except UserError as error:
        if required_items:
            raise
        logger.warning("Links are not scored. %s", error)
        return None

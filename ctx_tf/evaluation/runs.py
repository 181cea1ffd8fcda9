"""Reads back the folders that `write_evaluation` wrote."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ctx_tf.data.attachments import Roles, choose_roles
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.results import read_results
from ctx_tf.data.splits import select_split
from ctx_tf.errors import UserError
from ctx_tf.evaluation.coco import MAX_DETECTIONS
from ctx_tf.evaluation.outputs import DATASET, DETECTIONS, IMAGE_PATHS, METRICS
from ctx_tf.files import PathLike, local_path
from ctx_tf.structures.detections import Detections

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Runs:
    """Several detectors' results on the same images. The first is the baseline."""

    categories: Sequence[Category]
    examples: Sequence[Example]
    detections: dict[str, Sequence[Detections]]
    """By the run's name."""
    roles: Roles | None = None
    max_detections: int = MAX_DETECTIONS
    thresholds: dict[str, float] = field(default_factory=dict)
    """Each run's operating threshold. One that is missing is chosen on these images."""
    left_out: int = 0
    """How many images some run was scored on and another was not."""


def read_runs(paths: Sequence[PathLike]) -> Runs:
    """The runs in these folders, with the roles of the first that has any, or else the default.

    Where one was scored on only some of the others' images, all are cut down to those.
    """
    folders = [local_path(path) for path in paths]
    if len(folders) < 2:
        raise UserError("Pass two or more folders as --runs, the baseline first.")
    truths = [_read_truth(folder) for folder in folders]
    metrics = [_read_json(folder / METRICS) for folder in folders]
    fewest = min(range(len(folders)), key=lambda r: len(truths[r][1]))
    categories, examples = truths[fewest]
    labels, detections = to_coco(categories, examples), []
    for folder, (own_categories, own) in zip(folders, truths, strict=True):
        places = {example.id: place for place, example in enumerate(own)}
        shared = [places[example.id] for example in examples if example.id in places]
        if to_coco(own_categories, [own[place] for place in shared]) != labels:
            raise UserError(
                f"{folders[fewest]} and {folder} were scored on different images or labels. "
                "Evaluate both with the same --data and --split."
            )
        found = read_results(folder / DETECTIONS, categories, own, check_boxes=False)
        detections.append([found[place] for place in shared])
    _refuse_unlike_settings(folders, metrics, detections)
    names = _names(folders)
    return Runs(
        categories,
        examples,
        dict(zip(names, detections, strict=True)),
        _roles(metrics, categories, examples),
        max(m.get("max_detections", MAX_DETECTIONS) for m in metrics),
        {name: m["threshold"] for name, m in zip(names, metrics, strict=True) if "threshold" in m},
        max(len(own) for _, own in truths) - len(examples),
    )


def _read_truth(folder: Path) -> tuple[Sequence[Category], Sequence[Example]]:
    if missing := [
        name for name in (METRICS, DETECTIONS, DATASET) if not (folder / name).is_file()
    ]:
        raise UserError(
            f"{folder} has no {' or '.join(missing)}. "
            "Each of --runs must be the --output_dir of `ctx-tf evaluate`."
        )
    dataset = read_dataset(str(folder / DATASET), log=False)
    examples = select_split(dataset, None)
    if (folder / IMAGE_PATHS).exists():
        located = zip(examples, _read_json(folder / IMAGE_PATHS), strict=True)
        examples = tuple(replace(e, source=Path(path)) if path else e for e, path in located)
    return dataset.categories, examples


def _refuse_unlike_settings(
    folders: Sequence[Path],
    metrics: Sequence[dict[str, Any]],
    detections: Sequence[Sequence[Detections]],
) -> None:
    """The settings under which one model would seem to beat itself."""
    by_flag = {bool(m.get("true_boxes")): f for f, m in zip(folders, metrics, strict=True)}
    if len(by_flag) > 1:
        raise UserError(
            f"{by_flag[True]} was scored with --true_boxes and {by_flag[False]} without, so a gain"
            " would come from the labels. Evaluate both the same way."
        )
    # A results file is kept whole, whatever its limit.
    limits = [0 if "results" in m else m.get("max_detections", MAX_DETECTIONS) for m in metrics]
    most = max(limits)
    for folder, limit, own in zip(folders, limits, detections, strict=True):
        if 0 < limit < most and limit in map(len, own):
            raise UserError(
                f"{folder} was cut at --max_detections={limit} and {folders[limits.index(most)]} at"
                f" {most}, so a gain could come from that. Evaluate both with the same."
            )


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Run `ctx-tf evaluate` again.") from None


def _names(folders: Sequence[Path]) -> list[str]:
    """The part of each path that tells it from the others: `lsc` for runs/lsc/eval."""
    parts = [folder.resolve().parts for folder in folders]
    for end, rest in (0, slice(1, None)), (-1, slice(-1)):
        while min(map(len, parts)) > 1 and len({p[end] for p in parts}) == 1:
            parts = [p[rest] for p in parts]
    names = ["/".join(p) for p in parts]
    return [f"{name} ({k + 1})" if names.count(name) > 1 else name for k, name in enumerate(names)]


def _roles(
    metrics: Sequence[dict[str, Any]], categories: Sequence[Category], examples: Sequence[Example]
) -> Roles | None:
    each = [{"class_distances": {}, **m["roles"]} for m in metrics if m.get("roles")]
    stated: dict[str, Any] = next(iter(each), {})
    stated["required_items"] = [
        item for own in each if own["person"] == stated["person"] for item in own["required_items"]
    ]
    try:
        return choose_roles(categories, examples, **stated)
    except UserError:
        logger.info("The data has no people with add-ons, so those rows are left out.")
        return None

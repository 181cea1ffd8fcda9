"""Reads back the folders that `write_evaluation` wrote."""

import filecmp
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ctx_tf.data.attachments import Roles, choose_roles
from ctx_tf.data.dataset import Category, Example
from ctx_tf.data.readers import read_dataset
from ctx_tf.data.results import read_results
from ctx_tf.data.splits import select_split
from ctx_tf.errors import UserError
from ctx_tf.evaluation.outputs import DATASET, DETECTIONS, IMAGE_PATHS, METRICS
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
    max_detections: int = 100


def read_runs(paths: Sequence[Path | str]) -> Runs:
    """The runs in these folders, with the roles of the first that has any, or else the default."""
    folders = [Path(path) for path in paths]
    if len(folders) < 2:
        raise UserError("Pass two or more folders as --runs, the baseline first.")
    for folder in folders:
        _check(folder, folders[0])
    metrics = [_read_json(folder / METRICS) for folder in folders]
    dataset = read_dataset(str(folders[0] / DATASET), log=False)
    categories, examples = dataset.categories, select_split(dataset, None)
    if (folders[0] / IMAGE_PATHS).exists():
        located = zip(examples, _read_json(folders[0] / IMAGE_PATHS), strict=True)
        examples = tuple(replace(e, source=Path(path)) if path else e for e, path in located)
    detections = [read_results(folder / DETECTIONS, categories, examples) for folder in folders]
    return Runs(
        categories,
        examples,
        dict(zip(_names(folders), detections, strict=True)),
        _roles(metrics, categories, examples),
        max(m.get("max_detections", 100) for m in metrics),
    )


def _check(folder: Path, baseline: Path) -> None:
    if missing := [
        name for name in (METRICS, DETECTIONS, DATASET) if not (folder / name).is_file()
    ]:
        raise UserError(
            f"{folder} has no {' or '.join(missing)}. "
            "Each of --runs must be the --output_dir of `ctx-tf evaluate`."
        )
    if not filecmp.cmp(folder / DATASET, baseline / DATASET, shallow=False):
        raise UserError(
            f"{baseline} and {folder} were scored on different images or labels. "
            "Evaluate both with the same --data and --split."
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
    each = ({"class_distances": {}, **m["roles"]} for m in metrics if m.get("roles"))
    stated: dict[str, Any] = next(each, {})
    try:
        return choose_roles(categories, examples, **stated)
    except UserError:
        logger.info("The data has no people with add-ons, so those rows are left out.")
        return None

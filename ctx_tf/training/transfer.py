"""Starting from another model: its weights by class name, and its finished stages whole."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from ctx_tf.errors import UserError
from ctx_tf.models import storage
from ctx_tf.models.detector import Detector
from ctx_tf.training.plan import BASE_PARTS, Planned
from ctx_tf.training.run_dir import stage_file

logger = logging.getLogger(__name__)

_ROWS_BY_CLASS = {
    "first_pass/scores": "background and classes",
    "final/scores": "background and classes",
    "scene_scores": "background and classes",
    "first_pass/boxes": "boxes",
    "final/boxes": "boxes",
    "mil/classifier": "classes",
    "prior/noisy_or/classifier": "classes",
}


def start_from(detector: Detector, plan: Sequence[Planned], source: Path) -> list[str]:
    """Takes over the weights that fit, and returns the keys of the stages that need not run.

    Where a stage is reused, the source's other stages on this data count for nothing. Otherwise a
    control started from a context run would have had more training than that run.
    """
    arrays, description = storage.read_model(source)
    run = description["run"]
    reusable = [
        p.key for p in plan if p.key in run["finished"] and stage_file(source, p.key).exists()
    ]
    trained = {part for key in run["finished"] for part in run["parts"][key]} if reusable else set()
    restored = {part for key in reusable for part in run["parts"][key]}
    if run.get("init_from") and (trained - restored) & set(BASE_PARTS):
        raise UserError(
            f"{source} has trained the detector further than this run should start from. Use"
            f" --init_from={run['init_from']}, as it did."
        )
    weights = storage.weights_of(detector, set(detector.parts()) - trained)
    theirs = description["detector"]["settings"]
    taken = {
        name for name, weight in weights.items() if _copy(name, weight, arrays, detector, theirs)
    }
    if missed := sorted({name.partition("/")[0] for name in weights.keys() - taken}):
        if "trunk" in missed:
            raise UserError(
                f"{source} has another trunk than this config, so its weights do not fit."
            )
        logger.info("Started anew, wholly or in part: %s.", ", ".join(missed))
    known = {name.casefold() for name in theirs["classes"]}
    if list(detector.classes) != theirs["classes"]:
        for title, matched in (("matched by name", True), ("started anew", False)):
            names = [name for name in detector.classes if (name.casefold() in known) == matched]
            logger.info("Classes %s: %s.", title, ", ".join(names) or "none")
    return reusable


def _copy(
    name: str,
    weight: keras.Variable,
    arrays: storage.Arrays,
    ours: Detector,
    theirs: dict[str, Any],
) -> bool:
    if name not in arrays:
        return False
    saved, layer = arrays[name], name.rpartition("/")[0]
    if _ROWS_BY_CLASS.get(layer) == "boxes":  # The same boxes, under this config's scales.
        ratio = np.divide(ours.coder.scales, theirs["coder"]["settings"]["scales"], dtype="float32")
        saved = saved * np.tile(ratio, saved.shape[-1] // 4)
    value: NDArray | None = saved
    if names := _output_names(layer, ours.settings()):
        their_names = _output_names(layer, theirs) or []
        value = _by_name(weight.numpy(), names, saved, their_names)
    if value is None or value.shape != tuple(weight.shape):
        return False
    weight.assign(value)
    return True


def _output_names(layer: str, settings: dict[str, Any]) -> list[Any] | None:
    """What each block of a layer's outputs stands for, if they go by class."""
    classes = [name.casefold() for name in settings["classes"]]
    kind = _ROWS_BY_CLASS.get(layer)
    if kind == "boxes":
        return classes if settings["coder"]["settings"]["per_class"] else [None]
    return {"classes": classes, "background and classes": [None, *classes]}.get(kind or "")


def _by_name(
    fresh: NDArray, names: list[Any], saved: NDArray, saved_names: list[Any]
) -> NDArray | None:
    """`fresh`, with each block of its last axis replaced by the saved block of the same name."""
    if fresh.shape[:-1] != saved.shape[:-1]:
        return None
    blocks = dict(zip(saved_names, np.split(saved, len(saved_names), -1), strict=True))
    own = np.split(fresh, len(names), -1)
    return np.concatenate([blocks.get(n, block) for n, block in zip(names, own, strict=True)], -1)

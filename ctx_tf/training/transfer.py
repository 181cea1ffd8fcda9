"""Starting from another model: its weights by class name, and its finished stages whole."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.names import match_classes
from ctx_tf.errors import UserError
from ctx_tf.layers.base import Label, Labels, named_layers
from ctx_tf.models import Detector, storage
from ctx_tf.models.forward_pass import BASE_PARTS
from ctx_tf.training.plan import Planned
from ctx_tf.training.run_dir import stage_file

logger = logging.getLogger(__name__)

_BOX_REGRESSORS = "first_pass/boxes/", "final/boxes/"


def start_from(detector: Detector, plan: Sequence[Planned], source: Path) -> list[str]:
    """Takes over the weights that fit, and returns the keys of the stages that need not run.

    Where a stage is reused, the source's other stages on this data count for nothing. Otherwise a
    control started from a context run would have had more training than that run.
    """
    other = storage.load_model(source)
    run = other.run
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
    parts = {name: part for name, part in detector.parts().items() if name not in trained}
    missed = copy_weights(other.detector, detector, parts)
    if "trunk" in missed:
        raise UserError(f"{source} has another trunk than this config, so its weights do not fit.")
    for name in parts.keys() - {"trunk"}:  # The parts above a trunk fit that one alone.
        wanted = getattr(parts[name], "pretrained", None)
        given = getattr(other.detector.parts().get(name), "pretrained", None)
        if wanted and (name in missed or wanted != given):
            parts[name].load_pretrained()
            missed = [part for part in missed if part != name]
    if missed:
        logger.info("Started anew, wholly or in part: %s.", ", ".join(missed))
    if tuple(detector.classes) != tuple(other.detector.classes):
        places = match_classes(detector.classes, other.detector.classes)
        for title, is_new in ("matched by name", False), ("started anew", True):
            names = [
                n for n, k in zip(detector.classes, places, strict=True) if (k is None) == is_new
            ]
            logger.info("Classes %s: %s.", title, ", ".join(names) or "none")
    return reusable


def copy_weights(source: Detector, target: Detector, parts: Collection[str]) -> list[str]:
    """Copies into the target's `parts` all that fits, and names those where something does not."""
    arrays = storage.arrays_of(storage.weights_of(source))
    places = match_classes(source.classes, target.classes)
    renamed = {
        n: target.classes[k] for n, k in zip(source.classes, places, strict=True) if k is not None
    }
    source_labels, target_labels, missed = _labels(source), _labels(target), set()
    for name, weight in storage.weights_of(target, parts).items():
        value, layer = arrays.get(name), name.rpartition("/")[0] + "/"
        if value is not None and layer in _BOX_REGRESSORS:  # The same boxes, under our scales.
            ratio = np.divide(target.coder.scales, source.coder.scales, dtype="float32")
            value = value * np.tile(ratio, value.shape[-1] // 4)
        if value is not None and layer in source_labels and layer in target_labels:
            value = _by_label(weight, target_labels[layer], value, source_labels[layer], renamed)
        if value is None or value.shape != tuple(weight.shape):
            missed.add(name.partition("/")[0])
        else:
            weight.assign(value)
    return sorted(missed)


def _labels(detector: Detector) -> dict[str, Labels]:
    return {
        path: layer.labels
        for name, part in detector.parts().items()
        for path, layer in named_layers(part, f"{name}/")
        if isinstance(getattr(layer, "labels", None), Labels)
    }


def _by_label(
    weight: keras.Variable, own: Labels, saved: NDArray, other: Labels, renamed: dict[Any, str]
) -> NDArray | None:
    """The weight as it is, but for the rows and columns that the saved one has a label for."""

    def shared(axis: int, mine: Sequence[Label] | None, others: Sequence[Label] | None) -> Any:
        if mine is None or others is None:
            is_alike = weight.shape[axis] == saved.shape[axis]
            return [np.arange(saved.shape[axis] * is_alike)] * 2
        places = {(renamed.get(name, name), role): i for i, (name, role) in enumerate(others)}
        pairs = [(i, places[label]) for i, label in enumerate(mine) if label in places]
        return np.array(pairs, int).reshape(-1, 2).T

    axes = [shared(0, own.inputs, other.inputs), shared(-1, own.outputs, other.outputs)]
    to, origin = (np.ix_(*indices) for indices in zip(*axes[-saved.ndim :], strict=True))
    value = np.array(weight.numpy())
    value[to] = saved[origin]
    return value if saved[origin].size else None

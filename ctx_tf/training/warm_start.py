"""The class-agnostic weights above the default trunk that training starts from."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.data.dataset import Example
from ctx_tf.data.digests import digest
from ctx_tf.data.scored_images import training_record, unseen
from ctx_tf.files import PRETRAINED_DIR
from ctx_tf.layers.base import describe
from ctx_tf.models import Detector, storage
from ctx_tf.weights_file import read_arrays, write_arrays

logger = logging.getLogger(__name__)

WARM_START_FILE = PRETRAINED_DIR / "warm_start.safetensors"
_LAYERS = "neck/", "proposer/", "head/", "first_pass/boxes/"
_READS = {"proposer/": "neck/", "head/": "neck/", "first_pass/boxes/": "head/"}
"""A layer's weights mean nothing without those of the layer that it reads."""


def save_warm_start(detector: Detector, examples: Sequence[Example], path: Path) -> None:
    """Writes all that knows no class, with the COCO images that it was fitted on."""
    arrays = storage.arrays_of(storage.weights_of(detector))
    arrays = {name: x.astype(np.float16) for name, x in arrays.items() if name.startswith(_LAYERS)}
    seen = training_record(examples, by_coco_name=True)["trained_on"]["coco_ids"]
    record = {"digest": digest(arrays), "coco_ids": seen}
    description = {"trunk": describe(detector.trunk), "coder": describe(detector.coder)}
    write_arrays(path, arrays, description | {"warm_start": record})


def load_warm_start(detector: Detector, scored: Sequence[Example]) -> dict[str, Any] | None:
    """Takes the layers that fit, and returns the record of what they have seen if any does."""
    arrays, description = read_arrays(WARM_START_FILE)
    weights, taken = storage.weights_of(detector), list[str]()
    if describe(detector.trunk) != description["trunk"]:
        return None
    if seen := len(scored) - len(unseen(scored, description)):
        logger.info("No warm start, since it has seen %d of the validation images.", seen)
        return None
    if describe(detector.coder) != description["coder"]:
        weights = {name: w for name, w in weights.items() if not name.startswith("first_pass/")}
    for layer in _LAYERS:
        own = {name: weight for name, weight in weights.items() if name.startswith(layer)}
        saved = {name: x.astype(np.float32) for name, x in arrays.items() if name.startswith(layer)}
        fits = {n: tuple(w.shape) for n, w in own.items()} == {n: x.shape for n, x in saved.items()}
        if fits and (layer not in _READS or _READS[layer] in taken):
            storage.assign(own, saved)
            taken.append(layer)
    if not taken:
        return None
    logger.info("Warm start: %s.", ", ".join(layer[:-1] for layer in taken))
    return dict(description["warm_start"])

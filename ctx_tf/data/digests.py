"""Digests that tell whether two things are the same."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ctx_tf.data.dataset import Example, Proposed


def digest(value: Any) -> str:
    """The digest of nested JSON values, bytes and arrays."""

    def leaf(item: Any) -> Any:
        if isinstance(item, bytes):
            return hashlib.sha256(item).hexdigest()
        array = np.asarray(item)
        return [str(array.dtype), array.shape, leaf(array.tobytes())]

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=leaf).encode()).hexdigest()[:24]


def image_digests(examples: Sequence[Example]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda example: digest(example.source.read_bytes()), examples))


def labels_digest(examples: Sequence[Example]) -> str:
    return digest(label_arrays(examples))


def label_arrays(examples: Sequence[Example]) -> list[Any]:
    return [(example.boxes, example.labels, example.crowd) for example in examples]


def proposed_arrays(proposed: Proposed) -> list[Any]:
    return [proposed.boxes, proposed.labels, proposed.scores]

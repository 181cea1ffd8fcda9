"""Digests that tell whether two things are the same."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.data.dataset import Example, Proposed
from ctx_tf.errors import UserError


def digest(value: Any) -> str:
    """The digest of nested JSON values, bytes and arrays."""

    def leaf(item: Any) -> Any:
        if isinstance(item, bytes):
            return hashlib.sha256(item).hexdigest()
        array = np.asarray(item)
        return [str(array.dtype), array.shape, leaf(array.tobytes())]

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=leaf).encode()).hexdigest()[:24]


def image_digests(examples: Sequence[Example]) -> list[str]:
    """Of each image's bytes, and "" where they cannot be read. `verify_images` names those."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(image_digest, examples))


def image_digest(example: Example) -> str:
    try:
        if isinstance(example.source, Path):
            status = example.source.stat()
            return _file_digest(example.source, status.st_ino, status.st_size, status.st_ctime_ns)
        return digest(example.source.read_bytes())
    except OSError, UserError:
        return ""


@lru_cache(2**18)
def _file_digest(path: Path, *_version: int) -> str:
    """Splitting, recording and caching all ask for it."""
    return digest(path.read_bytes())


def labels_digest(examples: Sequence[Example]) -> str:
    return digest(label_arrays(examples))


def label_arrays(examples: Sequence[Example]) -> list[Any]:
    return [(example.boxes, example.labels, example.crowd) for example in examples]


def proposed_arrays(proposed: Proposed) -> list[Any]:
    return [proposed.boxes, proposed.labels, proposed.scores]

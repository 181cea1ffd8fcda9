"""Choosing a split, and holding out a seeded share of one."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

VALIDATION_SHARE = 0.2
VALIDATION_SEED = 0
SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "minival": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-zA-Z]+\.\w+$")


def hold_out(
    examples: Sequence[Example], share: float, seed: int
) -> tuple[tuple[Example, ...], tuple[Example, ...]]:
    """Splits into (kept, held), each in the given order and neither empty where there are two.

    The choice rests on the seed and the bare file names. Roboflow's augmented copies of one photo
    stay on one side.
    """
    names = list(map(_bare_name, examples))
    photos = [
        _ROBOFLOW_COPY.sub("", name) if _ROBOFLOW_COPY.search(name) else f"{name}:{example.id}"
        for name, example in zip(names, examples, strict=True)
    ]
    if len(set(photos)) < 2:
        photos = [str(index) for index in range(len(examples))]
    sizes = Counter(photos)
    order = sorted(sizes, key=lambda photo: _lot(seed, photo))
    wanted = max(1, round(share * len(examples))) if share > 0 else 0
    held = set()
    for photo in order[:-1]:
        if wanted > 0:
            held.add(photo)
            wanted -= sizes[photo]
    pairs = list(zip(examples, photos, strict=True))
    return (
        tuple(example for example, photo in pairs if photo not in held),
        tuple(example for example, photo in pairs if photo in held),
    )


def subset(examples: Sequence[Example], count: int | None) -> tuple[Example, ...]:
    """A seeded choice by bare file name, or all for None. A smaller one lies in a larger."""
    if count is None:
        return tuple(examples)
    if count > len(examples):
        raise UserError(f"--subset={count} is more than the split's {len(examples)} images.")
    order = sorted(examples, key=lambda e: (_lot("subset", _bare_name(e)), e.file_name, str(e.id)))
    return tuple(order[:count])


def _bare_name(example: Example) -> str:
    return re.split(r"[\\/]", example.file_name)[-1]


def _lot(seed: int | str, name: str) -> bytes:
    return hashlib.sha256(ascii((seed, name)).encode()).digest()


def with_validation(dataset: Dataset) -> Dataset:
    """The dataset with a "train" and a "val" that share no image file.

    Where "val" is missing, or holds every training image, a seeded share is held out instead.
    """
    splits, notes = dict(dataset.splits), []
    if len(splits) == 1:
        splits = {"train": splits.popitem()[1]}
    if not splits.get("train"):
        raise UserError(f"{dataset.name} has no training split, only {', '.join(splits)}.")
    for name in ("val", "test"):
        files = {e.source for e in splits.get(name, ()) if isinstance(e.source, Path)}
        own = tuple(
            e for e in splits["train"] if not isinstance(e.source, Path) or e.source not in files
        )
        if not own:
            notes.append(f"The {name} split holds every training image, so it is set aside.")
            del splits[name]
        elif shared := len(splits["train"]) - len(own):
            notes.append(f"Left {shared} image(s) out of train, as they are in {name} too.")
            splits["train"] = own
    if not splits.get("val"):
        total = len(splits["train"])
        if total < 2:
            raise UserError(f"{dataset.name} has one image. Training and validation need one each.")
        splits["train"], splits["val"] = hold_out(
            splits["train"], VALIDATION_SHARE, VALIDATION_SEED
        )
        notes.append(
            f"No validation split: held out {len(splits['val'])} of {total} training images "
            f"(seed {VALIDATION_SEED})."
        )
    for note in notes:
        logger.warning(note)
    return replace(dataset, splits=splits, notes=(*dataset.notes, *notes)) if notes else dataset


def select_split(dataset: Dataset, name: str | None) -> tuple[Example, ...]:
    """The named split. Without a name: "val", or else the only split."""
    if name is None and len(dataset.splits) == 1:
        return next(iter(dataset.splits.values()))
    split = SPLIT_OF_WORD.get((name or "val").lower(), name or "val")
    if split not in dataset.splits:
        raise UserError(
            f"{dataset.name} has no split {split!r}. Pass --split with one of: "
            f"{', '.join(dataset.splits)}."
        )
    return dataset.splits[split]

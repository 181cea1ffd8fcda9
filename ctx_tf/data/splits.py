"""Choosing a split, and holding out a seeded share of one."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from operator import not_

from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.data.digests import image_digest, image_digests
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

    Each image is held with probability `share`, by a lot drawn from the seed and its bytes. So no
    label, id, name or other image moves it, unless a side would be empty. Roboflow's augmented
    copies of one photo draw by that photo's name.
    """
    contents = [
        own or _bare_name(e) for e, own in zip(examples, image_digests(examples), strict=True)
    ]
    photos = [
        _ROBOFLOW_COPY.sub("", name) if _ROBOFLOW_COPY.search(name) else content
        for name, content in zip(map(_bare_name, examples), contents, strict=True)
    ]
    for keys in photos, contents, [str(place) for place in range(len(examples))]:
        lots = [int.from_bytes(_lot(seed, key)) / 2**256 for key in keys]
        if keys is photos:
            lots = _joined(lots, photos, contents)
        if len(set(lots)) > 1:
            break
    else:
        return tuple(examples), ()
    least, most = min(lots), max(lots)
    held = [share > 0 and (lot < share or lot == least) and lot < most for lot in lots]
    return tuple(compress(examples, map(not_, held))), tuple(compress(examples, held))


def _joined(lots: list[float], *groupings: list[str]) -> list[float]:
    """Gives all that share a key their highest lot, so that a new twin moves nothing to `held`."""
    while True:
        before = lots
        for keys in groupings:
            highest = dict(sorted(zip(keys, lots, strict=True)))
            lots = [highest[key] for key in keys]
        if lots == before:
            return lots


def hold_out_by_name(examples: Sequence[Example]) -> tuple[Example, ...]:
    """The validation images that version 0.3.0 held out. Its models are scored on these."""
    photos = [
        _ROBOFLOW_COPY.sub("", name) if _ROBOFLOW_COPY.search(name) else f"{name}:{example.id}"
        for name, example in zip(map(_bare_name, examples), examples, strict=True)
    ]
    if len(set(photos)) < 2:
        photos = [str(index) for index in range(len(examples))]
    sizes, held = Counter(photos), set()
    wanted = max(1, round(VALIDATION_SHARE * len(examples)))
    for photo in sorted(sizes, key=lambda photo: _lot(VALIDATION_SEED, photo))[:-1]:
        if wanted > 0:
            held.add(photo)
            wanted -= sizes[photo]
    return tuple(e for e, photo in zip(examples, photos, strict=True) if photo in held)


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
    """The dataset with a "train" and a "val" that share no image, under any name.

    Where "val" is missing, or holds every training image, a seeded share is held out instead.
    """
    splits, notes = dict(dataset.splits), []
    if len(splits) == 1:
        splits = {"train": splits.popitem()[1]}
    if not splits.get("train"):
        raise UserError(f"{dataset.name} has no training split, only {', '.join(splits)}.")
    for name in ("val", "test"):
        own = tuple(apart_from(splits["train"], splits.get(name, ())))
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


def apart_from(examples: Sequence[Example], others: Sequence[Example]) -> Iterator[Example]:
    """Those of `examples` whose image is none of the others'."""
    taken = {own or e.source for e, own in zip(others, image_digests(others), strict=True)}
    if len(taken) == 1 and all(image_digest(e) in taken for e in examples):
        # One placeholder stands for every image, so only the files tell them apart.
        files = {other.source for other in others}
        return (e for e in examples if e.source not in files)
    return (e for e in examples if not taken or (image_digest(e) or e.source) not in taken)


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

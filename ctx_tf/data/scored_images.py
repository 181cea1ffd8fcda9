"""What a model trained on, and so which images it may be scored on."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.data import splits
from ctx_tf.data.coco_writer import to_coco
from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.data.digests import image_digest, image_digests, labels_digest
from ctx_tf.data.names import FileIndex, stem_of
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

Run = Mapping[str, Any]

_DIGITS = 12
"""Of a digest. Among a million recorded images, one scored image in 10^8 is taken for another."""
_COCO_NAME = re.compile(r"(?:coco_(?:train|val)2014_)?(\d{12})(?:_jpg\.rf\.\w+)?")
_FILLERS = {"instances", "annotations", "labels", "images", "coco", "lvis", "v", "set", "dev"}


def training_record(
    examples: Sequence[Example], inherited: Run | None = None, *, by_coco_name: bool = False
) -> dict[str, Any]:
    """What to merge into a model's `run`, given its fitted and its calibration images.

    Args:
        inherited: The `run` of the model that this one started from.
        by_coco_name: Record the numbers in COCO's file names, which outlast recompression.
    """
    digests, numbers = _recorded(inherited or {})
    if by_coco_name:
        numbers |= {number for e in examples if (number := _coco_number(e)) is not None}
    else:
        digests |= {own[:_DIGITS] for own in image_digests(examples) if own}
    record = {"digests": "".join(sorted(digests)), "coco_ids": sorted(numbers)}
    return {"trained_on": record, "warm_start": (inherited or {}).get("warm_start")}


def scored_examples(
    dataset: Dataset,
    split: str | None = None,
    subset: int | None = None,
    run: Run | None = None,
    folder: Path | None = None,
) -> Sequence[Example]:
    """The images to score, less those that the model trained on.

    Of a dataset without validation images these are the ones that training holds out, unless the
    model's record shows that it trained on other data. The split "all" is the whole of it.

    Args:
        run: The model's record of its training. None for a results file.
        folder: Where the model or the results lie. The images that were scored there last are
            their hold-out, where `run` has no record.
    """
    pool = _unsplit(dataset)
    name = split and splits.SPLIT_OF_WORD.get(split.lower(), split)
    if pool and name == "all":
        examples = pool
    elif pool and (name is None or (name == "val" and dataset.splits.keys() != {"val"})):
        examples = _default_images(dataset, pool, run, folder, is_asked=name is not None)
        if len(examples) < len(pool):
            logger.warning(
                "%s has no validation split, so the %d of its %d images that training holds out"
                " are scored. --split=all takes the others too.",
                *(dataset.name, len(examples), len(pool)),
            )
    else:
        examples = splits.select_split(dataset, split)
    chosen = splits.subset(examples, subset)
    left = unseen(chosen, run or {})
    if chosen and not left:
        raise UserError(
            f"The model trained on all {len(chosen)} of these images, so their score would say"
            " nothing. Pass other images as --data or --split."
        )
    if left_out := len(chosen) - len(left):
        logger.warning(
            "Left out %d of %d images: the model trained on them.", left_out, len(chosen)
        )
    return left


def _unsplit(dataset: Dataset) -> tuple[Example, ...]:
    """The images from which training would hold out its own validation split, if it would."""
    if len(dataset.splits) == 1:
        return splits.select_split(dataset, None)
    train, val = dataset.splits.get("train", ()), dataset.splits.get("val", ())
    if val and (len(val) < len(train) or any(splits.apart_from(train, val))):
        return ()
    return val or tuple(splits.apart_from(train, dataset.splits.get("test", ()))) or train


def _default_images(
    dataset: Dataset,
    pool: tuple[Example, ...],
    run: Run | None,
    folder: Path | None,
    is_asked: bool,
) -> tuple[Example, ...]:
    has_record = run is not None and "trained_on" in run
    if not has_record and folder and (before := _scored_in(folder, dataset, pool)):
        return before
    if run is not None and not has_record:
        if labels_digest(dataset.splits.get("train", ())) == run.get("train_split"):
            return splits.hold_out_by_name(pool)
        logger.warning("This model does not record its training images. Be sure these are others.")
        return pool
    could_train = len(pool) > 1 and any(len(e.labels) for e in pool) and image_digest(pool[0])
    if not could_train or (_is_test_set(dataset, pool) and not is_asked):
        return pool
    if run is not None and not is_asked and "test" not in dataset.splits:
        seen = len(pool) - len(unseen(pool, run))
        digests, numbers = _recorded(run)
        if not seen or seen < min(len(pool), len(digests) + len(numbers)) / 2:
            return pool
    return splits.hold_out(pool, splits.VALIDATION_SHARE, splits.VALIDATION_SEED)[1]


def _is_test_set(dataset: Dataset, pool: Sequence[Example]) -> bool:
    """Whether its only split, its name or its images' folder says so, as val2017 does."""

    def says_so(name: str) -> bool:
        words = set(re.findall("[a-z]+", name.lower())) - _FILLERS
        return {splits.SPLIT_OF_WORD.get(word) for word in words} in ({"val"}, {"test"})

    folders = {e.source.parent if isinstance(e.source, Path) else Path() for e in pool}
    are_filed_so = all(says_so((f.parent if f.name in _FILLERS else f).name) for f in folders)
    return "train" not in dataset.splits or says_so(dataset.name) or are_filed_so


def _scored_in(folder: Path, dataset: Dataset, pool: Sequence[Example]) -> tuple[Example, ...]:
    """The images of an evaluation's dataset.json, if most are here with the same boxes."""
    try:
        before = json.loads((folder / "dataset.json").read_bytes())
        names, boxes = [image["file_name"] for image in before["images"]], _boxes(before)
    except OSError, ValueError, KeyError, TypeError:
        return ()
    matches = FileIndex(e.file_name for e in pool).match(names)
    examples = tuple(pool[p] for p in sorted({places[0] for places in matches if len(places) == 1}))
    is_same = len(boxes & _boxes(to_coco(dataset.categories, examples))) >= len(boxes) / 2 > 0
    return examples if is_same else ()


def _boxes(coco: dict[str, Any]) -> set[tuple[Any, ...]]:
    names = {image["id"]: stem_of(image["file_name"]) for image in coco["images"]}
    return {(names[row["image_id"]], *np.round(row["bbox"])) for row in coco["annotations"]}


def _recorded(run: Run) -> tuple[set[str], set[int]]:
    record = run.get("trained_on", {})
    return set(re.findall("." * _DIGITS, record.get("digests", ""))), {*record.get("coco_ids", ())}


def unseen(examples: Sequence[Example], run: Run) -> tuple[Example, ...]:
    """Those that neither a model nor its warm start was trained on."""
    digests, numbers = _recorded(run)
    numbers.update((run.get("warm_start") or {}).get("coco_ids", ()))
    owns = image_digests(examples) if digests else [""] * len(examples)
    return tuple(
        e
        for e, own in zip(examples, owns, strict=True)
        if own[:_DIGITS] not in digests and _coco_number(e) not in numbers
    )


def _coco_number(example: Example) -> int | None:
    found = _COCO_NAME.fullmatch(stem_of(example.file_name))
    return int(found[1]) if found else None

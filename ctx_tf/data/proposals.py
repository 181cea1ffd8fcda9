"""Candidate boxes from files: folders of MATLAB files, or any detector's COCO results."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.canvas import resized_boxes
from ctx_tf.data.dataset import Category, Example, Proposed
from ctx_tf.data.images import walk
from ctx_tf.data.mat_boxes import BOX_ORDERS, find_mats, read_mat
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.readers.files import split_in
from ctx_tf.data.results.conventions import refuse_other_box_formats
from ctx_tf.data.results.files import load_rows
from ctx_tf.data.results.matching import images_meant, known_labels
from ctx_tf.errors import UserError
from ctx_tf.progress import progress

__all__ = ["Proposed", "external_boxes", "with_proposals"]

logger = logging.getLogger(__name__)

Splits = Mapping[str, Sequence[Example]]


def with_proposals(
    examples: Sequence[Example],
    source: Path | Sequence[Path],
    categories: Sequence[Category],
    *,
    scored: bool,
    box_order: str | None,
    count: int | None = None,
    splits: Splits | None = None,
) -> tuple[Example, ...]:
    """The examples with their boxes. Entries for other images are passed over.

    Args:
        source: Folders of .mat files, or COCO results files.
        scored: Keep each box's score, and its class as an index into `categories`.
        box_order: One of BOX_ORDERS, for .mat files.
        count: Keep at most this many boxes an image.
        splits: The dataset that the examples are part of, whose names or ids may repeat.
    """
    paths, splits = [source] if isinstance(source, Path) else list(source), splits or {}
    are_mats = _are_mats(paths, scored, box_order)
    found: dict[Example, Proposed] = {}
    for path in dict.fromkeys(paths):
        if box_order:
            own = _from_mats(path, examples, splits, box_order, count)
        else:
            own = _from_results(path, examples, splits, categories if scored else None, count)
        if twice := [example.file_name for example in own if example in found]:
            raise UserError(
                f"Both {path} and an earlier file have boxes for {listing(twice)}. "
                "Give each image's boxes once."
            )
        found |= own
    _check_coverage(examples, found, splits, paths, are_mats)
    labels, scores = (np.zeros(0, np.int32), np.zeros(0, np.float32)) if scored else (None, None)
    nothing = Proposed(np.zeros((0, 4), np.float32), labels, scores)
    return tuple(replace(e, proposals=found.get(e, nothing)) for e in examples)


def external_boxes(
    proposed: Proposed,
    original_size: Sequence[int],
    resized_size: Sequence[int],
    flipped: bool,
    count: int,
) -> dict[str, NDArray[Any]]:
    """One image's input "external_boxes", padded to `count` boxes. Sizes are (height, width)."""
    boxes = resized_boxes(proposed.boxes[:count], original_size, resized_size, flipped)

    def padded(values: NDArray[Any] | None, dtype: type, *shape: int) -> NDArray[Any]:
        result: NDArray[Any] = np.zeros((count, *shape), dtype)
        if values is not None:
            result[: len(boxes)] = values[:count]
        return result

    return {
        "boxes": padded(boxes, np.float32, 4),
        "valid": np.arange(count) < len(boxes),
        "labels": padded(proposed.labels, np.int32),
        "scores": padded(proposed.scores, np.float32),
    }


def holds_mats(path: Path) -> bool:
    """A folder does, unless it has YOLO's text files and no .mat file."""
    suffixes = {file.suffix.lower() for file in (walk(path) if path.is_dir() else [path])}
    return ".mat" in suffixes or (path.is_dir() and ".txt" not in suffixes)


def _are_mats(paths: Sequence[Path], scored: bool, box_order: str | None) -> bool:
    if missing := [path for path in paths if not path.exists()]:
        raise UserError(f"No such file or folder: {listing(missing)}.")
    kinds = {holds_mats(path) for path in paths}
    if len(kinds) != 1:
        raise UserError("Pass either folders of .mat files or COCO results files as --proposals.")
    are_mats = kinds.pop()
    if are_mats and scored:
        raise UserError(
            "This model corrects a detector's classes and scores, so it needs a COCO results "
            f"file, which {paths[0]} is not."
        )
    if are_mats and box_order not in BOX_ORDERS:
        raise UserError(
            f".mat files need --box_order, one of {', '.join(BOX_ORDERS)}. MCG's are yxyx1, and "
            "those of Fast R-CNN's Selective Search demo xyxy0."
        )
    if box_order and not are_mats:
        raise UserError("--box_order is for .mat files. COCO results are [x, y, width, height].")
    return are_mats


def _check_coverage(
    examples: Sequence[Example],
    found: Collection[Example],
    splits: Splits,
    paths: Sequence[Path],
    are_mats: bool,
) -> None:
    missing = [example for example in examples if example not in found]
    names = listing([example.file_name for example in missing])
    if missing and are_mats:
        raise UserError(
            f"{len(missing)} image(s) have no NAME.mat or NAME_boxes.mat in {listing(paths)}: "
            f"{names}."
        )
    wanted = set(examples)
    for name, split in splits.items():
        if not wanted.isdisjoint(split) and not any(example in found for example in split):
            raise UserError(
                f"No image of the {name} split has a row in {listing(paths)}. "
                "Add that split's results with another --proposals."
            )
    if missing:
        logger.warning("%d image(s) have no rows, and so no boxes: %s.", len(missing), names)


def _assign[Entry](
    find: Callable[[Sequence[Example]], Mapping[Entry, Sequence[Example]]],
    path: Path,
    examples: Sequence[Example],
    splits: Splits,
) -> list[tuple[Entry, Example]]:
    """Pairs a source's entries with `examples`, given the images that each entry could mean.

    Where names or ids repeat across splits, the source is for the split that its name states.
    """
    everything = list(dict.fromkeys([*examples, *(e for split in splits.values() for e in split)]))
    wanted = set(examples)
    for scope in everything, splits.get(split_in(path.name) or "") or examples:
        found = find(scope)
        unclear = next((own for own in found.values() if len(set(map(_photo, own))) > 1), None)
        if unclear is None:
            return [(entry, e) for entry, own in found.items() for e in own if e in wanted]
    raise UserError(
        f"{path} has boxes that could belong to any of these images: "
        f"{listing([f'{e.file_name} (id {e.id})' for e in unclear or ()])}. Pass one --proposals "
        "for each split, with train or val in its name."
    )


def _photo(example: Example) -> object:
    """The same for one file that two splits list."""
    return example.source if isinstance(example.source, Path) else example


def _from_mats(
    folder: Path, examples: Sequence[Example], splits: Splits, box_order: str, count: int | None
) -> dict[Example, Proposed]:
    pairs = _assign(partial(find_mats, folder), folder, examples, splits)
    return {
        e: tidied(Proposed(read_mat(file, box_order, e.height, e.width)), e.height, e.width, count)
        for file, e in progress(pairs, "Reading proposals", unit="image", delay=2)
    }


def _from_results(
    path: Path,
    examples: Sequence[Example],
    splits: Splits,
    categories: Sequence[Category] | None,
    count: int | None,
) -> dict[Example, Proposed]:
    """Without `categories`, the rows' classes are ignored and their scores only rank them."""
    results = load_rows(path, scored=bool(categories))
    by_image: dict[Example, list[int]] = defaultdict(list)
    for key, e in _assign(partial(images_meant, results), path, examples, splits):
        by_image[e] += results.by_image[key]
    if results.rows and not by_image and not splits:
        raise UserError(
            f"{path} has no row for any of these images. Its rows are for: "
            f"{listing([name or image_id for image_id, name in results.by_image])}."
        )
    refuse_other_box_formats(results, by_image)
    labels = None
    if categories:
        for r in np.flatnonzero((results.scores < 0) | (results.scores > 1)).tolist():
            raise UserError(
                f"Row {r + 1} of {path} scores {results.scores[r]:g}. Scores must be from 0 to 1."
            )
        labels = np.array(known_labels(results, categories, by_image), np.int32)
    found = {}
    for example, own in by_image.items():
        boxes, scores = results.corners(own, example), results.scores[own]
        kept = np.argsort(-scores, kind="stable")
        if labels is None:
            # A detector may give one box under several classes.
            kept = kept[np.sort(np.unique(boxes[kept], axis=0, return_index=True)[1])]
            proposed = Proposed(boxes[kept])
        else:
            kept = kept[labels[own][kept] >= 0]
            proposed = Proposed(boxes[kept], labels[own][kept], scores[kept].astype(np.float32))
        found[example] = tidied(proposed, example.height, example.width, count)
    return found


def tidied(proposed: Proposed, height: int, width: int, count: int | None) -> Proposed:
    """The first `count` boxes that are in the image, clipped, and in 16 bits if they are whole."""
    boxes = np.clip(proposed.boxes, 0, [width, height] * 2)
    kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))[:count]
    boxes = boxes[kept]
    whole = np.minimum(boxes, np.iinfo(np.uint16).max).astype(np.uint16)
    return Proposed(
        whole if np.array_equal(whole, boxes) else boxes.astype(np.float32),
        None if proposed.labels is None else proposed.labels[kept],
        None if proposed.scores is None else proposed.scores[kept],
    )

"""Which image file each row of a COCO results file is about. An unsure match is never made."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.data.dataset import Dataset, Example
from ctx_tf.data.images import image_size
from ctx_tf.data.names import FileIndex, folded
from ctx_tf.data.readers.draft import listing
from ctx_tf.data.readers.files import absolute
from ctx_tf.data.results.files import ImageKey, ResultRows
from ctx_tf.data.results.matching import Meant, images_meant
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

_COCO_DIGITS = 12
_CURE = "Give the rows a file_name, or pass their annotation file as --data."


def match_images(
    keys: Collection[ImageKey], paths: Sequence[Path], labelled: Meant | None, source: object
) -> list[ImageKey | None]:
    """For each path the key of its rows, if it has any. `source` names the rows in messages.

    `labelled` is the result of `labelled_images`, which names the files of bare ids.
    """
    paths = [absolute(path) for path in paths]
    names = {key: key[1] for key in keys if key[1]}
    nameless = [key for key in keys if not key[1]]
    if labelled is not None:
        names |= _names_in(labelled, [key for key in nameless if key[0]], paths, source)
        nameless = [key for key in nameless if key not in names]
    if ("", "") in nameless and (len(paths) > 1 or len(keys) > 1):
        raise UserError(f"{source} has rows whose image_id is null. Give each a file_name.")
    fitting = zip(_by_name(names, paths), _by_id(nameless, paths), strict=True)
    found = {path: named or counted for path, (named, counted) in zip(paths, fitting, strict=True)}
    claims = defaultdict(list)
    for path, own in found.items():
        if len(own) > 1:
            raise UserError(f"{path} could be any of these images in {source}: {_listed(own)}.")
        for key in own:
            claims[key].append(path)
    for key, rivals in claims.items():
        if len(rivals) > 1:
            raise UserError(
                f"The image {_listed([key])} in {source} could be any of {listing(rivals)}. "
                "Pass only the right one, or put the folders in each row's file_name."
            )
    if keys and paths and not claims:
        cure = _CURE if nameless else "Check each row's file_name, folders included."
        raise UserError(
            f"{source} has no row that is surely for one of these images. Its rows are for: "
            f"{_listed(keys)}. {cure}"
        )
    if left_out := [key for key in keys if key not in claims]:
        logger.info("Leaving out the rows of %d image(s) that were not asked for.", len(left_out))
    if bare := [path.name for path, own in found.items() if not own]:
        logger.warning("%d image(s) have no rows in %s: %s.", len(bare), source, listing(bare))
    return [next(iter(found[path]), None) for path in paths]


def labelled_images(results: ResultRows, dataset: Dataset | None) -> Meant | None:
    """The images of --data that each key could mean, if it has any images."""
    examples = [e for split in dataset.splits.values() for e in split] if dataset else []
    return images_meant(results, examples) if examples else None


def examples_of(images: Sequence[Path], keys: Sequence[ImageKey | None]) -> dict[int, Example]:
    """By their places, the images that can be opened. Predicting reports the others."""
    examples = {}
    for i, (path, key) in enumerate(zip(images, keys, strict=True)):
        with suppress(UserError):
            examples[i] = example_of(key or ("", str(path)), path, *image_size(path))
    return examples


def example_of(key: ImageKey, path: Path, height: int, width: int) -> Example:
    """An image without labels."""
    none: Any = np.zeros(0)
    return Example(*key, path, height, width, none, none, none, none, (), ())


def _listed(keys: Collection[ImageKey]) -> str:
    return listing([f"{name} (id {id_})" if name else f"id {id_}" for id_, name in keys])


def _names_in(
    labelled: Meant, keys: Sequence[ImageKey], paths: Sequence[Path], source: object
) -> dict[ImageKey, str]:
    asked = set(paths)
    names = {
        key: {str(e.source) if e.source in asked else e.file_name for e in labelled[key]}
        for key in keys
        if labelled[key] or key[0].isdecimal()
    }
    if unsure := [key for key, own in names.items() if len(own) != 1]:
        raise UserError(
            f"--data has no image, or several, under these ids of {source}: {_listed(unsure)}. "
            "Pass the one annotation file that the results were made for."
        )
    return {key: min(own) for key, own in names.items()}


def _by_name(names: Mapping[ImageKey, str], paths: Sequence[Path]) -> list[list[ImageKey]]:
    """For each path its keys. A name may differ from it above its folder, if the file has moved."""
    found: list[list[ImageKey]] = [[] for _ in paths]
    matches = FileIndex(paths).match(list(names.values()), moved=False)
    for (key, name), places in zip(names.items(), matches, strict=True):
        for place in places:
            path, parts = paths[place], folded(name)
            is_end = folded(path)[-len(parts) : -1] == parts[:-1]
            # Unlike a Path, `isfile` takes any text.
            if is_end or not os.path.isfile(name) or (path.exists() and path.samefile(name)):  # noqa: PTH113
                found[place].append(key)
    return found


def _by_id(keys: Sequence[ImageKey], paths: Sequence[Path]) -> list[list[ImageKey]]:
    """An id may be a file's name or stem, or the number that ends the stem.

    A number that is not written as COCO writes it could be a coincidence. It counts only where
    every image has such a match, and the ids do not just count the images.
    """
    texts = {key[0]: key for key in keys if not key[0].isdecimal()}
    numbers = {int(key[0]): key for key in keys if key[0].isdecimal()}
    endings = [re.findall(r"\d*$", path.stem)[0] for path in paths]
    just_count = len(numbers) > 1 and max(numbers) - min(numbers) < 2 * len(numbers)
    are_ids = not just_count and all(digits and int(digits) in numbers for digits in endings)

    def own(path: Path, digits: str) -> ImageKey | None:
        if numbers and (are_ids or len(digits) == _COCO_DIGITS):
            return numbers.get(int(digits))
        return texts.get(path.name) or texts.get(path.stem) or texts.get("")

    return [[key] if key else [] for key in map(own, paths, endings, strict=True)]

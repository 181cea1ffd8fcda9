"""Finds the splits and images that a dataset's files speak of, however stale their paths."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from os.path import abspath, isfile, relpath
from pathlib import Path
from urllib.parse import unquote

from ctx_tf.data.images import IMAGE_SUFFIXES, is_image, walk
from ctx_tf.data.readers.draft import Notes, listing
from ctx_tf.data.splits import SPLIT_OF_WORD
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "photos"}
_MASK_FOLDERS = {"segmentationclass", "segmentationobject", "masks"}
_SUFFIXES = IMAGE_SUFFIXES | {".txt", ".xml"}
_LEVELS_NEARBY = 3


def folded(path: object) -> tuple[str, ...]:
    """A path's parts, blind to the kind of slash, letter case and the encoding of accents."""
    text = unicodedata.normalize("NFC", str(path)).lower().replace("\\", "/")
    return tuple(part for part in text.strip().split("/") if part not in ("", ".", ".."))


def split_in(path: object) -> str | None:
    """The split named by the last part of a path that names one, as in `train2017`."""
    for part in reversed(folded(path)):
        splits = {SPLIT_OF_WORD.get(word) for word in re.findall("[a-z]+", part)} - {None}
        if len(splits) == 1:
            return splits.pop()
    return None


def shared_head(*paths: Sequence[str]) -> int:
    """How many first parts the paths share."""
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def shared_tail(first: Sequence[str], second: Sequence[str]) -> int:
    """How many last parts two paths share."""
    return shared_head(first[::-1], second[::-1])


def absolute(path: str | Path) -> Path:
    """The path without `~` or `..`. Links stay, since their names may say which split they are."""
    return Path(abspath(Path(path).expanduser()))  # noqa: PTH100


@dataclass(frozen=True)
class Source:
    """What `--data` and `--images` stand for."""

    root: Path
    files: Sequence[Path]
    """All files under a folder, or those that were named."""
    is_folder: bool
    images: Path | None

    @property
    def is_lone(self) -> bool:
        """Whether this is a single file, which is one split whatever its name."""
        return not self.is_folder and len(self.files) == 1

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def split_of(self, path: Path) -> str | None:
        return split_in(relpath(path, self.root))

    def find_images(self, names: Iterable[str], annotations: Path) -> "ImageIndex":
        """The images in `--images`, or else in the nearest place that has one of `names`."""
        if self.images:
            return ImageIndex(self.images, walk(self.images))
        wanted = set(map(stem_of, names))
        if self.is_folder and (index := ImageIndex(self.root, self.files)).has_any(wanted):
            return index
        for folder in [self.root, *self.root.parents][:_LEVELS_NEARBY]:
            if (index := ImageIndex(folder, _likely_images(folder, annotations))).has_any(wanted):
                logger.info(
                    "Taking the images from under %s; --images sets another folder.", folder
                )
                return index
        return ImageIndex(self.root, ())

    def backgrounds(
        self, index: "ImageIndex", labelled: Sequence[Path], notes: Notes
    ) -> list[Path]:
        """The images without a label file that lie beside labelled ones.

        A folder outside the dataset that is mostly unlabelled is a pool of other images.
        """
        known, folders = set(labelled), {path.parent for path in labelled}
        others = [path for path in index.paths if path.parent in folders and path not in known]
        if len(others) <= len(known) or index.root.is_relative_to(self.root):
            return others
        for path in others:
            notes.add("Unlabelled images outside the dataset's folder, left out", path.name)
        return []


def _likely_images(folder: Path, annotations: Path) -> Iterable[Path]:
    """A folder's own files, and those in subfolders whose names suggest a dataset's images."""
    for child in sorted(folder.glob("[!.]*")):
        words = set(re.findall("[a-z]+", child.name.lower()))
        is_usual = words and words <= _IMAGE_FOLDERS | SPLIT_OF_WORD.keys()
        if is_image(child):
            yield child
        elif is_usual or annotations.stem.endswith(f"_{child.name}"):
            yield from walk(child)


class ImageIndex:
    """The images under one folder, looked up by the end of their paths."""

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        self._folder = cache(self._describe)
        self._by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        for file in filter(is_image, files):
            if file.parent.name.lower() not in _MASK_FOLDERS:
                self._by_stem[stem_of(file.name)].append(file)

    @property
    def paths(self) -> list[Path]:
        return sorted(path for paths in self._by_stem.values() for path in paths)

    def has_any(self, stems: set[str]) -> bool:
        return not stems.isdisjoint(self._by_stem)

    def split_of(self, image: Path) -> str | None:
        return self._folder(image.parent)[1]

    def locate_all(self, names: Sequence[str], near: Path, split: str | None) -> list[Path]:
        """A path for each name, which does not exist where the image is missing.

        Where names differ only in their folders, a file goes to the one that fits it best, so
        that a missing image is never replaced by its namesake.
        """
        found = {name: self.locate(name, near, split) for name in names}
        claims: defaultdict[Path, dict[tuple[str, ...], int]] = defaultdict(dict)
        for name, path in found.items():
            if path:
                claims[path][folded(name)] = shared_tail(folded(name), folded(path))
        foreign = self._namesakes_in_other_splits(claims, split)

        def settled(name: str) -> Path:
            path, key = found[name], folded(name)
            if path and (path not in foreign or claims[path][key] > 1):
                fits = claims[path]
                if all(fits[key] > fit for other, fit in fits.items() if other != key):
                    return path
            guess = self.root / name.replace("\\", "/")
            return self.root / (split or "") / guess.name if path == guess else guess

        return [settled(name) for name in names]

    def locate(
        self, name: str, near: Path, split: str | None, *, any_suffix: bool = False
    ) -> Path | None:
        """The image that best fits a name which the annotation file `near` gives."""
        name = name.strip().replace("\\", "/")
        for spelling in dict.fromkeys([name, unquote(name).rpartition("?d=")[2]]):
            parts = folded(spelling) or ("",)
            matches = self._by_stem.get(stem_of(parts[-1]), [])
            exact = [path for path in matches if folded(path.name) == parts[-1:]]
            if exact or (matches and (any_suffix or not is_image(Path(name)))):
                return self._best(exact or matches, spelling, near, split)
        folders = [self.root, *near.parents][: 1 + _LEVELS_NEARBY * ("/" in name)]
        return next((absolute(f / name) for f in folders if isfile(f / name)), None)  # noqa: PTH113

    def _best(self, paths: list[Path], name: str, near: Path, split: str | None) -> Path:
        if len(paths) == 1:
            return paths[0]

        def fit(path: Path) -> tuple[int, ...]:
            parts, own_split = self._folder(path.parent)
            return (
                shared_tail(folded(name)[:-1], parts),
                shared_head(path.parent.parts, near.parent.parts),
                (own_split == split) - (own_split not in (split, None)),
                not _IMAGE_FOLDERS.isdisjoint(parts[-2:]),
                -len(parts),
                name.endswith(path.name),
            )

        best = max(map(fit, paths))
        first, *others = (path for path in paths if fit(path) == best)
        if others:
            raise UserError(
                f"{near} names the image {name}, which could be any of "
                f"{listing([first, *others])}. Pass --images with the right folder."
            )
        return first

    def _namesakes_in_other_splits(self, paths: Iterable[Path], split: str | None) -> set[Path]:
        """Those of `paths` in another split's folder, if names repeat from split to split."""
        splits = {path: self.split_of(path) for path in paths}
        foreign = {path for path, own in splits.items() if split and own not in (split, None)}
        repeats = foreign and any(len(self._by_stem[stem_of(path.name)]) > 1 for path in splits)
        return foreign if repeats and split in splits.values() else set()

    def _describe(self, folder: Path) -> tuple[tuple[str, ...], str | None]:
        return folded(folder), split_in(relpath(folder, self.root))


def stem_of(name: str) -> str:
    """A file's folded name without its folders, or an image's or label file's suffix."""
    last = (folded(unquote(name)) or ("",))[-1].rpartition("?d=")[2]
    stem, _, suffix = last.rpartition(".")
    return stem if f".{suffix}" in _SUFFIXES else last


def names_within(paths: Sequence[Path]) -> list[str]:
    """Each path relative to the folder that holds them all."""
    depth = shared_head(*{path.parent.parts for path in paths})
    return ["/".join(path.parts[depth:]) for path in paths]

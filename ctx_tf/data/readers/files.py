"""Finds the splits and images that a dataset's files speak of, however stale their paths."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from os.path import abspath, isfile, relpath
from pathlib import Path

from ctx_tf.data.images import is_image, walk
from ctx_tf.data.names import FileIndex, folded, shared_head, stem_of
from ctx_tf.data.readers.draft import Notes, listing
from ctx_tf.data.splits import SPLIT_OF_WORD
from ctx_tf.errors import UserError
from ctx_tf.files import PathLike, local_path

logger = logging.getLogger(__name__)

_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "photos"}
_MASK_FOLDERS = {"segmentationclass", "segmentationobject", "masks"}
# Label Studio puts eight hex digits before the name of an upload. A date is not taken for them.
_UPLOAD_PREFIX = re.compile(r"(?<![^/])(?!20[0-3]\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)(?=[^/]+$)")
_LEVELS_NEARBY = 3


def split_in(path: object) -> str | None:
    """The split named by the last part of a path that names one, as in `train2017`."""
    for part in reversed(folded(path)):
        splits = {SPLIT_OF_WORD.get(word) for word in re.findall("[a-z]+", part)} - {None}
        if len(splits) == 1:
            return splits.pop()
    return None


def absolute(path: PathLike) -> Path:
    """The path without `~` or `..`. Links stay, since their names may say which split they are."""
    return Path(abspath(local_path(path)))  # noqa: PTH100


def dataset_files(folder: Path) -> list[Path]:
    """The files under a folder. Where `train` and `val` link to one folder, both are read."""
    return walk(
        folder, lambda link: split_in(link.name) not in (None, split_in(link.resolve().name))
    )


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

    def find_images(self, names: Iterable[str], annotations: Path) -> ImageIndex:
        """The images in `--images`, or else in the nearest place that has one of `names`."""
        if self.images:
            return ImageIndex(self.images, dataset_files(self.images))
        wanted = list(names)
        if self.is_folder and (index := ImageIndex(self.root, self.files)).has_any(wanted):
            return index
        for folder in [self.root, *self.root.parents][:_LEVELS_NEARBY]:
            if (index := ImageIndex(folder, _likely_images(folder, annotations))).has_any(wanted):
                logger.info(
                    "Taking the images from under %s; --images sets another folder.", folder
                )
                return index
        return ImageIndex(self.root, ())

    def backgrounds(self, index: ImageIndex, labelled: Sequence[Path], notes: Notes) -> list[Path]:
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
        self.paths = sorted(
            f for f in files if is_image(f) and f.parent.name.lower() not in _MASK_FOLDERS
        )
        depth = max(1, len(root.parts) - 1)
        self._index = FileIndex("/".join(path.parts[depth:]) for path in self.paths)

    def has_any(self, names: Iterable[str]) -> bool:
        return any(self._find(name, True)[1] for name in names)

    def stem_for(self, label: Path) -> str:
        """The stem of the image that a label file is named after."""
        paths = self._find(label.name, True)[1]
        return stem_of((paths or [label])[0].name)

    def split_of(self, image: Path) -> str | None:
        return self._folder(image.parent)[1]

    def locate_all(self, names: Sequence[str], near: Path, split: str | None) -> list[Path]:
        """A path for each name, which does not exist where the image is missing.

        Where names differ only in their folders, a file goes to the one that fits it best, so
        that a missing image is never replaced by its namesake.
        """
        found = {name: self.locate(name, near, split) for name in names}
        claims: defaultdict[Path, dict[tuple[str, ...], float]] = defaultdict(dict)
        for name, path in found.items():
            if path:
                claims[path][folded(name)] = self._find(name, False)[0]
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
        if paths := self._find(name, any_suffix)[1]:
            return self._best(paths, name, near, split)
        folders = [self.root, *near.parents][: 1 + _LEVELS_NEARBY * ("/" in name)]
        return next((absolute(f / name) for f in folders if isfile(f / name)), None)  # noqa: PTH113

    def _find(self, name: str, any_suffix: bool) -> tuple[float, list[Path]]:
        """How well the closest paths fit a name, and those paths."""
        name = name.strip().replace("\\", "/")
        fit, places = self._index.find(name, any_suffix=any_suffix)
        if places:
            return fit, [self.paths[place] for place in places]
        fit, places = self._index.find(_UPLOAD_PREFIX.sub("", name), any_suffix=any_suffix)
        return fit - 0.5, [self.paths[place] for place in places]

    def _best(self, paths: list[Path], name: str, near: Path, split: str | None) -> Path:
        if len(paths) == 1:
            return paths[0]

        def fit(path: Path) -> tuple[int, ...]:
            parts, own_split = self._folder(path.parent)
            return (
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
        repeats = foreign and any(len(self._find(path.stem, True)[1]) > 1 for path in splits)
        return foreign if repeats and split in splits.values() else set()

    def _describe(self, folder: Path) -> tuple[tuple[str, ...], str | None]:
        return folded(folder), split_in(relpath(folder, self.root))


def names_within(paths: Sequence[Path]) -> list[str]:
    """Each path relative to the folder that holds them all."""
    depth = shared_head(*{path.parent.parts for path in paths})
    return ["/".join(path.parts[depth:]) for path in paths]

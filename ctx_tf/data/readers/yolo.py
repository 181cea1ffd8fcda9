"""YOLO: a text file for each image, with a normalised box or polygon on each line."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from ctx_tf.data.images import image_size, is_image, walk
from ctx_tf.data.readers.draft import (
    Draft,
    Notes,
    Part,
    Shape,
    bounds,
    listing,
    read_lines,
    to_pixels,
)
from ctx_tf.data.readers.files import ImageIndex, Source, folded, names_within, stem_of
from ctx_tf.data.readers.yolo_config import YAML_SUFFIXES, Config, is_names_file, read_config
from ctx_tf.data.splits import SPLIT_OF_WORD
from ctx_tf.errors import UserError

_LABEL_LINE = re.compile(rb"\W*\d[\d.]*([ \t,]+[-\d.eE]+){4}")
_NAMES_KEY = re.compile(rb"^\W*names\W*:", re.MULTILINE | re.IGNORECASE)


def find(source: Source) -> list[Path]:
    """The files that describe a YOLO dataset in a source: the topmost YAML, or else names files."""
    yamls = source.with_suffix(*YAML_SUFFIXES)
    names = [file for file in source.files if is_names_file(file)]
    if not source.is_folder:
        return yamls or names or source.with_suffix(".data")
    names = names if names and has_labels(source) else []
    usual = [file for file in yamls if file.stem.lower() in ("data", "dataset")]
    files = usual or [file for file in yamls if _NAMES_KEY.search(file.read_bytes())]
    if files:
        depth = min(len(file.parts) for file in files)
        return [file for file in files if len(file.parts) == depth]
    # Roboflow and labelImg put a copy of the names in each split's folder.
    names.sort(key=lambda file: len(file.parts))
    return list({tuple(filter(None, read_lines(file))): file for file in names[::-1]}.values())


def has_labels(source: Source) -> bool:
    return any(map(_holds_labels, source.with_suffix(".txt")))


def read(source: Source, files: Sequence[Path], notes: Notes) -> dict[str, Part]:
    if len(files) > 1:
        raise UserError(f"Several files list classes: {listing(files)}. Pass one as --data.")
    config = read_config(files[0])
    if not source.is_folder:
        source = replace(source, files=list(walk(source.root)), is_folder=True)
    texts = [file for file in source.with_suffix(".txt") if not is_names_file(file)]
    index = source.find_images((file.name for file in texts), config.file)
    splits = _stated_splits(config, index, texts, source.images is not None, notes)
    splits = splits or _splits_by_folder(source, index, texts, notes)
    images = sorted({path for paths in splits.values() for path in paths})
    if not images:
        raise UserError(f"Found no images for {config.file}. Pass their folder as --images.")
    labels = _pair(images, source, index)
    parts = {}
    for split, paths in splits.items():
        if split != "test" and not any(path in labels for path in paths):
            raise UserError(
                f"Found no label files for the {split} images of {config.file}, such as "
                f"{paths[0]}. They belong beside the images, or in `labels` beside `images`."
            )
        drafts = _drafts(sorted(set(paths)), labels, config, notes)
        parts[split] = Part(str(config.file), config.categories, drafts)
    return parts


def _holds_labels(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(_LABEL_LINE.match(stream.read(400)))


def _stated_splits(
    config: Config, index: ImageIndex, texts: Sequence[Path], moved: bool, notes: Notes
) -> dict[str, list[Path]]:
    """The images of each split that the config, or a list such as train.txt, points to."""
    entries = config.entries or {
        SPLIT_OF_WORD[file.stem.lower()]: [file.name]
        for file in texts
        if file.parent == config.file.parent
        and file.stem.lower() in SPLIT_OF_WORD
        and not _holds_labels(file)
    }
    splits: defaultdict[str, list[Path]] = defaultdict(list)
    lost = []
    for split, own in entries.items():
        for entry in own:
            place = config.resolve(entry)
            if place and place.is_file():
                paths = index.locate_all(list(filter(None, read_lines(place))), place, split)
            else:
                paths = list(filter(is_image, walk(place))) if place and not moved else []
            if not paths and len(own) == 1:
                paths = [path for path in index.paths if index.split_of(path) == split]
            if paths:
                splits[split] += paths
            else:
                lost.append((split, entry))
    for split, entry in lost if splits else ():
        if split == "train" or split in splits:
            raise UserError(f"{config.file} has `{split}: {entry}`, where there are no images.")
        notes.add(f"Splits in {config.file.name} that are not on disk, left out", split)
    return splits


def _splits_by_folder(
    source: Source, index: ImageIndex, texts: Sequence[Path], notes: Notes
) -> dict[str, list[Path]]:
    """Splits by the images' folders, or else by their label files'."""
    label_splits = {stem_of(file.name): source.split_of(file.parent) for file in texts}
    labelled = [path for path in index.paths if stem_of(path.name) in label_splits]
    splits = defaultdict(list)
    for path in labelled + source.backgrounds(index, labelled, notes):
        splits[index.split_of(path) or label_splits.get(stem_of(path.name)) or "train"].append(path)
    return splits


def _key(path: Path) -> tuple[str, ...]:
    """What an image and its label file have in common in the usual layouts."""
    folders = (part for part in folded(path.parent) if part not in ("images", "labels"))
    return (*folders, stem_of(path.name))


def _pair(images: Sequence[Path], source: Source, index: ImageIndex) -> dict[Path, Path]:
    """The label file of each image that has one. Only outside the usual layouts is it searched."""
    folders = {path.parent for path in images}
    folders |= {Path("labels".join(str(folder).rsplit("images", 1))) for folder in folders}
    files = {*source.with_suffix(".txt"), *(f for folder in folders for f in folder.glob("*.txt"))}
    by_key, by_stem = defaultdict(list), defaultdict(list)
    for file in sorted(files):
        by_key[_key(file)].append(file)
        by_stem[stem_of(file.name)].append(file)
    usual = {path.parent for path in images if _key(path) in by_key}
    namesakes = Counter(stem_of(path.name) for path in images)
    labels = {}
    for path in images:
        stem = stem_of(path.name)
        found = by_key[_key(path)] if path.parent in usual else by_stem[stem]
        if path.parent not in usual and max(namesakes[stem], len(found)) > 1:
            found = [f for f in found if source.split_of(f.parent) == index.split_of(path)]
        if len(found) > 1:
            raise UserError(f"{path} has several label files: {listing(found)}. Keep one.")
        if found:
            labels[path] = found[0]
    _refuse_orphans(files, labels, set(index.paths) - set(images))
    return labels


def _refuse_orphans(files: set[Path], labels: dict[Path, Path], unlisted: set[Path]) -> None:
    """Refuses label files that lie among those in use, and whose image is nowhere."""
    paired = set(labels.values())
    in_use, stems = {file.parent for file in paired}, {stem_of(path.name) for path in unlisted}
    unpaired = (file for file in sorted(files - paired) if file.parent in in_use)
    if orphans := [f for f in unpaired if stem_of(f.name) not in stems and _holds_labels(f)]:
        raise UserError(
            f"The images of {len(orphans)} label file(s) are missing: {listing(orphans)}. "
            "Restore the images, or remove these files."
        )


def _drafts(
    paths: Sequence[Path], labels: dict[Path, Path], config: Config, notes: Notes
) -> list[Draft]:
    drafts, problems = [], []
    for place, (path, name) in enumerate(zip(paths, names_within(paths), strict=True), 1):
        try:
            draft = Draft(place, name, path, *image_size(path))
        except UserError as error:
            problems.append(str(error).rstrip("."))
            continue
        if path not in labels:
            notes.add("Images with no label file", name)
        for number, line in enumerate(read_lines(labels[path]) if path in labels else (), 1):
            if not (fields := line.partition("#")[0].split()):
                continue
            try:
                draft.shapes.append(_shape(fields, draft, config, notes))
            except ValueError as error:
                raise UserError(f"{labels[path]}, line {number}: {error}.") from error
        drafts.append(draft)
    if problems:
        raise UserError(f"{len(problems)} image(s) cannot be read: {listing(problems)}.")
    return drafts


def _shape(fields: Sequence[str], draft: Draft, config: Config, notes: Notes) -> Shape:
    category, *values = map(float, fields)
    if not any(category == known.id for known in config.categories):
        raise ValueError(
            f"class {fields[0]} is unknown, as {config.file.name} lists "
            f"{len(config.categories)} classes, counted from 0"
        )
    if len(values) > 4 and (config.has_keypoints or len(values) == 5):
        notes.add("Label lines with values after the box, which are ignored", draft.file_name)
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise ValueError("expected a class, then `x y width height` or a polygon's `x y` pairs")
    if median(values) > 2:
        raise ValueError("the coordinates look like pixels, but YOLO needs shares from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return Shape(int(category), to_pixels(corners, draft.height, draft.width))
    polygon = np.array(to_pixels(values, draft.height, draft.width))
    return Shape(int(category), bounds([polygon]), mask=[polygon])

"""COCO JSON, in the layouts of COCO itself, Roboflow, CVAT and Label Studio."""

import json
import mmap
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import filterfalse
from os.path import isfile
from pathlib import Path
from urllib.parse import urlsplit

from ctx_tf.data.coco_writer import unused_ids
from ctx_tf.data.dataset import Category
from ctx_tf.data.images import image_size
from ctx_tf.data.readers.coco_rows import (
    MALFORMED,
    Row,
    compact,
    is_brushed,
    is_set,
    read_id,
    read_shape,
    refuse_other_box_formats,
)
from ctx_tf.data.readers.draft import Draft, Notes, Part, clean_name, drop_repeats, listing
from ctx_tf.data.readers.files import Source, split_in
from ctx_tf.errors import UserError

_OTHER_TASKS = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info|labels)_")
_USUAL_NAME = re.compile(r"instances|annotations|^(train|val|valid|test)\.json", re.IGNORECASE)
_COCO_KEY = re.compile(rb'"(annotations|images)"\s*:\s*\[')
_BOX_KEY = re.compile(rb'"bbox"\s*:')
_NAME_KEYS = ("file_name", "filename", "coco_url", "flickr_url", "url")


def find(source: Source) -> list[Path]:
    """The annotation files in a source."""
    files = source.with_suffix(".json")
    if source.is_lone:
        return files
    # A damaged file that is named like annotations must be reported, not passed over.
    files = [file for file in files if _USUAL_NAME.search(file.name) or _holds(file, _COCO_KEY)]
    plain = [file for file in files if not _OTHER_TASKS.match(file.name)]
    if any(file.name.startswith("instances_") for file in plain):
        return plain
    taken = set(map(source.split_of, plain))
    return [
        file
        for file in files
        if file in plain or (source.split_of(file) not in taken and _holds(file, _BOX_KEY))
    ]


def read(source: Source, files: Sequence[Path], notes: Notes) -> dict[str, Part]:
    by_split = defaultdict(list)
    for file in files:
        by_split[source.split_of(file)].append(file)
    unnamed = by_split.pop(None, [])
    if "train" in by_split:
        by_split["train"] += filter(_subset, unnamed)
        for file in filterfalse(_subset, unnamed):
            notes.add("Annotation files that name no split, left out", file.name)
    elif unnamed:
        by_split["train"] = unnamed
    parts = {}
    for split, own in by_split.items():
        if len(own) > 1 and not all(map(_subset, own)):
            raise UserError(
                f"Several annotation files could be the {split} split: {listing(own)}. "
                "Pass one as --data, or name them after their splits (train, val, test)."
            )
        part, stated_splits = _read_file(source, own[0], notes)
        for file in own[1:]:
            notes.add(f"Subsets added to {split}", _subset(file))
            _extend(part, _read_file(source, file, notes)[0], _subset(file))
        if len(files) == 1 and stated_splits:
            pairs = list(zip(part.drafts, stated_splits, strict=True))
            return {
                name: replace(part, drafts=[draft for draft, own in pairs if own == name])
                for name in set(stated_splits)
            }
        parts[split if split and not source.is_lone else "train"] = part
    _refuse_borrowed_images(source, parts)
    return parts


def _subset(file: Path) -> str:
    """`night` for CVAT's annotations/instances_night.json with images/night. Otherwise empty."""
    name = file.stem.removeprefix("instances_")
    is_cvats = name != file.stem and not re.fullmatch(r"[a-z]+201[457]", name)
    return name if is_cvats and (file.parent.parent / "images" / name).is_dir() else ""


def _extend(part: Part, subset: Part, name: str) -> None:
    """Adds a subset's images, which CVAT numbers, and may name, anew."""
    if set(subset.categories) != set(part.categories):
        raise UserError(
            f"{part.origin} and {subset.origin} list other classes. Pass one as --data."
        )
    ids, names = {str(d.id) for d in part.drafts}, {d.file_name for d in part.drafts}
    unused = unused_ids(draft.id for draft in (*part.drafts, *subset.drafts))
    for draft in subset.drafts:
        draft.id = next(unused) if str(draft.id) in ids else draft.id
        draft.file_name = f"{name}/" * (draft.file_name in names) + draft.file_name
    part.drafts = [*part.drafts, *subset.drafts]
    part.has_owners |= subset.has_owners


def _refuse_borrowed_images(source: Source, parts: dict[str, Part]) -> None:
    """Where a split's images are absent, its names may all lead to namesakes in another split."""
    first: dict[object, tuple[str, Draft]] = {}
    for split, part in parts.items():
        for draft in part.drafts:
            other, twin = first.setdefault(draft.source, (split, draft))
            if other == split or [s.box for s in twin.shapes] == [s.box for s in draft.shapes]:
                continue
            path = Path(str(draft.source))
            if source.split_of(path.parent) and path.exists():
                raise UserError(
                    f"{other} and {split} both lead to {path}, with different boxes. "
                    "Restore the images of the split that it does not belong to."
                )


def _holds(file: Path, key: re.Pattern[bytes]) -> bool:
    if not file.stat().st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return bool(key.search(text))


def _read_file(source: Source, file: Path, notes: Notes) -> tuple[Part, list[str]]:
    """A file's content, and its images' splits where each image has a `split` field."""
    content = _load(file, source.is_lone)
    with _blaming(file, "a category"):
        categories = [
            Category(read_id(c["id"]), clean_name(c["name"]), clean_name(c.get("supercategory")))
            for c in content.get("categories") or ()
        ]
    drafts = _drafts(source, file, content["images"])
    by_id = {str(draft.id): draft for draft in drafts}
    rows, unknown = content["annotations"] or [], []
    with _blaming(file, "an annotation"):
        all_crowds = all(is_set(row.get("iscrowd")) for row in rows)
    for place, row in enumerate(rows, 1):
        try:
            if draft := by_id.get(str(read_id(row["image_id"]))):
                if row.get("bad_mask"):
                    notes.add("Unusable segmentations, left out", draft.file_name)
                if is_set(row.get("iscrowd")) and (all_crowds or is_brushed(row)):
                    notes.add("Masks that CVAT marks as crowds, read as objects", draft.file_name)
                    row["iscrowd"] = 0
                draft.shapes.append(read_shape(row))
            else:
                unknown.append(row["image_id"])
        except MALFORMED as error:
            raise _blame(file, f"annotation number {place}", error) from error
    # Repeated image ids are the likelier cause where there are both, and are reported later.
    if unknown and len(by_id) == len(drafts):
        raise UserError(
            f"{file} has annotations for unknown images, with ids: {listing(unknown)}. "
            "List those images, or remove their annotations."
        )
    refuse_other_box_formats(file, drafts)
    for draft in drafts:
        drop_repeats(draft, notes)
    splits = [image.get("split") for image in content["images"]]
    part = Part(str(file), categories, drafts, any("attached_to" in row for row in rows))
    return part, splits if all(s in ("train", "val", "test") for s in splits) else []


def _load(file: Path, is_lone: bool) -> Row:
    try:
        content = json.loads(file.read_bytes(), object_hook=compact)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from error
    if is_lone and isinstance(content, dict) and "categories" in content:
        content.setdefault("annotations", [])  # COCO's lists of test images have none.
    for key in ("images", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(key, ""), list):
            raise UserError(
                f'{file} is not a COCO annotation file: it has no "{key}" list. '
                "Export the labels as COCO, YOLO or Pascal VOC."
            )
    return content


@contextmanager
def _blaming(file: Path, what: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise _blame(file, what, error) from error


def _blame(file: Path, what: str, error: Exception) -> UserError:
    fault = f"has no {error} field" if isinstance(error, KeyError) else f"is malformed: {error}"
    return UserError(f"{file}: {what} {fault}.")


def _file_name(image: Row) -> str:
    """LVIS states only a URL, which ends in the image's folder and name."""
    key = next((key for key in _NAME_KEYS if image.get(key)), "file_name")
    name = str(image[key]).replace("\\", "/")
    if key != "file_name" and "://" in name:
        return "/".join(urlsplit(name).path.split("/")[-2:]).lstrip("/")
    return name


def _drafts(source: Source, file: Path, images: Sequence[Row]) -> list[Draft]:
    with _blaming(file, "an image"):
        names = [_file_name(image) for image in images]
    split = source.split_of(file) or split_in(file.parent.name)
    index, subset = source.find_images(names, file), _subset(file)
    home = file.parent.parent / "images" / subset
    wanted = [f"{subset}/{n}" if subset and isfile(home / n) else n for n in names]  # noqa: PTH113
    paths: dict[int, Path] = {}
    for own in {str(image.get("split")) for image in images}:
        places = [i for i, image in enumerate(images) if str(image.get("split")) == own]
        found = index.locate_all([wanted[i] for i in places], file, split_in(own) or split)
        paths.update(zip(places, found, strict=True))
    drafts = []
    for place, (image, name) in enumerate(zip(images, names, strict=True)):
        path = paths[place]
        with _blaming(file, f"the image {name}"):
            height, width = (round(float(image.get(side) or 0)) for side in ("height", "width"))
            if min(height, width) <= 0:
                height, width = image_size(path)
            drafts.append(Draft(read_id(image["id"]), name, path, height, width))
    return drafts

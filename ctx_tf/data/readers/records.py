"""TFRecords of the Model Garden and of TensorFlow Datasets. Images stay on disk."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctx_tf.data.dataset import Category, ImageSource
from ctx_tf.data.images import image_size
from ctx_tf.data.names import find_class
from ctx_tf.data.readers.draft import Draft, Notes, Part, Shape, clean_name, read_text, to_pixels
from ctx_tf.data.readers.files import ImageIndex, Source
from ctx_tf.data.splits import SPLIT_OF_WORD
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import Id

_RECORD_NAME = re.compile(r"\.(tf)?rec(ord)?s?\b|-\d+-of-\d+$", re.IGNORECASE)
_HEADER = struct.Struct("<Q4x")
_FOOTER_SIZE = 4
_Features = Mapping[str, Sequence[Any]]


@dataclass(frozen=True, slots=True)
class FileSlice:
    """An encoded image inside a record file."""

    path: Path
    offset: int
    length: int
    name: str

    def read_bytes(self) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.length)

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


@dataclass(frozen=True)
class _Keys:
    """Where a kind of record keeps each field."""

    image: str
    id: str
    objects: str
    label: str
    corners: tuple[str, ...]


_GARDEN = _Keys(
    "image/encoded",
    "image/source_id",
    "image/object/",
    "class/label",
    ("bbox/xmin", "bbox/ymin", "bbox/xmax", "bbox/ymax"),
)
_TFDS = _Keys("image", "image/id", "objects/", "label", ())


def find(source: Source) -> list[Path]:
    return [file for file in source.files if _RECORD_NAME.search(file.name)]


def read(source: Source, files: Sequence[Path], notes: Notes) -> dict[str, Part]:
    """Reads Model Garden records, or the folder of a prepared TFDS dataset."""
    if source.is_folder and (files[0].parent / "dataset_info.json").exists():
        if len({file.parent for file in files}) > 1:
            raise UserError(f"{source.root} holds several datasets. Pass the folder of one.")
        return read_tfds(files[0].parent, notes)
    by_split = defaultdict(list)
    for file in files:
        by_split[(not source.is_lone and source.split_of(file)) or "train"].append(file)
    parts = {}
    for split, own in by_split.items():
        stated: dict[int, str] = {}
        drafts = _drafts(own, _GARDEN, stated, notes, _locator(source))
        names = _label_map(own[0].parent) | stated
        parts[split] = Part(str(own[0]), [Category(*item) for item in names.items()], drafts)
    return _with_all_categories(parts, notes)


def read_tfds(name: str | Path, notes: Notes) -> dict[str, Part]:
    """Reads a dataset that TFDS has prepared, by its name or folder. Downloads nothing."""
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.read_only_builder import builder_from_files
    except ImportError as error:
        raise UserError(f"Reading {name} needs the package tensorflow-datasets.") from error
    try:
        if isinstance(name, Path):
            info = tfds.builder_from_directory(name).info
        else:
            info = builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR")).info
    except (ValueError, OSError) as error:
        raise UserError(
            f"The TFDS dataset {name} is not prepared here. Run `tfds build {name}`, or set "
            "TFDS_DATA_DIR to the folder that holds it."
        ) from error
    try:
        names = dict(enumerate(map(clean_name, info.features["objects"]["label"].names)))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The TFDS dataset {name} has no `objects` with a `label`.") from error
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UserError(f"Build the TFDS dataset {name} with --file_format=tfrecord.")
    categories = [Category(*item) for item in names.items()]
    parts = {}
    for split, details in info.splits.items():
        if split in ("train", "val", "validation", "test"):
            files = [Path(file) for file in details.filepaths]
            drafts = _drafts(files, _TFDS, names, notes)
            parts[SPLIT_OF_WORD[split]] = Part(f"{name} ({split})", categories, drafts)
        else:
            notes.add("Splits other than train, validation and test, left out", split)
    return parts


def _records(file: Path) -> Iterator[tuple[int, bytes, _Features]]:
    """Each record's offset, bytes and features. TensorFlow's own readers give no offsets."""
    from google.protobuf.message import DecodeError
    from tensorflow.core.example.example_pb2 import Example

    size = file.stat().st_size
    with file.open("rb") as stream:
        while header := stream.read(_HEADER.size):
            offset = stream.tell()
            try:
                (length,) = _HEADER.unpack(header)
                if offset + length + _FOOTER_SIZE > size:
                    raise DecodeError
                record = stream.read(length)
                features = Example.FromString(record).features.feature
            except (struct.error, DecodeError) as error:
                raise UserError(
                    f"{file} is truncated, compressed or not a TFRecord file (at byte "
                    f"{offset - len(header)}). Write it again, without compression."
                ) from error
            stream.seek(_FOOTER_SIZE, 1)
            kinds = ((key, value, value.WhichOneof("kind")) for key, value in features.items())
            yield offset, record, {k: getattr(v, kind).value for k, v, kind in kinds if kind}


def _locator(source: Source) -> Callable[[str, Path], Path | None]:
    """Finds the images of records without pixels, as CVAT exports them by default."""
    index: ImageIndex | None = None

    def locate(name: str, file: Path) -> Path | None:
        nonlocal index
        index = index or source.find_images([name], file)
        return index.locate(name, file, source.split_of(file))

    return locate


def _drafts(
    files: Sequence[Path],
    keys: _Keys,
    names: dict[int, str],
    notes: Notes,
    locate: Callable[[str, Path], Path | None] | None = None,
) -> list[Draft]:
    """The images in `files`. Adds the class names that the records state to `names`."""
    drafts = []
    for file in files:
        for place, (offset, record, features) in enumerate(_records(file), 1):
            name = _text(features, "image/filename") or f"{file.name}-{place}"
            source: ImageSource | None
            if image := next(iter(features.get(keys.image, ())), b""):
                source = FileSlice(file, offset + record.index(image), len(image), name)
            elif not (source := locate(name, file) if locate else None):
                raise UserError(
                    f"Record {place} of {file} holds no pixels in `{keys.image}`, and {name} was "
                    "not found. Pass the folder of the images as --images."
                )
            size = [*features.get("image/height", ()), *features.get("image/width", ())]
            height, width = size if len(size) == 2 and min(size) > 0 else image_size(source)
            draft = Draft(_image_id(features, keys), name, source, int(height), int(width))
            try:
                draft.shapes = _shapes(features, keys, draft, names, notes)
            except ValueError as error:
                raise UserError(f"Record {place} of {file} is malformed: {error}.") from error
            drafts.append(draft)
    if len({draft.id for draft in drafts}) == 1 and (len(drafts) > 1 or drafts[0].id == ""):
        drafts.sort(key=lambda draft: draft.file_name)
        for place, draft in enumerate(drafts, 1):
            draft.id = place
    return drafts


def _text(features: _Features, key: str) -> str:
    value = next(iter(features.get(key, ())), "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _image_id(features: _Features, keys: _Keys) -> Id:
    text = _text(features, keys.id)
    return int(text) if re.fullmatch("0|[1-9][0-9]*", text) else text


def _shapes(
    features: _Features, keys: _Keys, draft: Draft, names: dict[int, str], notes: Notes
) -> list[Shape]:
    def column(key: str) -> Sequence[Any]:
        return features.get(keys.objects + key, ())

    def optional(key: str) -> Sequence[Any]:
        return column(key) or [None] * len(labels)

    # A class without a number goes by its name, until `_with_all_categories` gives it one.
    labels, flat = column(keys.label) or column("class/text"), column("bbox")
    corners = [column(key) for key in keys.corners] or [flat[start::4] for start in (1, 0, 3, 2)]
    extras = [optional(key) for key in ("id", "is_crowd", "area", "class/text")]
    if any(len(values) != len(labels) for values in corners + extras):
        raise ValueError(f"its `{keys.objects}` features differ in length")
    shapes = []
    for label, id_, crowd, area, text, *box in zip(labels, *extras, *corners, strict=True):
        if min(box[2:]) > 2:
            raise ValueError("its boxes look like pixels, but must be shares from 0 to 1")
        name = clean_name(text.decode(errors="replace")) if text else ""
        if isinstance(label, bytes):
            label = name or clean_name(label.decode(errors="replace"))
        elif name and names.setdefault(label, name) != name:
            raise ValueError(f"class {label} is named both {names[label]!r} and {name!r}")
        pixels = to_pixels(box, draft.height, draft.width)
        shapes.append(Shape(label, pixels, id_, bool(crowd), area))
    for _ in filter(None, [*column("difficult"), *column("is_difficult")]):
        notes.add("Objects marked difficult, kept as ordinary ones", draft.file_name)
    if column("mask"):
        notes.add("Images whose masks are not read from the records", draft.file_name)
    return shapes


def _label_map(folder: Path) -> dict[int, str]:
    """The class names in the label map beside the records, where there is exactly one."""
    files = list(folder.glob("*label*map*.pbtxt"))
    text, names = read_text(files[0]) if len(files) == 1 else "", {}
    for item in re.findall(r"item\s*:?\s*\{(.*?)\}", text, re.DOTALL):
        fields = dict(re.findall(r"(\w+)\s*:\s*(\d+|'[^']*'|\"[^\"]*\")", item))
        name = fields.get("display_name") or fields.get("name")
        if name and fields.get("id", "").isdecimal():
            names[int(fields["id"])] = clean_name(name.strip("'\""))
    return names


def _with_all_categories(parts: dict[str, Part], notes: Notes) -> dict[str, Part]:
    """Sorts each split's categories, adding those that its records give only a number or name."""
    known = {c.id: c.name for part in parts.values() for c in part.categories}
    shapes = {s: [shape for d in part.drafts for shape in d.shapes] for s, part in parts.items()}
    used = {shape.category for own in shapes.values() for shape in own}
    for label in sorted(label for label in used - set(known) if isinstance(label, int)):
        notes.add("Classes named by their number, for want of a label_map.pbtxt", label)
        known[label] = str(label)
    ids: dict[Id, Id] = {}
    stated = dict(known)
    for name in sorted(label for label in used if isinstance(label, str)):
        places = find_class(name, list(stated.values()))
        ids[name] = list(stated)[places[0]] if places else 1 + max(map(int, known), default=0)
        known.setdefault(ids[name], name)
    for split, part in parts.items():
        for shape in shapes[split]:
            shape.category = ids.get(shape.category, shape.category)
        labels = {*ids.values(), *(shape.category for shape in shapes[split])}
        names = {label: known[label] for label in labels} | {c.id: c.name for c in part.categories}
        part.categories = [Category(*item) for item in sorted(names.items())]
    return parts

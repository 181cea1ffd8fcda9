"""Pascal VOC: an XML file for each image, split by lists or by folder."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from string import digits
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from ctx_tf.data.dataset import Category
from ctx_tf.data.images import image_size, walk
from ctx_tf.data.names import FileIndex, class_key, folded, stem_of
from ctx_tf.data.readers.draft import (
    Draft,
    Notes,
    Part,
    Shape,
    bounds,
    clean_name,
    drop_repeats,
    read_lines,
    turned,
)
from ctx_tf.data.readers.files import ImageIndex, Source, names_within, split_in
from ctx_tf.data.readers.lists import is_split_list, lists_by_split, read_list
from ctx_tf.errors import UserError

_DECLARED = re.compile(rb"<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]+)")
_CLASS_LIST_LINE = re.compile(r".+\s(-1|0|1)")
_Entry = tuple[Path, Draft]
"""An image's path and its draft."""


def find(source: Source) -> list[Path]:
    """The annotation files in a source. One damaged file among them is found too."""
    files = source.with_suffix(".xml")
    if not source.is_folder:
        return files
    folders: dict[Path, bool] = {}
    for file in files:
        folders[file.parent] = folders.get(file.parent) or bool(
            re.search(rb"<(\w+:)?annotation\b", file.read_bytes().replace(b"\0", b""), re.I)
        )
    return [file for file in files if folders[file.parent]]


def read(source: Source, files: Sequence[Path], notes: Notes) -> dict[str, Part]:
    stated = {file: _parse(file, notes) for file in files}
    wanted = [name for file, draft in stated.items() for name in (file.name, draft.file_name)]
    index = source.find_images(wanted, files[0])
    entries = {file: _located(source, index, file, draft) for file, draft in stated.items()}
    _refuse_shared_images(entries)
    by_split = _by_lists(source, index, entries, notes) or _by_folder(source, index, entries, notes)
    categories = _number_classes([s for draft in stated.values() for s in draft.shapes], notes)
    return {s: Part(str(source.root), categories, _numbered(own)) for s, own in by_split.items()}


def _number_classes(shapes: Sequence[Shape], notes: Notes) -> list[Category]:
    """Replaces names with ids. Typed names vary, so a class takes its commonest spelling."""
    commonest: dict[str, str] = {}
    spellings = {}
    for name, _ in Counter(str(shape.category) for shape in shapes).most_common():
        key = class_key(name) if len(name) > 2 else name  # The letters A and a are two classes.
        spellings[name] = commonest.setdefault(key, name)
        if spellings[name] != name:
            notes.add("Category names matched in another spelling", name)
    ids = {name: place for place, name in enumerate(sorted(commonest.values()))}
    for shape in shapes:
        shape.category = ids[spellings[str(shape.category)]]
    return [Category(id_, name) for name, id_ in ids.items()]


def _parse(file: Path, notes: Notes) -> Draft:
    content = file.read_bytes().lstrip()
    try:
        declared = _DECLARED.match(content)  # Expat knows no multi-byte encoding, such as GBK.
        encoding = declared and declared[1].decode().lower().replace("gb2312", "gb18030")
        root = ElementTree.fromstring(content.decode(encoding) if encoding else content)
    except DefusedXmlException as error:
        raise UserError(f"{file} defines XML entities, which are refused. Remove them.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file} is not valid XML: {error}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise UserError(
            f"{file} is not a Pascal VOC file: its root is <{root.tag}>, not <annotation>. "
            "Export the labels as COCO, YOLO or Pascal VOC."
        )
    height, width = (int(_number(root, f"size/{side}", file, 0)) for side in ("height", "width"))
    draft = Draft(0, root.findtext("filename", "").strip(), file, height, width)
    for item in root.findall("object") + root.findall("objects/object"):
        if not (name := clean_name(item.findtext("name", ""))):
            raise UserError(f"{file} has an <object> without a <name>.")
        if item.findtext("difficult", "").strip().lower() in ("1", "true"):
            notes.add("Objects marked difficult, kept as ordinary ones", file.name)
        draft.shapes.append(_shape(name, item, file))
    drop_repeats(draft, notes)
    return draft


def _shape(name: str, item: Element, file: Path) -> Shape:
    """An object's box, or else its polygon or roLabelImg's turned box."""
    has_box = bool(item.findall("bndbox/*"))
    if not has_box and item.findall("robndbox"):
        x, y, w, h, angle = (
            _number(item, f"robndbox/{tag}", file) for tag in ("cx", "cy", "w", "h", "angle")
        )
        return Shape(
            name, turned((x - w / 2, y - h / 2, x + w / 2, y + h / 2), math.degrees(angle))
        )
    if not has_box and (points := item.findall("polygon//*")):
        xs, ys = (
            [_number(point, ".", file) for point in points if point.tag.rstrip(digits) == axis]
            for axis in "xy"
        )
        if not len(xs) == len(ys) > 2:
            raise UserError(f"{file}: a <polygon> must hold three or more points, as <x1>, <y1>.")
        polygon = np.column_stack([xs, ys]).flatten()
        return Shape(name, bounds([polygon]), mask=[polygon])
    box = [_number(item, f"bndbox/{tag}", file) for tag in ("xmin", "ymin", "xmax", "ymax")]
    degrees = _number(item, "attributes/attribute[name='rotation']/value", file, 0)  # CVAT's
    return Shape(name, turned(box, degrees) if degrees else box)


def _number(element: Element, path: str, file: Path, default: float | None = None) -> float:
    text = element.findtext(path, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", text):
        tag = element.tag if path == "." else path
        raise UserError(f"{file}: <{tag}> must be a number such as 12.5, not {text!r}.")
    return float(text)


def _located(source: Source, index: ImageIndex, file: Path, draft: Draft) -> _Entry:
    """Prefers the XML file's own name, since <filename> goes stale when files are renamed."""
    folder, split = file.parent.relative_to(source.root), source.split_of(file.parent)
    names = [draft.file_name] if draft.file_name else []
    if stem_of(draft.file_name) != stem_of(file.name):
        names.insert(0, file.stem)
    found = (index.locate(f"{folder}/{name}", file, split, any_suffix=True) for name in names)
    path = next(filter(None, found), index.root / folder / Path(names[-1].replace("\\", "/")).name)
    if min(draft.height, draft.width) <= 0:
        draft.height, draft.width = image_size(path)
    return path, draft


def _refuse_shared_images(entries: dict[Path, _Entry]) -> None:
    described: dict[Path, Path] = {}
    for file, (path, _) in entries.items():
        if (first := described.setdefault(path, file)) != file:
            raise UserError(
                f"{first} and {file} both lead to the image {path}. "
                "Remove one, or restore the image that it belongs to."
            )


def _by_lists(
    source: Source, index: ImageIndex, entries: dict[Path, _Entry], notes: Notes
) -> dict[str, list[_Entry]]:
    """The splits that lists such as ImageSets/Main/train.txt give. Empty where there are none."""
    by_split: defaultdict[str, dict[Path, _Entry]] = defaultdict(dict)
    listed, described = set(), {entry[0]: entry for entry in entries.values()}
    unsplit = {stem_of(xml.name) for xml in entries if not source.split_of(xml.parent)}
    homes = {folder for file in entries for folder in file.parents[:3]}
    for home in () if source.is_lone else sorted(homes):
        lists = _lists(home, source, unsplit)
        own = [xml for xml in entries if xml.is_relative_to(home)] if lists else []
        xmls = FileIndex(own)
        for split, file in lists:
            for image, labels in read_list(file).items():
                if places := xmls.find(labels)[1]:
                    xml = max(
                        (own[p] for p in places), key=lambda f: split_in(f.parent.name) == split
                    )
                    if split or xml not in listed:
                        by_split[split or "train"][entries[xml][0]] = entries[xml]
                    listed.add(xml)
                elif not split:
                    continue
                elif path := index.locate(image, file, split, any_suffix=True):
                    by_split[split][path] = described.get(path) or _background(path, notes)
                else:
                    raise UserError(f"{file} lists {image}, which has no image and no XML file.")
    used = {path for own_entries in by_split.values() for path in own_entries}
    takes_rest = "val" in by_split and "train" not in by_split
    for file, (path, _) in entries.items() if by_split else ():
        if path not in used and takes_rest:
            by_split["train"][path] = entries[file]
        elif path not in used:
            notes.add("XML files that no split's list names, left out", file.name)
    return {split: list(own_entries.values()) for split, own_entries in by_split.items()}


def _lists(home: Path, source: Source, stems: set[str]) -> list[tuple[str | None, Path]]:
    """Each list with its split. CVAT's subsets of other names come last, and have none.

    A list outside ImageSets counts only if it names one of `stems`.
    """
    sets = [
        file
        for folder in home.glob("[Ii]mage[Ss]ets")
        for file in (walk(folder) if home.is_relative_to(source.root.parent) else ())
        if folded(file.parent.name) in (("main",), ("imagesets",)) and _lists_images(file)
    ]
    loose = sorted(home.glob("*.txt")) if home.is_relative_to(source.root) and stems else []
    named = lists_by_split(sets) or lists_by_split(
        file
        for file in filter(is_split_list, loose)
        if not stems.isdisjoint(map(stem_of, read_list(file).values()))
    )
    others = [(None, file) for file in sets if named and not split_in(file.stem)]
    return [*((split, file) for split, own in named.items() for file in own), *others]


def _lists_images(file: Path) -> bool:
    """False for a list about one class, such as train_val.txt, which flags each image."""
    lines = list(filter(None, read_lines(file))) if file.suffix.lower() == ".txt" else []
    is_flagged = all(map(_CLASS_LIST_LINE.fullmatch, lines))
    return bool(lines) and not (is_flagged and not file.stem.isalpha())


def _by_folder(
    source: Source, index: ImageIndex, entries: dict[Path, _Entry], notes: Notes
) -> dict[str, list[_Entry]]:
    by_split, split_of_folder = defaultdict(list), {}
    for file, entry in entries.items():
        folder = entry[0].parent
        named = source.split_of(file.parent) or index.split_of(entry[0])
        split_of_folder[folder] = named if named and not source.is_lone else "train"
        by_split[split_of_folder[folder]].append(entry)
    if source.is_folder:
        for path in source.backgrounds(index, [path for path, _ in entries.values()], notes):
            by_split[split_of_folder[path.parent]].append(_background(path, notes))
    return by_split


def _background(path: Path, notes: Notes) -> _Entry:
    notes.add("Images with no label file", path.name)
    return path, Draft(0, path.name, path, *image_size(path))


def _numbered(entries: list[_Entry]) -> list[Draft]:
    entries = sorted(entries, key=lambda entry: entry[0])
    names = names_within([path for path, _ in entries])
    return [
        replace(draft, id=place, file_name=name, source=path)
        for place, ((path, draft), name) in enumerate(zip(entries, names, strict=True), 1)
    ]

"""Pascal VOC: an XML file for each image, split by ImageSets/Main or by folder."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ctx_tf.data.dataset import Category
from ctx_tf.data.images import image_size, walk
from ctx_tf.data.readers.draft import Draft, Notes, Part, Shape, clean_name, read_lines
from ctx_tf.data.readers.files import (
    ImageIndex,
    Source,
    folded,
    names_within,
    shared_tail,
    split_in,
    stem_of,
)
from ctx_tf.errors import UserError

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
    by_split = _by_image_sets(source, index, entries, notes) or _by_folder(
        source, index, entries, notes
    )

    names = sorted({str(shape.category) for draft in stated.values() for shape in draft.shapes})
    ids = {name: place for place, name in enumerate(names)}
    for draft in stated.values():
        for shape in draft.shapes:
            shape.category = ids[str(shape.category)]
    categories = [Category(id_, name) for name, id_ in ids.items()]
    return {s: Part(str(source.root), categories, _numbered(own)) for s, own in by_split.items()}


def _parse(file: Path, notes: Notes) -> Draft:
    try:
        root = ElementTree.fromstring(file.read_bytes().lstrip())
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
        box = [_number(item, f"bndbox/{tag}", file) for tag in ("xmin", "ymin", "xmax", "ymax")]
        if item.findtext("difficult", "").strip().lower() in ("1", "true"):
            notes.add("Objects marked difficult, kept as ordinary ones", file.name)
        draft.shapes.append(Shape(name, box))
    return draft


def _number(element: Element, path: str, file: Path, default: float | None = None) -> float:
    text = element.findtext(path, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", text):
        raise UserError(f"{file}: <{path}> must be a number such as 12.5, not {text!r}.")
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


def _by_image_sets(
    source: Source, index: ImageIndex, entries: dict[Path, _Entry], notes: Notes
) -> dict[str, list[_Entry]]:
    """The splits that the lists in ImageSets/Main give. Empty where there are none."""
    by_split, listed = defaultdict(list), set()
    homes = {folder.parent for file in entries for folder in file.parents[:2]}
    for home in () if source.is_lone else sorted(homes):
        lists = _image_sets(home) if home.is_relative_to(source.root.parent) else {}
        own = defaultdict(list)
        for xml in entries if lists else ():
            if xml.is_relative_to(home):
                own[stem_of(xml.name)].append(xml)
        for split, file in lists.items():
            for name in dict.fromkeys(filter(None, read_lines(file))):
                if matches := own.get(stem_of(name)):
                    folders = folded(name)[:-1]
                    xml = max(matches, key=lambda f: shared_tail(folders, folded(f.parent)))
                    listed.add(xml)
                    by_split[split].append(entries[xml])
                elif path := index.locate(name, file, split, any_suffix=True):
                    by_split[split].append(_background(path, notes))
                else:
                    raise UserError(f"{file} lists {name}, which has no image and no XML file.")
    for file in entries if by_split else ():
        if file not in listed:
            notes.add("XML files that no list in ImageSets/Main names, left out", file.name)
    return by_split


def _image_sets(home: Path) -> dict[str, Path]:
    lists = {
        file.stem.lower(): file
        for folder in home.glob("[Ii]mage[Ss]ets")
        for file in walk(folder)
        if folded(file.parent.name) in (("main",), ("imagesets",))
    }
    # The others are lists for one class, such as train_val.txt. `train` sorts before `trainval`.
    whole = [name for name in sorted(lists, reverse=True) if name.isalpha()]
    return {split: lists[name] for name in whole if (split := split_in(name))}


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

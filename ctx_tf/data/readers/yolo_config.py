"""What describes a YOLO dataset: Ultralytics' data.yaml, or Darknet's obj.data and obj.names."""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ctx_tf.data.dataset import Category
from ctx_tf.data.names import class_key, folded
from ctx_tf.data.readers.draft import clean_name, read_lines, read_text
from ctx_tf.data.readers.files import absolute, split_in
from ctx_tf.data.splits import SPLIT_OF_WORD
from ctx_tf.errors import UserError

_NAMES_FILES = ("classes.txt", "labels.txt", "class_names.txt")
_CLASSES_KEY = re.compile(rb"(?ims)^\W*names\W*:|\A(?=.*^nc\s*:).*^train\s*:")
_NUMBERED_NAME = re.compile(r"(\d+)[\s:,;]+(\S.*)")
_MOST_CLASSES = 100_000
_PATH_LINE = re.compile(rf"(path|{'|'.join(SPLIT_OF_WORD)})\s*:", re.IGNORECASE)
_NULLS = ("", "~", "null", "None")


@dataclass(frozen=True)
class Config:
    file: Path
    categories: list[Category]
    entries: dict[str, list[str]]
    """For each split or other subset, the folders and lists of its images, as written."""
    base: str = ""
    """What the entries are relative to, as written."""
    has_keypoints: bool = False

    def resolve(self, entry: str) -> Path | None:
        """Where an entry lies now: as written, or by the longest end of it beside the config."""
        entry, folder = entry.replace("\\", "/"), self.file.parent
        written = absolute(folder / _at_home(self.base) / _at_home(entry))
        # Roboflow writes ../train/images for a folder beside the config.
        if written.exists() and not entry.startswith(".."):
            return written
        parts = folded(f"{self.base}/{entry}")
        tails = [parts[start:] for start in range(len(parts))]
        tails = [tail for tail in tails if split_in("/".join(tail)) or not split_in(entry)]
        found = (_descend(folder, tail) for tail in tails)
        return next(filter(None, found), written if written.exists() else None)


class _Loader(yaml.BaseLoader):
    """Keeps values as text, so that a class named `no` stays so, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        for key, uses in Counter(key.value for key, _ in node.value).items():
            if uses > 1:
                raise yaml.YAMLError(f"it repeats `{key}`.")
        return mapping


def is_yaml(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def is_config(file: Path) -> bool:
    """Whether this is a YAML file that states a dataset's classes."""
    return is_yaml(file) and bool(_CLASSES_KEY.search(file.read_bytes()))


def is_names_file(file: Path) -> bool:
    return file.suffix.lower() in (".names", ".labels") or file.name.lower() in _NAMES_FILES


def read_names(file: Path) -> dict[int, str]:
    """The class names of a YAML or names file, by the numbers that label files use."""
    if is_yaml(file):
        return {int(category.id): category.name for category in read_config(file).categories}
    lines = [clean_name(line) for line in read_lines(file) if line]
    numbered = {int(m[1]): m[2] for m in map(_NUMBERED_NAME.fullmatch, lines) if m}
    is_numbered = len(set(numbered.values())) == len(lines) == 1 + max(numbered, default=0)
    names = numbered if is_numbered else dict(enumerate(lines))
    return _by_label_studio_ids(names, file.with_name("notes.json"))


def _by_label_studio_ids(names: dict[int, str], notes: Path) -> dict[int, str]:
    """Label Studio's rows use the ids in notes.json, whatever the order of its classes.txt."""
    if not notes.is_file():
        return names
    try:
        content = json.loads(notes.read_bytes())
        rows = content.get("categories", ()) if isinstance(content, dict) else ()
        stated = {int(row["id"]): clean_name(row["name"]) for row in rows}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{notes} is not a valid list of classes: {error}.") from error
    # Names that the user has changed since are taken in the user's order.
    is_same = sorted(map(class_key, stated.values())) == sorted(map(class_key, names.values()))
    return stated if is_same else names


def read_config(file: Path) -> Config:
    """Reads a YAML file, or a names file together with the .data file beside it."""
    if is_yaml(file):
        settings = _read_yaml(file)
    else:
        data = [file] if file.suffix.lower() == ".data" else sorted(file.parent.glob("*.data"))
        pairs = (line.partition("=") for one in data[:1] for line in read_lines(one))
        settings = {key.strip().lower(): value.strip() for key, _, value in pairs}
        if is_names_file(file):
            settings["names"] = file.name
    entries: dict[str, list[str]] = {}
    for key, value in settings.items():
        if key in SPLIT_OF_WORD:
            own = [entry for entry in _texts(value, key, file) if entry not in _NULLS]
            entries.setdefault(SPLIT_OF_WORD[key], []).extend(own)
        elif isinstance(value, str) and _is_subset(key, value):
            entries[key] = [value.strip()]
    base = "".join(_texts(settings.get("path", ""), "path", file))
    config = Config(file, [], entries, "" if base in _NULLS else base, "kpt_shape" in settings)
    config.categories.extend(_categories(settings, config))
    return config


def _is_subset(key: str, value: str) -> bool:
    """Whether a setting is like CVAT's `night: night.txt`, or like `night: images/night`."""
    name, tail = folded(key), folded(value)[-2:]
    is_list = tail[-1:] == (f"{key}.txt",) and key not in ("names", "classes", "labels")
    return is_list or tail in ((*name, "images"), ("images", *name))


def _read_yaml(file: Path) -> dict[str, Any]:
    # In double quotes, the \t of a Windows path such as "data\train" would become a tab.
    lines = [
        line.replace("\\", "/") if _PATH_LINE.match(line) else line
        for line in read_text(file).expandtabs(2).replace("\xa0", " ").splitlines()
    ]
    try:
        settings = yaml.load("\n".join(lines), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} must hold settings such as `train:` and `names:`.")
    return {key.strip().lower(): value for key, value in settings.items()}


def _texts(value: Any, key: str, file: Path) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise UserError(f"{file}: `{key}` must be text, or a list of texts.")
    return [item.strip() for item in values]


def _categories(settings: dict[str, Any], config: Config) -> list[Category]:
    names, file = settings.get("names"), config.file
    stated = str(settings.get("nc") or settings.get("classes") or "")
    if not names and stated.isdecimal() and int(stated) <= _MOST_CLASSES:
        beside = [other.name for other in file.parent.iterdir() if is_names_file(other)]
        names = beside[0] if len(beside) == 1 else list(map(str, range(int(stated))))
    if isinstance(names, list):
        names = {str(place): name for place, name in enumerate(names)}
    if isinstance(names, dict) and all(key.isdecimal() for key in names):
        texts = map(clean_name, _texts(list(names.values()), "names", file))
        names = dict(zip(map(int, names), texts, strict=True))
        names = _by_label_studio_ids(names, file.with_name("notes.json"))
    elif isinstance(names, str) and (listed := config.resolve(names)) and listed != config.file:
        names = read_names(listed) if listed.is_file() else None
    else:
        names = read_names(file) if is_names_file(file) else None
    if not names:
        raise UserError(f"{file} must list the class names, as in `names: [person, helmet]`.")
    if stated.isdecimal() and int(stated) != len(names):
        raise UserError(f"{file} states {stated} classes, but has {len(names)} names.")
    return [Category(*item) for item in sorted(names.items())]


def _at_home(path: str) -> str:
    return os.path.expanduser(path.replace("\\", "/"))  # noqa: PTH111, bears an unknown "~name"


def _descend(folder: Path, parts: tuple[str, ...]) -> Path | None:
    for part in parts:
        children = sorted(folder.iterdir()) if folder.is_dir() else []
        if not (child := next((c for c in children if folded(c.name) == (part,)), None)):
            return None
        folder = child
    return folder

"""What describes a YOLO dataset: Ultralytics' data.yaml, or Darknet's obj.data and obj.names."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ctx_tf.data.dataset import Category
from ctx_tf.data.readers.draft import clean_name, read_lines, read_text
from ctx_tf.data.readers.files import absolute, folded, split_in
from ctx_tf.data.splits import SPLIT_OF_WORD
from ctx_tf.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
_PATH_LINE = re.compile(rf"(path|{'|'.join(SPLIT_OF_WORD)})\s*:", re.IGNORECASE)
_NULLS = ("", "~", "null", "None")


@dataclass(frozen=True)
class Config:
    file: Path
    categories: list[Category]
    entries: dict[str, list[str]]
    """For each split, the folders and lists of its images, as written."""
    base: str = ""
    """What the entries are relative to, as written."""
    has_keypoints: bool = False

    def resolve(self, entry: str) -> Path | None:
        """Where an entry lies now: as written, or by the longest end of it beside the config."""
        entry, folder = entry.replace("\\", "/"), self.file.parent
        written = absolute(folder / Path(self.base.replace("\\", "/")).expanduser() / entry)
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


def is_names_file(file: Path) -> bool:
    return file.suffix.lower() in (".names", ".labels") or file.name.lower() == "classes.txt"


def read_config(file: Path) -> Config:
    """Reads a YAML file, or a names file together with the .data file beside it."""
    if file.suffix.lower() in YAML_SUFFIXES:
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
    base = "".join(_texts(settings.get("path", ""), "path", file))
    config = Config(file, [], entries, "" if base in _NULLS else base, "kpt_shape" in settings)
    config.categories.extend(_categories(settings, config))
    return config


def _read_yaml(file: Path) -> dict[str, Any]:
    # In double quotes, the \t of a Windows path such as "data\train" would become a tab.
    lines = [
        line.replace("\\", "/") if _PATH_LINE.match(line) else line
        for line in read_text(file).expandtabs(2).splitlines()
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
    if isinstance(names, str) and (listed := config.resolve(names)) and listed.is_file():
        names = list(filter(None, read_lines(listed)))
    if isinstance(names, list):
        names = {str(place): name for place, name in enumerate(names)}
    if not names or not isinstance(names, dict) or not all(key.isdecimal() for key in names):
        raise UserError(f"{file} must list the class names, as in `names: [person, helmet]`.")
    stated = str(settings.get("nc") or settings.get("classes") or "")
    if stated.isdecimal() and int(stated) != len(names):
        raise UserError(f"{file} states {stated} classes, but has {len(names)} names.")
    texts = _texts(list(names.values()), "names", file)
    pairs = sorted(zip(map(int, names), texts, strict=True))
    return [Category(id_, clean_name(name)) for id_, name in pairs]


def _descend(folder: Path, parts: tuple[str, ...]) -> Path | None:
    for part in parts:
        children = sorted(folder.iterdir()) if folder.is_dir() else []
        if not (child := next((c for c in children if folded(c.name) == (part,)), None)):
            return None
        folder = child
    return folder

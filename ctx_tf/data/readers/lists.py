"""Text files that list a split's images, such as train.txt."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ctx_tf.data.images import IMAGE_SUFFIXES
from ctx_tf.data.readers.draft import read_lines
from ctx_tf.data.readers.files import split_in
from ctx_tf.data.splits import SPLIT_OF_WORD

_IMAGE = rf"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
_IMAGE_THEN_LABELS = re.compile(rf"(.+{_IMAGE})[\"']?[\s,;]+[\"']?(.+\.(?:xml|txt))", re.IGNORECASE)
_ANY_FILE = re.compile(rf"{_IMAGE}\b|\.xml\b".encode(), re.IGNORECASE)


def read_list(file: Path) -> dict[str, str]:
    """Each listed image with its label file, which only PaddleDetection's lists name apart."""
    lines = filter(None, (line.strip("\"'") for line in read_lines(file) if line[:1] != "#"))
    pairs = ((line, _IMAGE_THEN_LABELS.fullmatch(line)) for line in lines)
    return dict((pair[1], pair[2]) if pair else (line, line) for line, pair in pairs)


def is_split_list(file: Path) -> bool:
    """Whether a text file is called train.txt or the like, or names a split and lists files."""
    if file.stem.lower() in SPLIT_OF_WORD:
        return True
    return bool(split_in(file.stem) and _ANY_FILE.search(file.read_bytes().partition(b"\n")[0]))


def lists_by_split(files: Iterable[Path]) -> dict[str, list[Path]]:
    """The lists that name a split. trainval.txt counts only where there is no train.txt."""
    lists = defaultdict(list)
    for file in files:
        if split := split_in(file.stem):
            lists[split].append(file)
    return {
        s: [f for f in own if "trainval" not in f.stem.lower()] or own for s, own in lists.items()
    }

"""Whether two names mean the same class, or the same file."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from urllib.parse import unquote

from ctx_tf.data.images import IMAGE_SUFFIXES

_SUFFIXES = IMAGE_SUFFIXES | {".txt", ".xml"}


def class_key(name: object) -> str:
    """One spelling for `Hard Hat`, `hard_hat` and `hardhat`. Numbers keep their parts and sign."""
    text = unicodedata.normalize("NFKC", str(name)).casefold().strip()
    text = re.sub(r"(?<=\d)[\s_-]+(?=\d)|^-(?=\d)", "/", text)
    return re.sub(r"[\s_-]+", "", text) or text


def find_class(name: str, names: Sequence[str]) -> list[int]:
    """The places in `names` of the closest spelling: exact, in another case, or by `class_key`."""
    for key in str, lambda text: str(text).casefold(), class_key:
        wanted = key(name)
        if places := [k for k, other in enumerate(names) if key(other) == wanted]:
            return places
    return []


def match_classes(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Each wanted class's place in `names`, or None. Classes that share a name go in order."""
    seen, matches = Counter[str](), list[int | None]()
    for name in wanted:
        places = find_class(name, names)
        matches.append(places[min(seen[name], len(places) - 1)] if places else None)
        seen[name] += 1
    return matches


def folded(path: object) -> tuple[str, ...]:
    """A path's parts, blind to the kind of slash, letter case and the encoding of accents."""
    text = unicodedata.normalize("NFC", str(path)).lower().replace("\\", "/")
    return tuple(part for part in text.strip().split("/") if part not in ("", ".", ".."))


def shared_head(*paths: Sequence[str]) -> int:
    """How many first parts the paths share."""
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def shared_tail(first: Sequence[str], second: Sequence[str]) -> int:
    """How many last parts two paths share."""
    return shared_head(first[::-1], second[::-1])


def stem_of(name: object) -> str:
    """A file's folded name without its folders, or an image's or label file's suffix."""
    return _parsed(name)[0][-1]


def _parsed(name: object) -> tuple[tuple[str, ...], str]:
    """The folded folders and stem, and the suffix if it is an image's. A name may be a URL."""
    *folders, last = folded(unquote(str(name)).rpartition("?d=")[2]) or ("",)
    stem, _, suffix = last.rpartition(".")
    if f".{suffix}" not in _SUFFIXES:
        return (*folders, last), ""
    return (*folders, stem), suffix if f".{suffix}" in IMAGE_SUFFIXES else ""


class FileIndex:
    """Paths, looked up by their ends. Results are places in `paths`."""

    def __init__(self, paths: Iterable[object]) -> None:
        self._texts = [str(path).replace("\\", "/") for path in paths]
        self._paths = [_parsed(text) for text in self._texts]
        self._folders = {parts[-2:-1] for parts, _ in self._paths}
        self._by_tail: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for place, (parts, _) in enumerate(self._paths):
            for start in range(len(parts)):
                self._by_tail[parts[start:]].append(place)

    def find(self, name: object, *, any_suffix: bool = False) -> tuple[int, list[int]]:
        """How many last parts the closest paths share with `name`, and those paths.

        A name without an image's suffix fits any. With `any_suffix`, a.jpg stands for a.png where
        there is no a.jpg.
        """
        parts, suffix = _parsed(name)
        for start in range(len(parts)):
            places = self._by_tail.get(parts[start:], [])
            alike = [p for p in places if self._paths[p][1] in (suffix, "") or not suffix]
            if found := alike or (places if any_suffix else []):
                return len(parts) - start, found
        return 0, []

    def match(
        self, names: Sequence[object], *, any_suffix: bool = False, moved: bool = True
    ) -> list[list[int]]:
        """For each name its file: none, one, or several where it is ambiguous.

        A file goes to the name that fits it best, so a missing file is never replaced by its
        namesake. With `moved`, a/x.png may be b/x.png where nothing else is named x or lies in a.
        """
        parsed = {name: _parsed(name)[0] for name in names}
        found = {name: self.find(name, any_suffix=any_suffix) for name in parsed}
        stems = Counter(parts[-1] for parts in set(parsed.values()))
        best: defaultdict[int, int] = defaultdict(int)
        for shared, places in found.values():
            for place in places:
                best[place] = max(best[place], shared)

        def settled(name: object) -> list[int]:
            (shared, places), parts = found[name], parsed[name]
            is_alone = len(places) == stems[parts[-1]] == 1 and parts[-2:-1] not in self._folders
            if shared == 1 < len(parts) and not (moved and is_alone):
                places = [p for p in places if len(self._paths[p][0]) == 1]
            places = [p for p in places if best[p] == shared]
            places = [p for p in places if len(self._paths[p][0]) == shared] or places
            text = str(name).replace("\\", "/")
            return [p for p in places if self._texts[p].endswith(text)] or places

        matches = {name: settled(name) for name in parsed}
        return [matches[name] for name in names]

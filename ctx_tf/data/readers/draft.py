"""What a format's reader hands over before any mending, and the helpers that readers share."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx_tf.data.dataset import Category, ImageSource
from ctx_tf.errors import UserError
from ctx_tf.structures.detections import Id


@dataclass(slots=True)
class Shape:
    """One annotation."""

    category: Id
    box: Sequence[float]
    """(x1, y1, x2, y2) in pixels."""
    id: Id | None = None
    crowd: bool = False
    area: float | None = None
    mask: Any = None
    owner: Id | None = None


@dataclass(slots=True)
class Draft:
    """One image."""

    id: Id
    file_name: str
    source: ImageSource
    height: int
    width: int
    shapes: list[Shape] = field(default_factory=list)


@dataclass
class Part:
    """One split, with its own categories."""

    origin: str
    categories: Sequence[Category]
    drafts: Sequence[Draft]
    has_owners: bool = False


class Notes:
    """Collects what was mended, dropped or assumed, as one sentence for each kind."""

    def __init__(self) -> None:
        self._cases: defaultdict[str, list[object]] = defaultdict(list)

    def add(self, kind: str, case: object) -> None:
        self._cases[kind].append(case)

    def sentences(self) -> tuple[str, ...]:
        return tuple(
            f"{kind}: {len(cases)} ({listing(cases, 3)})." for kind, cases in self._cases.items()
        )


def listing(items: Iterable[object], limit: int = 10) -> str:
    """The first few distinct items, for a message."""
    names = list(dict.fromkeys(map(str, items)))
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def clean_name(name: object) -> str:
    """A class name with plain spacing, composed accents and no control characters."""
    words = re.split(r"[\s\x00-\x1f\x7f]+", "" if name is None else str(name))
    return unicodedata.normalize("NFC", " ".join(filter(None, words)))


def to_pixels(shares: Sequence[float], height: int, width: int) -> list[float]:
    """Scales normalised (x, y, x, y, ...), rounding off the noise of their storage."""
    return [round(v * (height if i % 2 else width), 3) for i, v in enumerate(shares)]


def bounds(polygons: Sequence[NDArray[np.float64]]) -> list[float]:
    """The box around flat polygons."""
    points = np.concatenate(polygons).reshape(-1, 2)
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def turned(box: Sequence[float], degrees: float) -> list[float]:
    """The box around a rectangle that is turned about its centre."""
    (x1, y1, x2, y2), angle = box, math.radians(degrees)
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    width, height = (x2 - x1) * cos + (y2 - y1) * sin, (x2 - x1) * sin + (y2 - y1) * cos
    doubled = x1 + x2 - width, y1 + y2 - height, x1 + x2 + width, y1 + y2 + height
    return [round(value / 2, 6) for value in doubled]


def drop_repeats(draft: Draft, notes: Notes) -> None:
    """Keeps one of identical shapes. Those with different ids are different objects."""
    first: dict[object, Shape] = {}
    shapes = []
    for shape in draft.shapes:
        twin = first.setdefault((shape.id, shape.category, *shape.box), shape)
        if twin is not shape and repr(twin) == repr(shape):
            notes.add("Repeated labels, dropped", draft.file_name)
        else:
            shapes.append(shape)
    draft.shapes = shapes


def read_lines(path: Path) -> list[str]:
    """A text file's lines without their surrounding space, blank ones included."""
    return [line.strip() for line in read_text(path).splitlines()]


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error

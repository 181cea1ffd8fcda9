"""Boxes, links and labels on a picture, set so that they hide little of it."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ctx_tf.structures.detections import NO_OWNER

MIN_SIDE = 640
"""An image is enlarged by a whole factor until its longer side is at least this."""
MAX_PIXELS = 6_000_000
"""An image is shrunk by a whole factor until it has no more."""
MAX_NAME_LENGTH = 40
_OUTWARD = np.array([-1, -1, 1, 1])
_MOST_HIDDEN, _MOST_COVERED = 0.3, 0.05
"""Labels that can give way hide no more than these shares of an object, and of the picture."""
_MOST_KEYS, _DARK = 12, (25, 25, 25)

Colour = tuple[int, int, int]
Boxes = NDArray[np.float64]


@dataclass(frozen=True)
class Mark:
    """How one box is drawn. An empty text gets no label."""

    colour: Colour
    text: str = ""
    owner: int = NO_OWNER
    """The box that a line joins it to."""
    brief: str | None = None
    """Replaces the text where that has no room. None never does."""
    key: str = ""
    """Names the colour in the legend, if this box is left without a label."""
    weight: float = 1
    """Scales the line. Heavier marks lie on top, and are labelled first."""
    dashed: bool = False
    ink: Colour | None = None
    """Of the text. By default black or white."""


def draw_marks(
    image: NDArray[np.uint8],
    boxes: NDArray[np.floating],
    marks: Sequence[Mark],
    legend: Sequence[Mark] = (),
) -> Image.Image:
    """`image` is uint8 RGB. The marks of `legend` have no box, and stand in a corner."""
    picture, zoom = _fitted(image)
    zoomed = np.asarray(boxes, np.float64).reshape(-1, 4) * zoom
    usual = max(13, round(math.sqrt(picture.width * picture.height) / 42))
    font_size = round(usual * np.clip((12 / max(len(marks), 1)) ** 0.25, max(0.5, 11 / usual), 1))
    order = sorted(range(len(marks)), key=lambda index: -marks[index].weight)
    lines = np.array([max(1, round(mark.weight * font_size / 6)) for mark in marks])
    outlines = zoomed + lines[:, None] * _OUTWARD  # Lines lie outside the object.
    draw = ImageDraw.Draw(picture)
    for index in reversed(order):
        mark, line = marks[index], int(lines[index])
        _draw_box(draw, np.clip(outlines[index], 0, np.tile(picture.size, 2) - 1), mark, line)
        if mark.owner != NO_OWNER:
            _draw_link(draw, outlines[index], outlines[mark.owner], mark.colour, line)

    by_weight = [marks[index] for index in order]
    labels = _set_labels(picture.size, outlines[order], by_weight, font_size)
    unnamed = Counter(
        (mark.colour, mark.key) for i, mark in enumerate(by_weight) if mark.key and i not in labels
    )
    keys = [Mark(_DARK, f"□ {key}", ink=ink) for (ink, key), _ in unnamed.most_common(_MOST_KEYS)]
    taken = np.vstack([outlines, *(place for place, _ in labels.values())])
    corner = _set_legend(picture.size, taken, [*legend, *keys], font_size)
    for place, label in [*corner, *reversed(labels.values())]:
        draw.rectangle((place - [0, 0, 1, 1]).tolist(), fill=label.colour)
        middle = (place[0] + font_size // 6, (place[1] + place[3]) / 2)
        ink = label.ink or _ink(label.colour)
        draw.text(middle, label.text, ink, _font(label.text, font_size), "lm")
    return picture


def shrinkage(height: int, width: int) -> int:
    """How many times smaller than an image its drawing is."""
    return math.ceil(math.sqrt(height * width / MAX_PIXELS))


def _fitted(image: NDArray[np.uint8]) -> tuple[Image.Image, float]:
    """The picture to draw on, and its size over the image's."""
    height, width = image.shape[:2]
    if (factor := shrinkage(height, width)) == 1:
        zoom = math.ceil(MIN_SIDE / max(height, width))
        return Image.fromarray(image).resize((width * zoom, height * zoom)), zoom
    picture = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    for top in range(0, picture.height, 64):  # In bands, so that the image is never copied whole.
        band = image[top * factor : (top + 64) * factor]
        picture.paste(Image.fromarray(band).reduce(factor), (0, top))
    return picture, 1 / factor


def _ink(colour: Colour) -> str:
    """Black or white, whichever shows against the colour."""
    return "black" if np.dot(colour, (0.3, 0.59, 0.11)) > 80 else "white"


def _draw_box(draw: ImageDraw.ImageDraw, box: Boxes, mark: Mark, line: int) -> None:
    rim = box + math.ceil(line / 4) * _OUTWARD  # Shows on a ground of the same colour.
    draw.rectangle(rim.tolist(), outline=_ink(mark.colour), width=line)
    draw.rectangle(box.tolist(), outline=mark.colour, width=line)
    if mark.dashed:
        x1, y1, x2, y2 = box.tolist()
        for x in np.arange(x1, x2 - 2 * line, 5 * line).tolist():
            for y in y1, y2 - line + 1:
                draw.rectangle((x, y, x + 2 * line, y + line - 1), "black")
        for y in np.arange(y1, y2 - 2 * line, 5 * line).tolist():
            for x in x1, x2 - line + 1:
                draw.rectangle((x, y, x + line - 1, y + 2 * line), "black")


def _draw_link(
    draw: ImageDraw.ImageDraw, item: Boxes, person: Boxes, colour: Colour, line: int
) -> None:
    """A line from the nearest point of the item's box to a dot at the person's centre."""
    end = (person[:2] + person[2:]) / 2
    ends = [*np.clip(end, item[:2], item[2:]).tolist(), *end.tolist()]
    draw.line(ends, fill="black", width=2 * line)
    draw.line(ends, fill=colour, width=line)
    draw.circle(end.tolist(), 2 * line, fill=colour, outline="black")


def _set_labels(
    frame: tuple[int, int], boxes: Boxes, marks: Sequence[Mark], font_size: int
) -> dict[int, tuple[Boxes, Mark]]:
    """By box, its label and the place where that hides least of the objects and earlier labels."""
    labels, placed = {}, np.zeros((0, 4))

    def best_place(box: Boxes, text: str) -> tuple[Boxes, bool]:
        size = _label_size(text, font_size)
        corners = np.clip(_label_corners(box, size), 0, np.maximum(frame - size, 0))
        places = np.hstack([corners, corners + size])
        hidden = _share_hidden(places, boxes) + 10 * _share_hidden(places, placed)
        # Covering a few percent of a large object is no reason to leave the usual corner.
        best = np.argmin(hidden + 0.02 * np.arange(len(places)))
        return places[best], hidden[best] <= _MOST_HIDDEN

    for index, (box, mark) in enumerate(zip(boxes, marks, strict=True)):
        text, room = mark.text, _areas(placed).sum() < _MOST_COVERED * math.prod(frame)
        if text and mark.brief is not None and not (room and best_place(box, text)[1]):
            text = mark.brief
        if text:
            placed = np.vstack([placed, best_place(box, text)[0]])
            labels[index] = placed[-1].copy(), Mark(mark.colour, text)
    return labels


def _set_legend(
    frame: tuple[int, int], taken: Boxes, keys: Sequence[Mark], font_size: int
) -> list[tuple[Boxes, Mark]]:
    """The keys in a column, in the corner where they hide least."""
    if not keys:
        return []
    sizes = np.array([_label_size(key.text, font_size) for key in keys])
    width, height = sizes.max(axis=0)
    size = np.array([width, height * len(keys)])
    corners = np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * np.maximum(frame - size, 0)
    hidden = _share_hidden(np.hstack([corners, corners + size]), taken)
    x, y = corners[np.argmin(hidden + 0.1 * np.arange(4))]  # So that it seldom moves in a video.
    tops = y + height * np.arange(len(keys))
    return [(np.array([x, t, x + width, t + height]), k) for t, k in zip(tops, keys, strict=True)]


def _label_size(text: str, font_size: int) -> Boxes:
    width = math.ceil(_font(text, font_size).getlength(text))
    return np.array([width, font_size], np.float64) + 2 * (font_size // 6)


def _label_corners(box: Boxes, size: Boxes) -> Boxes:
    """[N, 2] top left corners for a label, best first: above, below, beside, inside."""
    x1, y1, x2, y2 = box
    width, height = size
    stacked = [(x, y) for y in (y1 - height, y2) for x in (x1, x2 - width)]
    return np.array([*stacked, (x2, y1), (x1 - width, y1), (x1, y1), (x1, y2 - height)])


def _areas(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[:, 2:] - boxes[:, :2]).prod(-1)


def _share_hidden(places: Boxes, boxes: Boxes) -> NDArray[np.float64]:
    """For each place, the sum over boxes of the fraction of the box that it covers."""
    low = np.maximum(places[:, None, :2], boxes[:, :2])
    high = np.minimum(places[:, None, 2:], boxes[:, 2:])
    return (np.maximum(high - low, 0).prod(-1) / _areas(boxes)).sum(-1)


def short(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 1] + "…"


def _font(text: str, size: int) -> ImageFont.FreeTypeFont:
    return _load_font(font_file(frozenset(text)), size)


_load_font = functools.lru_cache(maxsize=32)(ImageFont.truetype)


@functools.lru_cache(maxsize=4096)
def font_file(characters: frozenset[str]) -> str:
    """DejaVu Sans, or an installed font where it alone has all the characters (as for Chinese)."""
    default = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))

    def files() -> Iterator[str]:
        yield default
        from matplotlib.font_manager import fontManager  # Slow: it may scan the system's fonts.

        yield from (font.fname for font in fontManager.ttflist if "Last Resort" not in font.name)

    codes = {ord(character) for character in characters}
    return next((file for file in files() if codes <= _character_codes(file)), default)


@functools.lru_cache(maxsize=8)
def _character_codes(file: str) -> set[int]:
    return set(FT2Font(file).get_charmap())

"""Pictures of labelled and detected objects. Images come in as uint8 RGB, [height, width, 3]."""

import colorsys
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ctx_tf.data.dataset import Category, Example
from ctx_tf.structures.detections import NO_OWNER, Detections, Id

MIN_SIDE = 640
"""An image is enlarged by a whole factor until its longer side is at least this."""
MAX_NAME_LENGTH = 40
OUTWARD = np.array([-1, -1, 1, 1])

Colour = tuple[int, int, int]
Boxes = NDArray[np.float64]


@dataclass(frozen=True)
class Mark:
    """How one box is drawn. An empty text gets no label."""

    colour: Colour
    text: str = ""
    owner: int = NO_OWNER
    """The box that a line joins it to."""


def class_colour(category_id: Id) -> Colour:
    """A light colour that depends on the id alone. Nearby integer ids get distant hues."""
    key = zlib.crc32(category_id.encode()) if isinstance(category_id, str) else category_id
    hue = (0.35 + key * (math.sqrt(5) - 1) / 2) % 1
    lightness = (0.55, 0.65, 0.6)[key % 3]
    if 0.57 < hue < 0.8:  # Blues and violets are too dark for black text.
        lightness += 0.17
    red, green, blue = colorsys.hls_to_rgb(hue, lightness, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_example(
    image: NDArray[np.uint8], example: Example, categories: Sequence[Category]
) -> Image.Image:
    """The image with its labelled objects, each joined to its owner where that is known."""
    owners = np.full(len(example.labels), NO_OWNER) if example.owners is None else example.owners
    kinds = [categories[label] for label in example.labels]
    marks = [
        Mark(class_colour(kind.id), short(kind.name) + " (crowd)" * int(crowd), owner)
        for kind, crowd, owner in zip(kinds, example.crowd, owners, strict=True)
    ]
    return draw_marks(image, example.boxes, marks)


def draw_detections(image: NDArray[np.uint8], detections: Detections) -> Image.Image:
    """The image with all of `detections` and their scores, each object joined to its person."""
    d = detections
    marks = [
        Mark(class_colour(id_), f"{short(name)} {score:.2f}", owner)
        for id_, name, score, owner in zip(
            d.category_ids, d.names, d.scores, d.attached_to, strict=True
        )
    ]
    return draw_marks(image, d.boxes, marks)


def contact_sheet(
    images: Sequence[Image.Image], columns: int | None = None, max_side: int = 800
) -> Image.Image:
    """The images in rows, about as many across as down, each shrunk to `max_side` at most."""
    gap = 6
    tiles = [
        ImageOps.contain(image, (max_side, max_side)) if max(image.size) > max_side else image
        for image in images
    ]
    columns = columns or max(1, math.ceil(math.sqrt(len(tiles))))
    width = max((tile.width for tile in tiles), default=0) + gap
    height = max((tile.height for tile in tiles), default=0) + gap
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (columns * width + gap, rows * height + gap), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        left = column * width + (width + gap - tile.width) // 2
        sheet.paste(tile, (left, row * height + (height + gap - tile.height) // 2))
    return sheet


def draw_marks(
    image: NDArray[np.uint8], boxes: NDArray[np.floating], marks: list[Mark]
) -> Image.Image:
    picture = Image.fromarray(image)
    zoom = math.ceil(MIN_SIDE / max(picture.size))
    picture = picture.resize(
        (picture.width * zoom, picture.height * zoom), Image.Resampling.BICUBIC
    )
    zoomed = np.asarray(boxes, np.float64).reshape(-1, 4) * zoom
    font_size = max(13, round(math.sqrt(picture.width * picture.height) / 42))
    line = round(font_size / 6)
    outlines = zoomed + line * OUTWARD  # Lines lie outside the object.
    draw = ImageDraw.Draw(picture)
    for outline, mark in reversed(list(zip(outlines, marks, strict=True))):
        colour = mark.colour
        visible = np.clip(outline, 0, np.tile(picture.size, 2) - 1)
        rim = visible + math.ceil(line / 4) * OUTWARD  # Shows on a ground of the same colour.
        draw.rectangle(rim.tolist(), outline="black", width=line)
        draw.rectangle(visible.tolist(), outline=colour, width=line)
        if mark.owner != NO_OWNER:
            _draw_link(draw, outline, outlines[mark.owner], colour, line)
    _draw_labels(picture, outlines, marks, font_size)
    return picture


def _draw_link(
    draw: ImageDraw.ImageDraw, item: Boxes, person: Boxes, colour: Colour, line: int
) -> None:
    """A line from the nearest point of the item's box to a dot at the person's centre."""
    end = (person[:2] + person[2:]) / 2
    ends = [*np.clip(end, item[:2], item[2:]).tolist(), *end.tolist()]
    draw.line(ends, fill="black", width=2 * line)
    draw.line(ends, fill=colour, width=line)
    draw.circle(end.tolist(), 2 * line, fill=colour, outline="black")


def _draw_labels(picture: Image.Image, boxes: Boxes, marks: list[Mark], font_size: int) -> None:
    """Sets each label by its box, where it hides the least of any object or earlier label."""
    draw = ImageDraw.Draw(picture)
    pad = font_size // 6
    taken = boxes
    labels = []
    for box, mark in zip(boxes, marks, strict=True):
        if not mark.text:
            continue
        font = _font(font_file(frozenset(mark.text)), font_size)
        size = np.array([math.ceil(font.getlength(mark.text)), font_size]) + 2 * pad
        corners = np.clip(_label_corners(box, size), 0, np.maximum(picture.size - size, 0))
        places = np.hstack([corners, corners + size])
        # Covering a few percent of a large object is no reason to leave the usual corner.
        place = places[np.argmin(_share_hidden(places, taken) + 0.02 * np.arange(len(places)))]
        taken = np.vstack([taken, place])
        labels.append((place, mark, font))
    for place, mark, font in reversed(labels):
        draw.rectangle((place - [0, 0, 1, 1]).tolist(), fill=mark.colour)
        middle = (place[0] + pad, (place[1] + place[3]) / 2)
        draw.text(middle, mark.text, fill="black", font=font, anchor="lm")


def _label_corners(box: Boxes, size: Boxes) -> Boxes:
    """[N, 2] top left corners for a label, best first: above, below, beside, inside."""
    x1, y1, x2, y2 = box
    width, height = size
    stacked = [(x, y) for y in (y1 - height, y2) for x in (x1, x2 - width)]
    return np.array([*stacked, (x2, y1), (x1 - width, y1), (x1, y1)])


def _share_hidden(places: Boxes, boxes: Boxes) -> NDArray[np.float64]:
    """For each place, the sum over boxes of the fraction of the box that it covers."""
    low = np.maximum(places[:, None, :2], boxes[:, :2])
    high = np.minimum(places[:, None, 2:], boxes[:, 2:])
    return (np.maximum(high - low, 0).prod(-1) / (boxes[:, 2:] - boxes[:, :2]).prod(-1)).sum(-1)


def short(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 1] + "…"


@functools.lru_cache(maxsize=32)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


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
